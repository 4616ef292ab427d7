"""Refuses an `eval_dataset` that shares a record or a user with `train_dataset`.

Scores on it are not noised. So where they choose a private run's weights, they may not read any
record that epsilon protects.
"""

import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset
from transformers import EarlyStoppingCallback

from truetune.backend.architectures import unwrapped
from truetune.backend.rng import seeded
from truetune.compat.trainer.arguments import field_of
from truetune.compat.trainer.data import DataBuilder
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.data.example import IGNORE_INDEX
from truetune.data.overlap import first_shared
from truetune.data.reading.examples import label_of
from truetune.errors import InputError, PrivacyError

Key = Callable[[Mapping[str, Any]], Hashable]

_ROWS_AT_ONCE = 64
_TEXT_COLUMNS = {"text", "prompt", "completion", "messages", "conversations", "chosen", "rejected"}
# These columns name, place, mask or label a record, so a copy of it may differ in them.
_NOT_CONTENT = re.compile(
    r"(.*[_ ])?(id|idx|index|uid|uuid|guid|key|row|number|split|source|length|masks?|positions)"
    r"|labels?|label_ids|(token_type|position)_ids|__index_level_\d+__",
    re.IGNORECASE,
)


def require_held_out(trainer: Any, data: DataBuilder) -> None:
    arguments, held_out = trainer.args, trainer.eval_dataset
    if held_out is None and (arguments.eval_strategy != "no" or arguments.eval_on_start):
        raise InputError("eval_strategy and eval_on_start need records. Pass eval_dataset.")
    if held_out is None:
        return
    parts = {"eval_dataset": held_out}
    if isinstance(held_out, Mapping):
        parts = {f'eval_dataset["{name}"]': part for name, part in held_out.items()}
    if arguments.eval_strategy != "no":  # What cannot be read must not stop the run halfway.
        for name, part in parts.items():
            DatasetView.of(part, name)
    if not data.settings.privacy.enabled or (choice := _choice_by_score(trainer)) is None:
        return
    comparison = Comparison(
        frozenset(inspect.signature(unwrapped(trainer.model).forward).parameters),
        frozenset({*_TEXT_COLUMNS, field_of(arguments, "dataset_text_field") or "text"}),
        data.has_decoder,
        data.pad_token_id,
        data.settings.units.user_column,
    )
    train = DatasetView.of(trainer.train_dataset, "train_dataset")
    for name, part in parts.items():
        with seeded(0):  # A data set may draw random numbers as it is read.
            overlap = comparison.overlap(DatasetView.of(part, name), train)
        if overlap:
            raise PrivacyError(
                f"{overlap}, so {choice} would read private records without noise. "
                "Hold other records out."
            )


def _choice_by_score(trainer: Any) -> str | None:
    """Names the setting by which scores decide which weights are released, if there is one."""
    arguments = trainer.args
    if any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks):
        return "early stopping"
    if arguments.load_best_model_at_end:
        return "load_best_model_at_end"
    if arguments.save_strategy == "best":
        return 'save_strategy="best"'
    return "metric_for_best_model" if arguments.metric_for_best_model else None


