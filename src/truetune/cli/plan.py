"""`truetune plan`."""

from truetune.cli.output import quiet_libraries, show
from truetune.settings.parser import Given, Parser
from truetune.settings.train import GROUPS, REFUSED, TrainSettings, with_files, without_effect

PARSER = Parser(
    "truetune plan",
    "Show a run's records, steps, schedule and epsilon. Reads no weights, and trains nothing.",
    GROUPS,
    refused=REFUSED,
)


def run(given: Given) -> None:
    given, count = with_files(given, PARSER), given.values.get("num_processes", 1)
    settings = TrainSettings.of(given, count)
    for line in (*given.remarks, *without_effect(settings, given)):
        show(line)

    from truetune.ranks.group import Ranks, device_for
    from truetune.training.prepare import prepare
    from truetune.training.preview import records_shown, schedule_shown
    from truetune.training.summary import summary

    ranks = Ranks(0, count, count, device_for(settings.model.use_cpu), are_imagined=True)
    with quiet_libraries():
        planned = prepare(settings, show, will_write=False, ranks=ranks)
        for line in (*summary(planned), "", *schedule_shown(planned), "", *records_shown(planned)):
            show(line)
