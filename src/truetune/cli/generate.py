"""`truetune generate`."""

import secrets
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from truetune.cli.output import output_is_read, quiet_libraries, remark, show
from truetune.cli.predict import predict_file
from truetune.errors import InputError
from truetune.settings.groups import PretrainedSettings
from truetune.settings.options import POSITIVE, RATE, SEED, option
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.predict import PredictSettings

_SAMPLING_OPTIONS = ("temperature", "top_p", "seed")
_GENERATION_OPTIONS = ("max_new_tokens", "num_beams", "do_sample", *_SAMPLING_OPTIONS)
_FILE_OPTIONS = (
    *("output_file", "text_column", "prediction_column", "encoding", "sheet_name"),
    *("skip_bad_records", "per_device_eval_batch_size"),
)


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
    chat: bool = option("Hold a conversation, with each line of input as your next turn.", False)
    system_prompt: str | None = option("The system turn that opens a conversation.")
    data_path: Path | None = option(
        "A file of prompts, in any form that `train` reads. It needs --output_file."
    )
    output_file: Path | None = option(
        "The file for each row of --data_path with its answer, written as `predict` does."
    )
    text_column: str | None = option(
        "The column of prompts; by default as in training, or one with a usual name.",
        aliases=("prompt_column", "messages_column"),
    )
    prediction_column: str | None = option("The column of answers; by default prediction.")
    encoding: str | None = option("The encoding of --data_path, such as cp1252; by default UTF-8.")
    sheet_name: str | None = option("The sheet to read, if a workbook has several.")
    skip_bad_records: bool = option("Give a broken row an empty answer instead of stopping.", False)
    per_device_eval_batch_size: int | None = option(
        "Prompts in a forward pass; by default 16.", aliases=("batch_size",), limit=POSITIVE
    )
    bf16: bool = option("Compute in bfloat16.", False)
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False)

    def check_together(self) -> None:
        if self.data_path and (self.chat or self.prompt is not None):
            raise InputError("--data_path holds the prompts. Remove --prompt and --chat.")
        if self.system_prompt and not self.chat:
            raise InputError("--system_prompt opens a conversation. Add --chat.")


PARSER = Parser(
    "truetune generate",
    "Try a model on a prompt, a file of prompts or a conversation, as it was trained.",
    [GenerateSettings],
    positional="model_name_or_path",
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(GenerateSettings)
    if settings.data_path is None:
        if for_files := [name for name in _FILE_OPTIONS if name in parsed.values]:
            raise InputError(f"--{for_files[0]} is for a file of prompts. Add --data_path.")
        _answer_each(parsed, settings)
        return
    remarks = partial(_remarks, parsed, settings)
    predict_file(parsed.build(PredictSettings), remarks, _sampling(settings), _seed(settings))


def _answer_each(parsed: ParsedArgs, settings: GenerateSettings) -> None:
    prompts = _turns(settings.prompt) if settings.chat else _prompts(settings.prompt)

    from truetune.backend.rng import seeded
    from truetune.data.reading.records import BadRecordError
    from truetune.distributed.process_group import device_for
    from truetune.models.conversation import Conversation
    from truetune.models.for_inference import LoadedModel
    from truetune.models.generate import GenerationOptions, answer, is_cut
    from truetune.models.objectives.task_loss import ComputeContext
    from truetune.models.stored_model import StoredModel

    options = GenerationOptions(settings.max_new_tokens, settings.num_beams, **_sampling(settings))
    with quiet_libraries(), seeded(_seed(settings)):
        name, revision = settings.model_name_or_path, settings.revision
        stored = StoredModel.read(name, revision, settings.trust_remote_code)
        computing = ComputeContext("bf16" if settings.bf16 else "fp32")
        saved = LoadedModel.read(stored, device_for(settings.use_cpu), computing.precision)
        chat = Conversation(saved, name, settings.system_prompt) if settings.chat else None
        for line in _remarks(parsed, settings, saved.task_info.task.generates):
            remark(line)
        for prompt in prompts:
            if chat is None:
                if is_cut(saved, prompt):
                    remark(f"The prompt is cut to fit {saved.task_info.max_length} tokens.")
                show(answer(saved, prompt, options, computing))
            else:
                try:
                    was_cut, text = chat.is_cut, chat.answer(prompt, options, computing)
                except BadRecordError as fault:
                    if not sys.stdin.isatty():
                        raise InputError(f"The conversation: {fault}.") from None
                    remark(f"That turn is left out: {fault}.")
                    continue
                if chat.is_cut and not was_cut:
                    remark("The conversation is long, so the model no longer sees its start.")
                show(text)
            if not output_is_read():
                break


def _seed(settings: GenerateSettings) -> int:
    return secrets.randbits(63) if settings.seed is None else settings.seed


def _sampling(settings: GenerateSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("do_sample", "temperature", "top_p")}


def _remarks(parsed: ParsedArgs, settings: GenerateSettings, writes_text: bool) -> list[str]:
    unread = [] if writes_text else parsed.without_effect(_GENERATION_OPTIONS, "on a classifier")
    if writes_text and not settings.do_sample:
        unread = parsed.without_effect(_SAMPLING_OPTIONS, "without --do_sample")
    return [*parsed.remarks, *settings.revision_without_effect(), *unread]


def _turns(first: str | None) -> Iterator[str]:
    """The user's side of a conversation: any --prompt, and then each line of standard input."""
    if first is not None:
        yield from _prompts(first)
    if sys.stdin is None:
        return
    if sys.stdin.isatty():
        remark("Type a message and press Enter. Ctrl-D ends the conversation.")
    yield from _piped_prompts()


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
