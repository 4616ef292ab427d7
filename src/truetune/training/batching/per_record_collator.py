"""Serves a script's own data set through its own collator."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding, Tensors, form_of, joined
from truetune.data.example import IGNORE_INDEX
from truetune.errors import InputError, PrivacyError
from truetune.models.objectives.user_loss import target_counts
from truetune.training.batching.record_rng import require_stateless, seeded_for_record
from truetune.training.batching.source import MicroBatch, ProbeBatch

_CANDIDATES = 32  # records among which the check's examples are chosen
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels")
_PER_DECODED_TOKEN = ("labels", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class CollatorSource:
    """In ordinary runs and evaluation, the collator is given a whole micro-batch."""

    rows: Callable[[Sequence[int]], list[Any]]
    collator: Callable[[list[Any]], Any]
    lengths: NDArray[np.int32]
    shifts_labels: bool  # the first label of a causal model is never predicted
    has_public_dummy = False  # it is the first record, with no weight

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.lengths.tobytes()).hexdigest()[:16]

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        yield self._weighted(self.collate(self.rows(records or [0])), records)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        raise NotImplementedError("Only a private run is checked.")

    def padding(self, batch: Batch) -> Padding:
        return {}

    def collate(self, rows: list[Any]) -> dict[str, Any]:
        batch = self.collator(rows)
        if not isinstance(batch, Mapping) or not batch:
            raise InputError(
                f"data_collator must return a dict of the model's inputs, but gave {batch!r:.80}."
            )
        return dict(batch)

    def labels_of(self, records: Sequence[int]) -> Any:
        """Any random draws have one seed, so a record's labels do not depend on its place."""
        with seeded_for_record(0, 0):
            return self.collate(self.rows(records)).get("labels")

    def _weighted(self, batch: dict[str, Any], records: Sequence[int]) -> MicroBatch:
        counts = target_counts(batch, self.shifts_labels)
        if counts is None:
            counts = torch.ones(len(records) or 1, dtype=torch.long)
        elif batch["labels"].is_floating_point() and batch["labels"].numel() == len(counts):
            counts = torch.ones_like(counts)  # A score of -100 is a number, and no mark to skip it.
        return MicroBatch(batch, counts * bool(records), records)


@dataclass(frozen=True)
class PerRecordCollatorSource(CollatorSource):
    """In private runs the collator sees one record at a time, so it cannot mix or shift them.

    Each record's random draws follow from the step's secret seed and that record's index. Tokens
    under an attention mask are then padded on the right. Any other tensors share a micro-batch
    only if their shapes are equal.
    """

    pad_token_id: int = 0
    has_decoder: bool = False

    def batches(self, records: Sequence[int], same_length: bool, seed: int) -> Iterator[MicroBatch]:
        examples = self._alone(records or [0], seed)
        for group in self._groups(examples, same_length):
            chosen = [records[k] for k in group] if records else []
            yield self._weighted(self._joined([examples[k] for k in group]), chosen)

    def require_stateless(self) -> None:
        what = "data_collator, or the transform of train_dataset,"
        require_stateless(self._collated, len(self.lengths), what)

    def probe_batch(self, records: Sequence[int]) -> ProbeBatch:
        """Chooses its own records, since only unequal examples show what padding does."""
        few = [self._unequal[k % len(self._unequal)] for k in range(len(records))]

        def collate(chosen: Sequence[int]) -> MicroBatch:
            return self._weighted(self._joined([few[k] for k in chosen]), chosen)

        return ProbeBatch(collate, [_sizes(each) for each in few])

    @cached_property
    def _unequal(self) -> list[Tensors]:
        """Finds three short examples that can share a batch, of different sizes if possible."""
        by_length = self.lengths.sum(1).argsort(kind="stable")
        places = np.linspace(0, len(by_length) - 1, _CANDIDATES).astype(int)
        examples = self._alone(by_length[np.unique(places)].tolist(), seed=0)
        group = max(self._groups(examples, same_length=False), key=len)
        by_size = {_sizes(examples[k]): examples[k] for k in group}
        few = sorted(by_size, key=sum)
        if len(few) < 3:  # equal examples must still be different ones, to show their influence
            others = (examples[k] for k in group if examples[k] is not by_size[_sizes(examples[k])])
            return [*by_size.values(), *others][:3]
        first, second = few[0], few.pop(len(few) // 3)
        rest = few[len(few) // 2 :] + few[1 : len(few) // 2]
        third = max(rest, key=lambda sizes: sum(map(operator.ne, sizes, first)))  # in most inputs
        return [by_size[sizes] for sizes in (first, second, third)]

    def padding(self, batch: Batch) -> Padding:
        """The probe for padding sees inputs named as the first record's, so no others get any."""
        names, paddable = self._probed
        if batch.keys() != names or not paddable <= self._paddable(batch):
            return {}
        pad_values = dict.fromkeys(("input_ids", "decoder_input_ids"), self.pad_token_id)
        pad_values["labels"] = IGNORE_INDEX
        return {name: pad_values.get(name, 0) for name in paddable}

    @cached_property
    def _probed(self) -> tuple[set[str], set[str]]:
        (first,) = self._alone([0], seed=0)
        return set(first), self._paddable(first)

    def _collated(self, record: int) -> dict[str, Any]:
        # Read alone too: a data set's transform is given all the records that are asked for.
        return self.collate(self.rows([record]))

    def _alone(self, records: Sequence[int], seed: int) -> list[Tensors]:
        examples = []
        for record in records:
            with seeded_for_record(seed, record):
                examples.append(self._collated(record))
        for name, value in (entry for example in examples for entry in example.items()):
            if value is not None and not (isinstance(value, Tensor) and value.shape[:1] == (1,)):
                got = (
                    f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else "no tensor"
                )
                raise PrivacyError(
                    f'For one record, data_collator gives {got} as "{name}". A private run needs '
                    "tensors with one row a record, to tell whose data each value is."
                )
        return [{k: v for k, v in example.items() if v is not None} for example in examples]

    def _paddable(self, example: Batch) -> set[str]:
        """Nothing can be padded if an unknown input may run along the tokens too."""
        known = {*_PER_TOKEN, *(_PER_DECODED_TOKEN if self.has_decoder else ())}
        tokens = example.get("input_ids", torch.empty(0)).shape
        if len(tokens) != 2 or example.get("attention_mask", torch.empty(0)).shape != tokens:
            return set()
        if any(tokens[1] in v.shape[1:] for name, v in example.items() if name not in known):
            return set()
        return {
            name
            for name in known & example.keys()
            if (example[name].ndim == 2 and not example[name].is_floating_point())
            or name == "attention_mask"
            if example[name].shape == tokens or (self.has_decoder and name in _PER_DECODED_TOKEN)
        }

    def _joined(self, examples: list[Tensors]) -> Tensors:
        return joined(examples, self.padding(examples[0]))

    def _groups(self, examples: list[Tensors], same_length: bool) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, example in enumerate(examples):
            groups[form_of(example, {} if same_length else self.padding(example))].append(index)
        return list(groups.values())


def _sizes(example: Tensors) -> tuple[int, ...]:
    return tuple(each.numel() for each in example.values())
