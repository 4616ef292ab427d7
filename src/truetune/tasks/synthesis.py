"""Synthesis: the model learns to write whole rows of a table, each after its label."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig

from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import Columns, Kind
from truetune.data.reading.examples import Examples
from truetune.data.reading.records import quoted
from truetune.data.tokenization.formats import plain_ids
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.errors import InputError
from truetune.tasks.causal_lm import CausalFormat, CausalLM

# Half a character, or a control code other than a tab or a line break.
_BROKEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffd\ud800-\udfff]")


class RowFormat:
    """A row is a line of `name: value` for each column, with the label first and the text last.

    The prompt ends with the name of the first cell that the model writes.
    """

    def __init__(self, columns: Columns) -> None:
        self._label, self._text = columns.label_column, columns.text_column or ""
        self._others = columns.other_columns or ()
        self._first, *self._later = (*self._others, self._text)
        cells = "".join(rf"([^\n]*)\n *{re.escape(name)}:" for name in self._later)
        self._pattern = re.compile(rf"{cells}(.+)", re.DOTALL)

    def prompt(self, label: str) -> str:
        line = f"{self._label}: {_on_one_line(label)}\n" if self._label else ""
        return f"{line}{self._first}:"

    def target(self, cells: Mapping[str, str], text: str) -> str:
        pairs = zip(self._others, self._later, strict=True)
        lines = (f" {_on_one_line(cells[name])}".rstrip() + f"\n{then}:" for name, then in pairs)
        return f"{''.join(lines)} {text.strip()}"

    def parsed(self, label: str, target: str) -> dict[str, str] | None:
        """Gives the cells by column, or None if the model did not write a whole row."""
        if not (found := self._pattern.fullmatch(target)):
            return None
        *others, text = (each.strip() for each in found.groups())
        try:
            others = [json.loads(each) if each.startswith('"') else each for each in others]
        except ValueError:
            return None
        if not text or any(map(_BROKEN.search, [text, *others])):
            return None
        cells = dict(zip(self._others, others, strict=True)) | {self._text: text}
        return cells | {self._label: label} if self._label else cells


def _on_one_line(cell: str) -> str:
    needs_quotes = cell.startswith('"') or "\n" in cell
    return json.dumps(cell, ensure_ascii=False) if needs_quotes else cell


def _example(causal: CausalFormat, prompt: list[int], target: list[int]) -> TokenizedExample | None:
    """The end of the text gives way, since a row is drawn after its whole prompt."""
    if (room := causal.capacity - len(prompt)) < 1:
        raise InputError("A row's label and first name leave it no room. Raise --max_length.")
    example = causal.example(prompt, target[:room])
    return example and replace(example, truncated=len(target) > room)


class Synthesis(CausalLM):
    name, title = "synthesis", "writer of synthetic rows"
    kinds = ("table",)
    records_wanted = "a table with --text_column"
    time_on_a_cpu = 2.0  # A model learns to heed the label long after it has learnt the style.

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        rows, causal = RowFormat(records.columns), CausalFormat(encoding)
        for chunk in chunks(records.items):
            for record in chunk:
                if encoding.labels and record.target not in encoding.labels:
                    raise InputError(
                        f"{record.place}: the label {quoted(record.target)} is not one of the "
                        "model's. Correct it, or train with it among --labels."
                    )
            prompts = [rows.prompt(record.target) for record in chunk]
            targets = [rows.target(record.cells or {}, record.prompt) for record in chunk]
            both = (plain_ids(encoding.tokenizer, texts) for texts in (prompts, targets))
            yield from map(partial(_example, causal), *both)

    def encode_prompt(self, prompt: str, encoding: Encoding, kind: Kind) -> list[int]:
        return super().encode_prompt(prompt, encoding, "text")

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        return (
            f"{model} ({config.model_type}) cannot write synthetic rows. Choose a causal language "
            "model, such as GPT-2."
        )


TASK = Synthesis()
