"""`truetune export`."""

from truetune.cli.output import quiet_libraries, remark, show
from truetune.settings.export import ExportSettings
from truetune.settings.groups import revision_without_effect
from truetune.settings.parser import ParsedArgs, Parser

PARSER = Parser(
    "truetune export",
    "Write a run's model as a whole model, with any adapters merged in.",
    [ExportSettings],
    positional="model_name_or_path",
)


def run(given: ParsedArgs) -> None:
    settings = given.build(ExportSettings)
    unread = revision_without_effect(settings.model_name_or_path, settings.revision)
    for line in [*given.remarks, *unread]:
        remark(line)

    from truetune.training.export import export_whole

    with quiet_libraries():
        export_whole(settings, remark)
    show(f"Saved to {settings.output_dir}.")
