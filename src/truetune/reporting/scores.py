"""The report's tables of held-out scores: by stage of a run with a private head, and by class."""

from collections.abc import Iterable, Mapping, Sequence

from truetune.reporting.curves import Curve, Log, score_name
from truetune.reporting.drawing import escaped

ByClass = Mapping[str, Mapping[str, float | None]]


def without_untrained(log: Log) -> Log:
    """Drops the scores from before a private head, which share step 0 with those after it."""
    stages = _evaluations_at_the_start(log)
    return [entry for entry in log if len(stages) < 2 or entry is not stages[0]]


def stages_table(log: Log) -> str:
    """It is empty unless a private head was scored."""
    if len(stages := _evaluations_at_the_start(log)) < 2:
        return ""
    columns = {"Before training": stages[0], "With the private head": stages[-1]}
    if later := [entry for entry in log if entry.get("step") and _scores_in(entry)]:
        columns[f"After step {later[-1]['step']:,.0f}"] = later[-1]

    def cells(key: str) -> list[str]:
        values = (entry.get(key) for entry in columns.values())
        return ["undefined" if each is None else Curve(key, "", ()).shown(each) for each in values]

    keys = dict.fromkeys(key for entry in columns.values() for key in _scores_in(entry))
    return table("By stage", "Score", columns, ((score_name(key), cells(key)) for key in keys))


def classes_table(scores: ByClass, step: float, has_head: bool) -> str:
    def cells(own: Mapping[str, float | None]) -> list[str]:
        shares = (own[name] for name in ("precision", "recall", "f1"))
        shown = ["undefined" if share is None else f"{share:.3f}" for share in shares]
        return [*shown, f"{own['support']:,}"]

    at_the_start = "with the private head" if has_head else "before training"
    title = f"By class, {f'after step {step:,.0f}' if step else at_the_start}"
    rows = ((name, cells(own)) for name, own in scores.items())
    return table(title, "Class", ("Precision", "Recall", "F1", "Support"), rows)


def _scores_in(entry: Mapping[str, float | None]) -> list[str]:
    return [key for key, value in entry.items() if key.startswith("eval_") and value is not None]


def _evaluations_at_the_start(log: Log) -> Log:
    return [entry for entry in log if entry.get("step") == 0 and _scores_in(entry)]


def table(
    title: str, corner: str, columns: Iterable[str], rows: Iterable[tuple[str, Sequence[str]]]
) -> str:
    heads = "".join(f'<th scope="col">{head}</th>' for head in (corner, *columns))
    body = "\n".join(
        f'<tr><th scope="row"><bdi>{escaped(name)}</bdi></th>'
        f"{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for name, cells in rows
    )
    whole = f"<table><thead><tr>{heads}</tr></thead><tbody>{body}</tbody></table>"
    return f"<figure><figcaption><h3>{title}</h3></figcaption>{whole}</figure>"
