"""Tokenises a list of words, and tells at which token each starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from truetune.data.tokenization.formats import Frame, plain_ids


class WordTokens(NamedTuple):
    input_ids: list[int]
    starts: list[int]  # of the words that fit, in order
    truncated: bool


class WordFormat:
    """Gives the tokens of the words joined by spaces, with none that spans two words."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._frame = tokenizer, Frame.of(tokenizer)
        self._capacity = self._frame.capacity(max_length)
        # Some tokenizers add the space before a word themselves, and others must be given it.
        first, second, both = plain_ids(tokenizer, ["a", "b", "a b"])
        self._space = "" if first + second == both else " "
        unknown = tokenizer.unk_token_id
        self._filler = [tokenizer.pad_token_id if unknown is None else unknown]

    def tokens(self, sentences: Sequence[Sequence[str]]) -> list[WordTokens]:
        spaced = [[words[0], *(self._space + word for word in words[1:])] for words in sentences]
        distinct = list({word for words in spaced for word in words})
        ids = dict(zip(distinct, plain_ids(self._tokenizer, distinct), strict=True))
        # A word that the tokenizer drops, such as a control character, still needs a place.
        return [self._joined([ids[word] or self._filler for word in words]) for words in spaced]

    def _joined(self, words: list[list[int]]) -> WordTokens:
        ids: list[int] = []
        starts = []
        for word in words:
            if len(ids) < self._capacity:
                starts.append(len(self._frame.start) + len(ids))
            ids += word
        kept = ids[: self._capacity]
        return WordTokens(self._frame.around(kept), starts, len(kept) < len(ids))
