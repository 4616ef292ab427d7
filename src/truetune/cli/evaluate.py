"""`truetune evaluate`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from truetune.cli.output import quiet_libraries, remark, show
from truetune.console import printable
from truetune.errors import TrainingError
from truetune.evaluation.predictions_file import check_destination, write_predictions
from truetune.settings.evaluate import EvaluateSettings
from truetune.settings.parser import ParsedArgs, Parser

_WIDEST_NAME = 48  # A longer one is shown whole, and moves only its own row.

PARSER = Parser(
    "truetune evaluate",
    "Score a model on a file of records: loss, accuracy, F1, AUC, BLEU, ROUGE or errors.",
    [EvaluateSettings],
    positional="model_name_or_path",
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(EvaluateSettings)
    if settings.predictions_file:
        check_destination(settings.predictions_file, settings.data_path)

    import torch

    from truetune.evaluation.evaluator import evaluate
    from truetune.evaluation.request import Request

    with quiet_libraries():
        request = Request.read(settings)
    remarks = list(parsed.remarks)
    if not request.generates:
        unread = (name for name in ("max_new_tokens", "num_beams") if name in parsed.values)
        remarks += [f"--{name} has no effect: no text is generated." for name in unread]
    for line in [*remarks, *settings.revision_without_effect()]:
        remark(line)
    try:
        with quiet_libraries():
            scores, predictions = evaluate(request, remark)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(
            "Out of memory. Lower --per_device_eval_batch_size, --max_length or --num_beams."
        ) from error
    show(_as_json(scores) if settings.json else _as_table(scores))
    if settings.predictions_file:
        write_predictions(settings.predictions_file, predictions)


def _as_json(scores: Mapping[str, Any]) -> str:
    """JSON has no infinity."""
    strict = {name: None if value == math.inf else value for name, value in scores.items()}
    return json.dumps(strict, indent=2, allow_nan=False)


def _as_table(scores: Mapping[str, Any]) -> str:
    lines = [f"{name:<17}{_shown(value)}" for name, value in scores.items() if name != "classes"]
    if by_class := scores.get("classes"):
        rows = [("class", ["precision", "recall", "f1", "support"])]
        rows += [(_on_one_line(k), list(map(_shown, own.values()))) for k, own in by_class.items()]
        width = min(max(len(name) for name, _ in rows), _WIDEST_NAME)
        lines += [
            "",
            *(name.ljust(width) + "".join(c.rjust(11) for c in own) for name, own in rows),
        ]
    return "\n".join(lines)


def _shown(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value < 1e9 else f"{value:.4e}"
    return "undefined" if value is None else _on_one_line(str(value))


def _on_one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")
