"""`truetune generate`."""

import secrets
import sys
from collections.abc import Iterable, Iterator

from truetune.cli.output import output_is_read, quiet_libraries, remark, show
from truetune.errors import InputError
from truetune.settings.generate import SAMPLING_OPTIONS, WRITING_OPTIONS, GenerateSettings
from truetune.settings.groups import revision_without_effect
from truetune.settings.parser import ParsedArgs, Parser

PARSER = Parser(
    "truetune generate",
    "Try a model: answer a prompt, or classify a text, in the format it was trained on.",
    [GenerateSettings],
    positional="model_name_or_path",
)


def run(given: ParsedArgs) -> None:
    settings = given.build(GenerateSettings)
    prompts = _prompts(settings.prompt)

    from truetune.backend.rng import seeded
    from truetune.distributed.process_group import device_for
    from truetune.models.for_inference import LoadedModel
    from truetune.models.generate import Search, classify, cuts, encode, write
    from truetune.models.stored_model import StoredModel

    search = Search(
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
        saved = LoadedModel.read(stored, device_for(settings.use_cpu))
        classifies = saved.usage.task == "classification"
        unread = _without_effect(given, classifies, settings.do_sample)
        for line in [*given.remarks, *revision_without_effect(name, revision), *unread]:
            remark(line)
        for prompt in prompts:
            if cuts(saved, prompt):
                remark(f"The prompt is cut to fit {saved.usage.max_length} tokens.")
            if classifies:
                show("{}\t{:.3f}".format(*classify(saved, prompt)))
            else:
                show(write(saved, [encode(saved, prompt)], search)[0].text)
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


def _without_effect(given: ParsedArgs, classifies: bool, samples: bool) -> list[str]:
    unread = WRITING_OPTIONS if classifies else () if samples else SAMPLING_OPTIONS
    reason = "on a classifier" if classifies else "without --do_sample"
    return [f"--{name} has no effect {reason}." for name in unread if name in given.values]
