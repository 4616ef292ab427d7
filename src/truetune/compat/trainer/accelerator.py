"""Stands in for `trainer.accelerator`, since training itself does not use accelerate."""

from typing import Any

import torch
from torch import nn

from truetune.distributed.process_group import Ranks


class Accelerator:
    """Tells a script its place among the ranks, under accelerate's names."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.device: torch.device = ranks.device
        self.num_processes = ranks.world_size
        self.process_index = ranks.rank
        self.local_process_index = ranks.rank % ranks.local_world_size
        self.is_main_process = ranks.is_first
        self.is_local_main_process = self.local_process_index == 0

    def print(self, *values: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        self._ranks.barrier()

    def end_training(self) -> None:
        """The process group lasts until the process ends, as another Trainer may need it."""
        self._ranks.barrier()

    def unwrap_model(self, model: nn.Module, **_: Any) -> nn.Module:
        """No model is wrapped."""
        return model

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"truetune's trainer.accelerator has no {name}, since accelerate does not run the "
            "training. Use trainer.model, trainer.save_model or torch.distributed."
        )
