"""`truetune train`."""

import shlex

from truetune.cli.preparing import launched, prepared_run
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.train import GROUPS, REFUSED

PARSER = Parser(
    "truetune train",
    "Fine-tune a model on a file of records, with or without differential privacy.",
    GROUPS,
    refused=REFUSED,
)


def run(parsed: ParsedArgs) -> int:
    if (status := launched(parsed, PARSER)) is not None:
        return status
    with prepared_run(parsed, PARSER) as (prepared, terminal):
        from truetune.checking.preflight import preflight_check
        from truetune.training.train import train

        outcome = train(preflight_check(prepared, terminal.log), terminal)
    if outcome.statement:
        terminal.log(outcome.statement["guarantee"])
        terminal.log(f"Epsilon does not cover the figures above, nor {prepared.run_folder}.")
    folder = shlex.quote(str(prepared.folder))
    if prepared.settings.model.trust_remote_code:
        folder += " --trust_remote_code"
    assert prepared.task_info
    task = prepared.task_info.task
    if task.generates:
        terminal.log(f'Saved. Try it: truetune generate {folder} --prompt "..."')
    else:
        rows = "FOLDER_OF_IMAGES" if task.reads_images else "NEW_ROWS.csv"
        flags = f"--data_path {rows} --output_file predictions.csv"
        terminal.log(f"Saved. Try it: truetune predict {folder} {flags}")
    return 0