@dataclass(frozen=True)
class Comparison:
    """Compares rows by what the model learns from, whatever their ids, padding or types."""

    model_inputs: frozenset[str]
    text_columns: frozenset[str]
    has_decoder: bool  # Its labels are a text of their own.
    pad_token_id: int | None
    user_column: str | None

    def overlap(self, held_out: DatasetView, train: DatasetView) -> str | None:
        """Describes the first pair of rows that are one record or one user's."""
        if pair := _same_place(held_out, train):
            return f"{held_out.name}[{pair[0]}] is {train.name}[{pair[1]}]"
        if _has_transform(held_out) and _has_transform(train):  # It may crop or mask at random.
            held_out, train = (
                replace(rows, dataset=rows.dataset.with_format(None)) for rows in (held_out, train)
            )
        found = first_shared(_each_row(held_out), _each_row(train), self._keys(held_out, train))
        return " ".join(found) if found else None

    def _keys(self, held_out: DatasetView, train: DatasetView) -> list[tuple[str, Key]]:
        shared = _columns(held_out.first).keys() & _columns(train.first).keys()
        content = {name for name in shared if not _NOT_CONTENT.fullmatch(name)} - {self.user_column}
        inputs = content & self.model_inputs
        if inputs and self.has_decoder:
            inputs |= shared & {"labels"}
        groups = [group for group in (inputs, shared & self.text_columns) if group] or [content]
        if not groups[0]:
            raise PrivacyError(
                f"{held_out.name} and {train.name} have no column of content in common, so they "
                "cannot be checked for shared records. Prepare both in the same way."
            )
        keys: list[tuple[str, Key]] = [
            ("has the same content as", partial(self._digest, sorted(group))) for group in groups
        ]
        if (column := self.user_column) is not None:
            if column not in shared:
                raise PrivacyError(
                    f'{held_out.name} and {train.name} both need the column "{column}", so that '
                    "they can be checked for shared users. Add it."
                )
            keys.append(("has the same user as", lambda row: _user_name(row.get(column))))
        return keys

    def _digest(self, columns: Sequence[str], row: Mapping[str, Any]) -> bytes:
        cells = []
        for name in columns:
            cell = row.get(name)
            reads_text = name == "input" and self.pad_token_id is not None
            holds_tokens = reads_text or name in ("input_ids", "labels")
            if holds_tokens and (tokens := _numbers(cell)) is not None:
                mask = _numbers(row.get("attention_mask")) if name == "input_ids" else None
                cell = self._unpadded(tokens, mask)
            cells.append(self._canonical(cell))
        return hashlib.sha256(repr(cells).encode()).digest()

    def _unpadded(self, tokens: NDArray[Any], mask: NDArray[Any] | None) -> NDArray[Any]:
        """Drops padding on the left too, which only tokens can have."""
        if mask is not None and mask.shape == tokens.shape:
            tokens = tokens[mask != 0]
        real = np.flatnonzero(~self._is_padding(tokens))
        return tokens[real[0] :] if len(real) else tokens

    def _is_padding(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return (values == 0) | (values == IGNORE_INDEX) | (values == (self.pad_token_id or 0))

    def _canonical(self, cell: Any) -> Any:
        if isinstance(cell, str):
            return str(cell).strip()
        if isinstance(cell, Mapping):  # Arrow gives each row the others' keys, set to None.
            parts = ((str(name), part) for name, part in cell.items() if part is not None)
            return sorted((name, self._canonical(part)) for name, part in parts)
        if (values := _numbers(cell)) is not None:
            real = np.flatnonzero(~self._is_padding(values))
            kept = values[: real[-1] + 1] if len(real) else values[:0]
            return hashlib.sha256(kept.tobytes()).digest()
        if isinstance(cell, list | tuple | np.ndarray):
            return [self._canonical(part) for part in cell]
        return self._canonical(vars(cell)) if hasattr(cell, "__dict__") else repr(cell)


def _numbers(cell: Any) -> NDArray[np.float64] | None:
    """Flattens the cell, at the precision that lists, arrays, tensors and images all keep."""
    if isinstance(cell, torch.Tensor):
        cell = cell.detach().cpu()
        cell = cell.float() if cell.is_floating_point() else cell
    try:
        values = np.asarray(cell)
    except ValueError:  # Its parts differ in length.
        return None
    if values.dtype.kind not in "biuf":
        return None
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    return values.astype(np.float64).ravel()


def _columns(row: Any) -> Mapping[str, Any]:
    """A tuple's input is its first array or text. What follows are masks, labels and indices."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, tuple | list):
        wholes = (part for part in row if not _is_one_number(part))
        return {"input": next(wholes, row)}
    is_record = hasattr(row, "__dict__") and _numbers(row) is None
    return vars(row) if is_record else {"input": row}


def _is_one_number(cell: Any) -> bool:
    return (values := _numbers(cell)) is not None and values.size == 1 and not np.ndim(cell)


def _user_name(cell: Any) -> str:
    name = cell.item() if isinstance(cell, torch.Tensor | np.generic) else cell
    return label_of(str(name)).casefold()


def _each_row(rows: DatasetView) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        indices = range(start, min(start + _ROWS_AT_ONCE, len(rows)))
        for index, row in zip(indices, rows(indices), strict=True):
            yield f"{rows.name}[{index}]", _columns(row)


def _has_transform(rows: DatasetView) -> bool:
    return hasattr(rows.dataset, "with_format") and rows.dataset.format["type"] == "custom"


def _same_place(held_out: DatasetView, train: DatasetView) -> tuple[int, int] | None:
    """Finds a row of one underlying data set, even if it reads differently each time."""
    (first, ours), (second, theirs) = _base_of(held_out.dataset), _base_of(train.dataset)
    if first is not second:
        return None
    indices = {place: index for index, place in enumerate(theirs)}
    return next(((i, indices[place]) for i, place in enumerate(ours) if place in indices), None)


def _base_of(dataset: Any) -> tuple[Any, Sequence[int]]:
    """Gives the data set beneath any `Subset`s, and each row's index in it."""
    if not isinstance(dataset, Subset):
        return dataset, range(len(dataset))
    base, places = _base_of(dataset.dataset)
    return base, [places[int(index)] for index in dataset.indices]
