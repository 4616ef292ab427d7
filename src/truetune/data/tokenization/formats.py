"""Where the special tokens, the prompt and the target go for each task, and what is cut to fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def plain_ids(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], *, as_target: bool = False
) -> list[list[int]]:
    """Each text's ids, whole, with no special tokens added."""
    return _encode(tokenizer, texts, as_target=as_target, special=False)


class CausalFormat:
    """start, prompt, target, stop. The target and the stop token are supervised."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._frame = _Frame(_frame_of(tokenizer).start, [_stop_token(tokenizer)])
        self._room = self._frame.room(max_length, least=2)

    def prompt_ids(self, prompt: list[int]) -> list[int]:
        prompt = _without_start(prompt, self._frame.start)
        return self._frame.start + _last(prompt, self._room - 1)

    def item(self, prompt: list[int], target: list[int]) -> TokenizedExample | None:
        prompt, target = _without_start(prompt, self._frame.start), self._frame.strip(target)
        if not target:
            return None
        truncated = len(prompt) + len(target) > self._room
        # The prompt gives way to a target that can be kept whole. Otherwise both are cut.
        fits = len(target) < self._room
        prompt = _last(prompt, self._room - len(target) if fits else self._room // 2)
        input_ids = self._frame.around(prompt + target[: self._room - len(prompt)])
        # Nothing comes before position 0, so it is never predicted.
        unsupervised = max(1, len(self._frame.start) + len(prompt))
        labels = [IGNORE_INDEX] * unsupervised + input_ids[unsupervised:]
        return TokenizedExample(input_ids, labels, len(input_ids) - unsupervised, truncated)


class EncoderFormat:
    """The start of a text, between the special tokens that the tokenizer puts around one."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._frame = _frame_of(tokenizer)
        self._room = self._frame.room(max_length)

    def input_ids(self, text: list[int]) -> list[int]:
        return self._frame.around(self._frame.strip(text)[: self._room])

    def cuts(self, text: list[int]) -> bool:
        return len(self._frame.strip(text)) > self._room

    def item(self, text: list[int], class_id: int) -> TokenizedExample | None:
        input_ids = self.input_ids(text)
        return TokenizedExample(input_ids, class_id, 1, self.cuts(text)) if input_ids else None


class Seq2SeqFormat:
    """The prompt for the encoder and the target for the decoder, each within `max_length`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._encoder = EncoderFormat(tokenizer, max_length)
        frame = _frame_of(tokenizer, as_target=True)
        self._frame = frame if frame.end else _Frame(frame.start, [_stop_token(tokenizer)])
        self._room = self._frame.room(max_length)

    def item(self, prompt: list[int], target: list[int]) -> TokenizedExample | None:
        input_ids, target = self._encoder.input_ids(prompt), self._frame.strip(target)
        if not input_ids or not target:
            return None
        labels = self._frame.around(target[: self._room])
        truncated = self._encoder.cuts(prompt) or len(target) > self._room
        return TokenizedExample(input_ids, labels, len(labels), truncated)


@dataclass(frozen=True)
class _Frame:
    """The special tokens before and after a sequence."""

    start: list[int]
    end: list[int]

    def around(self, ids: list[int]) -> list[int]:
        return self.start + ids + self.end

    def strip(self, ids: list[int]) -> list[int]:
        """Removes the frame from a text that already spells it out, so that it is not doubled."""
        ids = _without_start(ids, self.start)
        stop = len(ids)
        while stop and ids[stop - 1] in self.end:
            stop -= 1
        return ids[:stop]

    def room(self, max_length: int, least: int = 1) -> int:
        special = len(self.start) + len(self.end)
        if max_length - special < least:
            raise InputError(
                f"With a maximum length of {max_length}, no record keeps a target: special tokens "
                f"take {special}. Raise it to at least {special + least}."
            )
        return max_length - special


def _frame_of(tokenizer: "PreTrainedTokenizerBase", *, as_target: bool = False) -> _Frame:
    """Found by trying the tokenizer, as its attributes do not say which tokens it really adds."""
    probe = ["a"]
    (bare,) = _encode(tokenizer, probe, as_target=as_target, special=False)
    (framed,) = _encode(tokenizer, probe, as_target=as_target, special=True)
    # From the right, since an unknown probe can have the id of the start token.
    for start in range(len(framed) - len(bare), -1, -1):
        if framed[start : start + len(bare)] == bare and (bare or not framed):
            return _Frame(framed[:start], framed[start + len(bare) :])
    raise InputError(
        f"The tokenizer of {tokenizer.name_or_path} does not encode plain text in a way that "
        "truetune can follow. Check that the model's folder holds its tokenizer files."
    )


def _encode(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], *, as_target: bool, special: bool
) -> list[list[int]]:
    encoded = tokenizer(
        text=None if as_target else texts,
        text_target=texts if as_target else None,
        add_special_tokens=special,
        padding=False,
        truncation=False,
        return_attention_mask=False,
        verbose=False,  # it would warn about lengths that are cut afterwards
    )
    return encoded["input_ids"]


def _stop_token(tokenizer: "PreTrainedTokenizerBase") -> int:
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if isinstance(token_id, int):
            return token_id
    raise InputError(
        f"The tokenizer of {tokenizer.name_or_path} has no stop token, so the model could not "
        'learn where a target ends. Set "eos_token" in its tokenizer_config.json.'
    )


def _without_start(ids: list[int], start: list[int]) -> list[int]:
    first = 0
    while first < len(ids) and ids[first] in start:
        first += 1
    return ids[first:]


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(0, len(ids) - count) :]
