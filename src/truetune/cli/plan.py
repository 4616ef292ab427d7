"""`truetune plan`."""

from truetune.cli.output import quiet_libraries, show
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.plan import PlanSettings
from truetune.settings.train import GROUPS, REFUSED, TrainSettings, with_files, without_effect

PARSER = Parser(
    "truetune plan",
    "Show a run's records, steps, epsilon and memory. Reads no weights, and trains nothing.",
    (*GROUPS, PlanSettings),
    refused=REFUSED,
)


def run(given: ParsedArgs) -> None:
    given, asked = with_files(given, PARSER), given.build(PlanSettings)
    count, local_world_size = asked.ranks_and_node(given.values.get("num_processes"))
    settings = TrainSettings.of(given, count)
    for line in given.remarks:
        show(line)

    import torch

    from truetune.distributed.process_group import Ranks, device_for
    from truetune.planning.preview import records_shown, schedule_shown
    from truetune.planning.report import memory_report
    from truetune.training.setup.from_flags import prepare
    from truetune.training.setup.summary import summary

    is_for_gpus = asked.simulates and not settings.model.use_cpu
    device = torch.device("cuda") if is_for_gpus else device_for(settings.model.use_cpu)
    with quiet_libraries():
        ranks = Ranks(0, count, local_world_size, device, is_simulated=True)
        planned = prepare(settings, show, will_write=False, ranks=ranks)
        for line in without_effect(planned.settings, given):
            show(line)
        for line in (*summary(planned), "", *schedule_shown(planned), "", *records_shown(planned)):
            show(line)
        if asked.simulates:
            show("")
            for line in memory_report(planned, asked.device_bytes):
                show(line)
