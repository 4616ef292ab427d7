"""Loss scaling for fp16. A power of two changes no digit, and keeps small gradients alive."""

from dataclasses import asdict, dataclass

FIRST_SCALE = 2.0**10
_LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-8, 2.0**16
_STEPS_BEFORE_DOUBLING = 500
OVERFLOW = "This model overflows in fp16. Use --bf16, which has the range of fp32."


@dataclass
class LossScale:
    """All ranks hold the same, since they learn of an overflow from the reduced gradient."""

    value: float = 1.0
    adapts: bool = False  # never in a private run, where the data would then decide it
    steady_steps: int = 0

    def lower(self) -> bool:
        """Halves the scale after an overflow. Returns False if no scale can help."""
        self.value, self.steady_steps = self.value / 2, 0
        return self.adapts and self.value >= _LOWEST_SCALE

    def note_steady_step(self) -> None:
        self.steady_steps += 1
        if self.adapts and self.steady_steps % _STEPS_BEFORE_DOUBLING == 0:
            self.value = min(2 * self.value, _HIGHEST_SCALE)

    def state_dict(self) -> dict[str, float]:
        return asdict(self) if self.adapts else {}
