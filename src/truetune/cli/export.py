"""`truetune export`."""

from truetune.cli.output import quiet_libraries, remark, show
from truetune.settings.groups import ExportSettings
from truetune.settings.parser import ParsedArgs, Parser

PARSER = Parser(
    "truetune export",
    "Write a run's model as a whole model, with any adapters merged in.",
    [ExportSettings],
    positional="model_name_or_path",
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(ExportSettings)
    for line in [*parsed.remarks, *settings.revision_without_effect()]:
        remark(line)

    from truetune.training.export import export_whole

    with quiet_libraries():
        export_whole(settings, remark)
    show(f"Saved to {settings.output_dir}.")
