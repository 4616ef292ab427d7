"""The options that `truetune synthesize` has beside those of `train`."""

from dataclasses import dataclass

from truetune.settings.options import POSITIVE, RATE, REQUIRED, Group, Limit, option

MAX_ROWS = 10_000_000  # in one draw, since they are held in memory
HELD_OUT_FRACTION, HELD_OUT_FOR_THE_LOSS = 0.1, 256


@dataclass(frozen=True)
class SynthesisSettings(Group):
    """Synthetic rows."""

    count: int = option(
        "The number of rows to draw. Without --data_path, they are added to a finished folder.",
        REQUIRED,
        limit=Limit(f"from 1 to {MAX_ROWS:,}", lambda value: 1 <= value <= MAX_ROWS),
    )
    temperature: float = option("The temperature of sampling.", 1.0, limit=POSITIVE)
    top_p: float = option("The probability mass that nucleus sampling keeps.", 1.0, limit=RATE)
