"""Recognises text that has already been through the tokenizer's chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "truetuneprobe"
# Such as <|im_start|> or [INST]. A plain "User:" is too common in real text to go by.
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class TemplateMarkers:
    """What a chat template writes around a user's turn. Found from the tokenizer alone."""

    start: str = ""  # the start token, if the template writes it
    opening: str = ""  # the marker that comes first, after any start token
    closing: str = ""  # all that lies between a user's words and the answer

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "TemplateMarkers":
        text, turn = "", {"role": "user", "content": _PROBE}
        with suppress(Exception):  # There is no template, or it raises what it likes.
            rendered = tokenizer.apply_chat_template(
                [turn], tokenize=False, add_generation_prompt=True
            )
            text = str(rendered)
        before, _, after = text.partition(_PROBE)
        bos = str(tokenizer.bos_token or "")
        start = bos if before.startswith(bos) else ""
        opening = _MARKER.match(before.removeprefix(start).lstrip())
        if opening is None or not _MARKER.search(after):
            return cls()
        return cls(start, opening[0], after)

    def are_in(self, text: str) -> bool:
        """Whether the text is a rendered conversation, and does not merely mention a marker."""
        opens = text.lstrip().removeprefix(self.start).lstrip().startswith(self.opening)
        marker = _MARKER.search(self.closing)
        return bool(marker and opens and marker[0] in text)

    def as_prompt(self, text: str) -> str | None:
        """A rendered prompt with the template's own ending, which a table's cell often loses."""
        ending = self.closing.rstrip()
        if not (self.are_in(text) and text.rstrip().endswith(ending.lstrip())):
            return None
        return text.strip() + self.closing[len(ending) :]
