"""`truetune generate`."""

import secrets
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from truetune.cli.output import output_is_read, quiet_libraries, remark, show
from truetune.errors import InputError
from truetune.settings.groups import PretrainedSettings
from truetune.settings.options import POSITIVE, RATE, SEED, option
from truetune.settings.parser import ParsedArgs, Parser

_SAMPLING_OPTIONS = ("temperature", "top_p", "seed")
_GENERATION_OPTIONS = ("max_new_tokens", "num_beams", "do_sample", *_SAMPLING_OPTIONS)


@dataclass(frozen=True)
class GenerateSettings(PretrainedSettings):
    """Generation."""

    prompt: str | None = option(
        "The prompt, the text to label or an image's path; by default each line of standard input."
    )
    max_new_tokens: int = option("The most tokens to write.", 128, limit=POSITIVE)
    num_beams: int = option("Beams for beam search.", 1, limit=POSITIVE)
    do_sample: bool = option("Sample each token instead of taking the likeliest.", False)
    temperature: float = option("The temperature of sampling.", 1.0, limit=POSITIVE)
    top_p: float = option("The probability mass that nucleus sampling keeps.", 1.0, limit=RATE)
    seed: int | None = option("Makes sampling repeatable.", limit=SEED)
    bf16: bool = option("Compute in bfloat16.", False)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)


PARSER = Parser(
    "truetune generate",
    "Try a model: answer a prompt, or label a text or an image, as it was trained to.",
    [GenerateSettings],
    positional="model_name_or_path",
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(GenerateSettings)
    prompts = _prompts(settings.prompt)

    from truetune.backend.rng import seeded
    from truetune.distributed.process_group import device_for
    from truetune.models.for_inference import LoadedModel
    from truetune.models.generate import GenerationOptions, answer, is_cut
    from truetune.models.objectives.task_loss import ComputeContext
    from truetune.models.stored_model import StoredModel

    options = GenerationOptions(
        settings.max_new_tokens,
        settings.num_beams,
        settings.do_sample,
        settings.temperature,
        settings.top_p,
    )
    seed = secrets.randbits(63) if settings.seed is None else settings.seed
    with quiet_libraries(), seeded(seed):
        name, revision = settings.model_name_or_path, settings.revision
        stored = StoredModel.read(name, revision, settings.trust_remote_code)
        computing = ComputeContext("bf16" if settings.bf16 else "fp32")
        saved = LoadedModel.read(stored, device_for(settings.use_cpu), computing.precision)
        classifies = not saved.task_info.task.generates
        unread = parsed.without_effect(_GENERATION_OPTIONS, "on a classifier") if classifies else []
        if not classifies and not settings.do_sample:
            unread = parsed.without_effect(_SAMPLING_OPTIONS, "without --do_sample")
        for line in [*parsed.remarks, *settings.revision_without_effect(), *unread]:
            remark(line)
        for prompt in prompts:
            if is_cut(saved, prompt):
                remark(f"The prompt is cut to fit {saved.task_info.max_length} tokens.")
            show(answer(saved, prompt, options, computing))
            if not output_is_read():
                break


def _prompts(prompt: str | None) -> Iterable[str]:
    if prompt is not None:
        try:
            prompt.encode()
        except UnicodeEncodeError:  # Python keeps an argument's undecodable bytes as surrogates.
            raise InputError("--prompt is not UTF-8. Convert it, for example with iconv.") from None
        return [prompt]
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("Give --prompt, or pipe in one prompt a line.")
    return _piped_prompts()


def _piped_prompts() -> Iterator[str]:
    for number, raw in enumerate(sys.stdin.buffer, 1):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(
                f"Standard input, line {number}: the text is not UTF-8. Convert it, for example "
                "with iconv."
            ) from None
        if line.strip():
            yield line.rstrip("\r\n")
