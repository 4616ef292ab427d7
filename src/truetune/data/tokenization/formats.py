"""Puts a tokenizer's special tokens around a text, and cuts the text to fit between them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from truetune.data.example import TokenizedExample
from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def plain_ids(
    tokenizer: "PreTrainedTokenizerBase",
    texts: list[str],
    *,
    as_target: bool = False,
    add_special_tokens: bool = False,
) -> list[list[int]]:
    """Each text's ids, neither cut nor padded."""
    encoded = tokenizer(
        text=None if as_target else texts,
        text_target=texts if as_target else None,
        add_special_tokens=add_special_tokens,
        padding=False,
        truncation=False,
        return_attention_mask=False,
        verbose=False,  # It would warn about lengths that are cut afterwards.
    )
    return encoded["input_ids"]


class EncoderFormat:
    """Keeps the start of a text, between the special tokens that the tokenizer puts around one."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", max_length: int) -> None:
        self._frame = Frame.of(tokenizer)
        self._capacity = self._frame.capacity(max_length)

    def input_ids(self, text: list[int]) -> list[int]:
        return self._frame.around(self._frame.strip(text)[: self._capacity])

    def cuts(self, text: list[int]) -> bool:
        return len(self._frame.strip(text)) > self._capacity

    def example(self, text: list[int], label: Any) -> TokenizedExample | None:
        """The label counts as one target."""
        input_ids = self.input_ids(text)
        return TokenizedExample.of(input_ids, label, 1, self.cuts(text)) if input_ids else None


@dataclass(frozen=True)
class Frame:
    """The special tokens before and after a sequence."""

    start: list[int]
    end: list[int]

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", *, as_target: bool = False) -> "Frame":
        """Tries the tokenizer, because its attributes do not say which tokens it really adds."""
        (bare,) = plain_ids(tokenizer, ["a"], as_target=as_target)
        (framed,) = plain_ids(tokenizer, ["a"], as_target=as_target, add_special_tokens=True)
        # We search from the right, since an unknown word can have the id of the start token.
        for start in range(len(framed) - len(bare), -1, -1):
            if framed[start : start + len(bare)] == bare and (bare or not framed):
                return cls(framed[:start], framed[start + len(bare) :])
        raise InputError(
            f"The tokenizer of {tokenizer.name_or_path} does not encode plain text in a way that "
            "truetune can follow. Check that the model's folder holds its tokenizer files."
        )

    def around(self, ids: list[int]) -> list[int]:
        return self.start + ids + self.end

    def without_start(self, ids: list[int]) -> list[int]:
        first = 0
        while first < len(ids) and ids[first] in self.start:
            first += 1
        return ids[first:]

    def strip(self, ids: list[int]) -> list[int]:
        """Removes the frame from a text that already spells it out, so that it is not doubled."""
        ids = self.without_start(ids)
        stop = len(ids)
        while stop and ids[stop - 1] in self.end:
            stop -= 1
        return ids[:stop]

    def capacity(self, max_length: int, least: int = 1) -> int:
        """The number of tokens that fit inside the frame."""
        special = len(self.start) + len(self.end)
        if max_length - special < least:
            raise InputError(
                f"With a maximum length of {max_length}, no record keeps a target: special tokens "
                f"take {special}. Raise it to at least {special + least}."
            )
        return max_length - special


def stop_token(tokenizer: "PreTrainedTokenizerBase") -> int:
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if isinstance(token_id, int):
            return token_id
    raise InputError(
        f"The tokenizer of {tokenizer.name_or_path} has no stop token, so the model could not "
        'learn where a target ends. Set "eos_token" in its tokenizer_config.json.'
    )
