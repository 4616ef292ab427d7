"""The options of `truetune generate`."""

from dataclasses import dataclass

from truetune.settings.groups import REVISION_HELP, TRUST_HELP
from truetune.settings.options import POSITIVE, RATE, SEED, Group, option

SAMPLING_OPTIONS = ("temperature", "top_p", "seed")
WRITING_OPTIONS = ("max_new_tokens", "num_beams", "do_sample", *SAMPLING_OPTIONS)


@dataclass(frozen=True)
class GenerateSettings(Group):
    """Generation."""

    model_name_or_path: str = option(
        "A run's output folder, or any model's name. The flag itself may be left out.",
        aliases=("model_name",),
    )
    revision: str | None = option(REVISION_HELP, None, aliases=("model_revision",))
    trust_remote_code: bool = option(TRUST_HELP, False)
    prompt: str | None = option(
        "The prompt, or the text to classify; by default each line of standard input.", None
    )
    max_new_tokens: int = option("The most tokens to write.", 128, limit=POSITIVE)
    num_beams: int = option("Beams to search with.", 1, limit=POSITIVE)
    do_sample: bool = option("Sample each token instead of taking the likeliest.", False)
    temperature: float = option("The temperature of sampling.", 1.0, limit=POSITIVE)
    top_p: float = option("Sample among the likeliest tokens with this much mass.", 1.0, limit=RATE)
    seed: int | None = option("Makes sampling repeatable.", None, limit=SEED)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)
