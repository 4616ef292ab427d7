"""When to log, evaluate and save, besides the start and the end."""

from dataclasses import dataclass

from truetune.training.samplers import Step


@dataclass(frozen=True)
class Interval:
    strategy: str  # "no", "steps" or "epoch"
    steps: int

    def ends_with(self, step: Step) -> bool:
        if self.strategy == "steps":
            return step.number % self.steps == 0
        return self.strategy == "epoch" and step.ends_epoch


@dataclass(frozen=True)
class Intervals:
    log_every: int
    evaluates: Interval
    saves: Interval
    checkpoints_kept: int | None

    def saves_after(self, step: Step, is_last: bool) -> bool:
        return self.saves.ends_with(step) or (is_last and self.saves.strategy != "no")
