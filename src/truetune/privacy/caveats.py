"""What a statement says in words: its assumptions, and what epsilon does not cover."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from truetune.privacy.history import History
from truetune.privacy.unit import Unit

if TYPE_CHECKING:  # `truetune epsilon` does without torch, which the census needs.
    from truetune.privacy.census import Census

CHOSEN_BY_METRIC = (
    "Which step's weights were kept was decided on the evaluation data, which epsilon does not "
    "protect."
)
SYNTHETIC_ROWS = (
    "Synthetic rows are drawn from these weights and the census alone, so the same guarantee "
    "covers any number of them. It does not cover a choice of rows that compares them with records."
)
_NOT_COVERED = (
    "the run folder and the terminal, which show losses, norms and exact counts",
    "the evaluation data and figures computed from it",
    "runs on the same records that this model does not descend from, such as those that chose the "
    "settings",
    "the data on which the base model was trained outside truetune, or that of adapters which "
    "other code merged into it",
    "attacks on the low bits of a floating-point noisy gradient",
)
_BEYOND_THE_UNIT = {
    "record": "a person who appears in several records: epsilon is for one record",
    "user": "a person who has several user names, or who appears in other users' records",
}
_DECLARED = {"public": "was public", "other_people": "held other people"}


def caveats_of(
    history: History, unit: Unit, census: "Census", has_labels: bool, notes: Sequence[str]
) -> dict[str, list[str]]:
    """The statement's fields of prose, for the last run of `history`."""
    public = []
    if census.count_is_public:
        public.append(
            f"the number of {unit.kind}s, from which the sample rate and the divisor come"
        )
    if has_labels and census.histogram is None:
        public.append("the names of the classes")
    public.append("the data's format and the names of its columns")
    public.append("the base model, its tokenizer and every setting of the run")
    return {
        "treated_as_public": public,
        "not_covered": [_BEYOND_THE_UNIT[unit.kind], *_NOT_COVERED],
        "notes": [*notes_on_ancestors(history), *notes],
    }


def notes_on_ancestors(history: History) -> Iterator[str]:
    """One sentence for each run before the last: whether epsilon covers it, or why not."""
    for run in history.runs[:-1]:
        start = f"The base model was {run.in_words}."
        if run.declared:
            yield (
                f"{start} The holder of the data declared that the data of that run "
                f"{_DECLARED[run.declared]}, and epsilon does not cover it."
            )
        elif run.private and run.date is None:
            yield f"{start} Epsilon includes that run, which took its count and labels as public."
        elif run.private:
            yield f"{start} Epsilon includes that run."
        else:
            yield start
