"""`truetune check`."""

from truetune.cli.preparing import launched, prepared_run
from truetune.errors import TrainingError
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.train import GROUPS, REFUSED

PARSER = Parser(
    "truetune check",
    "Check a run's first gradients against plain autograd. Writes nothing.",
    GROUPS,
    refused=REFUSED,
)


def run(parsed: ParsedArgs) -> int:
    if (status := launched(parsed, PARSER)) is not None:
        return status
    with prepared_run(parsed, PARSER, will_write=False) as (prepared, terminal):
        from truetune.checking.preflight import check_run

        report = check_run(prepared)
        for line in str(report).splitlines():
            terminal.log(line)
        if not report.ok:
            prepared.mesh.ranks.barrier()
            raise TrainingError("The check failed; its problems are listed above.")
    return 0
