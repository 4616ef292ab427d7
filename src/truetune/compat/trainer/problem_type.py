"""Settles a classifier's `problem_type` before it sees a record.

transformers would set it from the dtype of the first labels that the model is given. That chooses
the loss for all records and is saved in the config, so in a private run one record may not do it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.backend.architectures import unwrapped
from truetune.errors import InputError, PrivacyError
from truetune.training.batching.per_record_collator import CollatorSource
from truetune.training.terminal import Log

_ONE_CLASS, _SEVERAL_LABELS = "single_label_classification", "multi_label_classification"
_HEADS = ("ForSequenceClassification", "ForImageClassification", "ForVideoClassification")
_UNITS_COMPARED = 16


def settle_problem_type(
    model: nn.Module,
    source: CollatorSource,
    samples: list[list[int]],
    has_stock_loss: bool,
    log: Log,
) -> None:
    """Reads only the shape of the labels, in which the batches of `samples` must agree."""
    inner = unwrapped(model)
    if not _has_problem_type(inner) or (config := inner.config).problem_type is not None:
        return
    if config.num_labels == 1:
        config.problem_type = "regression"
        return
    found: dict[str | None, int] = {}
    for some in samples:
        found.setdefault(_implied_by(source.labels_of(some), config.num_labels), some[0])
    if len(found) > 1:
        first, second, *_ = found.values()
        raise PrivacyError(
            f"Records {first} and {second} have labels of different shapes, and no record may "
            "decide the model's problem_type. Give each one class, or each a value for every label."
        )
    (implied,) = found
    if implied != _SEVERAL_LABELS or (has_stock_loss and _is_stock(inner)):
        config.problem_type = implied
    else:  # A script's own loss may take them for the probabilities of one class.
        log(
            "The records have a value for every label. For a multi-label model, load it with "
            f'problem_type="{_SEVERAL_LABELS}", or it may be saved as choosing one class.'
        )


def first_of_each_unit(records: int, users: NDArray[np.uint64] | None) -> list[list[int]]:
    """One unit more or less leaves some of these in place, so it can only cause a refusal."""
    firsts = np.arange(records) if users is None else np.unique(users, return_index=True)[1]
    return np.sort(firsts)[:_UNITS_COMPARED, None].tolist()


def _implied_by(labels: Any, classes: int) -> str | None:
    if not isinstance(labels, Tensor):
        return None
    return _SEVERAL_LABELS if labels.shape[1:] == (classes,) else _ONE_CLASS


def with_fitting_labels(
    collator: Callable[[list[Any]], Any], model: nn.Module
) -> Callable[[list[Any]], Any]:
    """Gives labels the dtype of the model's own loss. Alone, a score of 3 would be an integer."""
    inner = unwrapped(model)
    if not (_has_problem_type(inner) and _is_stock(inner)):
        return collator

    def collate(rows: list[Any]) -> Any:
        batch, config = collator(rows), inner.config
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor):
            return batch
        if config.problem_type == _ONE_CLASS and labels.is_floating_point():
            raise InputError(
                f"The labels are floats, but the model chooses one of {config.num_labels} classes. "
                f'Give integers, or load it with num_labels=1 or problem_type="{_SEVERAL_LABELS}".'
            )
        takes_floats = config.num_labels == 1 or config.problem_type not in (None, _ONE_CLASS)
        is_cast = takes_floats and not labels.is_floating_point()
        return {**batch, "labels": labels.float()} if is_cast else batch

    return collate


@contextmanager
def keeping_problem_type(model: nn.Module, refuses_a_change: bool = False) -> Iterator[None]:
    """Undoes what the model makes of the labels that it is given in this block."""
    inner = unwrapped(model)
    if not isinstance(inner, PreTrainedModel) or inner.config.problem_type is not None:
        yield
        return
    try:
        yield
    finally:
        chosen, inner.config.problem_type = inner.config.problem_type, None
    if chosen and refuses_a_change:
        raise PrivacyError(
            f"{type(inner).__name__} sets its problem_type from a record, and would save it in its "
            f'config. State it when you load the model, as in problem_type="{chosen}".'
        )


def _has_problem_type(model: Any) -> bool:
    is_named_so = any(head in kind.__name__ for kind in type(model).__mro__ for head in _HEADS)
    return is_named_so and isinstance(model, PreTrainedModel)


def _is_stock(model: PreTrainedModel) -> bool:
    return type(model).__module__.startswith("transformers.")
