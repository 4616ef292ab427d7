"""`truetune evaluate`."""

import json
import math
from collections.abc import Mapping

from truetune.cli.output import quiet_libraries, remark, show
from truetune.errors import TrainingError
from truetune.evaluation.predictions_file import check_destination, write_predictions
from truetune.settings.evaluate import EvaluateSettings
from truetune.settings.parser import ParsedArgs, Parser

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


def _as_json(scores: Mapping[str, float | str | None]) -> str:
    """JSON has no infinity."""
    strict = {name: None if value == math.inf else value for name, value in scores.items()}
    return json.dumps(strict, indent=2, allow_nan=False)


def _as_table(scores: Mapping[str, float | str | None]) -> str:
    def shown(value: float | str | None) -> str:
        if isinstance(value, float):
            return f"{value:.4f}" if value < 1e9 else f"{value:.4e}"
        return "undefined" if value is None else str(value)

    return "\n".join(f"{name:<17}{shown(value)}" for name, value in scores.items())
