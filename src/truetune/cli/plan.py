"""`truetune plan`."""

import re
from dataclasses import dataclass

from truetune.cli.output import quiet_libraries, show
from truetune.errors import InputError
from truetune.settings.options import Group, Limit, option
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.train import GROUPS, REFUSED, TrainSettings, with_files, without_effect

_MAX_RANKS = 4096
_USUAL_NODE = 8
_UNITS = {"mib": 2**20, "gib": 2**30, "tib": 2**40, "mb": 10**6, "gb": 10**9, "tb": 10**12}


@dataclass(frozen=True)
class PlanSettings(Group):
    """Simulation."""

    world_size: int | None = option(
        "Simulate a step on this many GPUs. --num_processes is then the number on a node, by "
        f"default {_USUAL_NODE}.",
        limit=Limit(f"from 1 to {_MAX_RANKS:,}", lambda value: 1 <= value <= _MAX_RANKS),
    )
    device_memory: str | None = option(
        "Simulate a step, and say whether it fits in a GPU of this size, such as 80GiB."
    )

    def check_together(self) -> None:
        if self.device_memory is not None and not self.device_bytes:
            raise InputError(
                f'--device_memory needs a size such as 80GiB, not "{self.device_memory}".'
            )

    @property
    def simulates(self) -> bool:
        return self.world_size is not None or self.device_memory is not None

    @property
    def device_bytes(self) -> float | None:
        size = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(\w+)", (self.device_memory or "").lower())
        return size and float(size[1]) * _UNITS.get(size[2], 0)

    def world_sizes(self, num_processes: int | None) -> tuple[int, int]:
        """Returns the number of ranks in all, and on a node."""
        world_size = self.world_size or num_processes or 1
        local_world_size = num_processes or (
            world_size if world_size % _USUAL_NODE else _USUAL_NODE
        )
        if world_size % local_world_size:
            raise InputError(
                f"--world_size {world_size} is no whole number of nodes of "
                f"--num_processes {local_world_size}."
            )
        return world_size, local_world_size


PARSER = Parser(
    "truetune plan",
    "Show a run's records, steps, epsilon and memory. Reads no weights, and trains nothing.",
    (*GROUPS, PlanSettings),
    refused=REFUSED,
)


def run(parsed: ParsedArgs) -> None:
    parsed, asked = with_files(parsed, PARSER), parsed.build(PlanSettings)
    world_size, local_world_size = asked.world_sizes(parsed.values.get("num_processes"))
    settings = TrainSettings.of(parsed, world_size)
    for line in parsed.remarks:
        show(line)

    import torch

    from truetune.distributed.process_group import Ranks, device_for
    from truetune.planning.memory_report import memory_report
    from truetune.planning.preview import reasons_shown, records_shown, schedule_shown
    from truetune.training.setup.from_flags import prepare
    from truetune.training.setup.summary import summary

    is_for_gpus = asked.simulates and not settings.model.use_cpu
    device = torch.device("cuda") if is_for_gpus else device_for(settings.model.use_cpu)
    with quiet_libraries():
        ranks = Ranks(0, world_size, local_world_size, device, is_simulated=True)
        planned = prepare(settings, show, will_write=False, ranks=ranks)
        for line in without_effect(planned.settings, parsed):
            show(line)
        shown = *summary(planned), *reasons_shown(planned), *schedule_shown(planned)
        for line in (*shown, "", *records_shown(planned)):
            show(line)
        if asked.simulates:
            show("")
            for line in memory_report(planned, asked.device_bytes):
                show(line)
