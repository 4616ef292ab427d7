"""`truetune predict`."""

from collections.abc import Callable, Mapping
from typing import Any

from truetune.cli.output import quiet_libraries, remark
from truetune.errors import TrainingError
from truetune.evaluation.predictions_file import check_destination
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.predict import REFUSED, PredictSettings

PARSER = Parser(
    "truetune predict",
    "Copy a file's rows, and add a model's prediction or answer to each.",
    [PredictSettings],
    positional="model_name_or_path",
    refused=REFUSED,
)


def run(parsed: ParsedArgs) -> None:
    settings = parsed.build(PredictSettings)

    def remarks(writes_text: bool) -> list[str]:
        names = [] if writes_text else ["max_new_tokens", "num_beams"]
        unread = parsed.without_effect(names, "on a model that writes no text")
        return [*parsed.remarks, *settings.revision_without_effect(), *unread]

    predict_file(settings, remarks, {}, seed=0)


def predict_file(
    settings: PredictSettings,
    remarks: Callable[[bool], list[str]],
    sampling: Mapping[str, Any],
    seed: int,
) -> None:
    """`remarks` is told whether the model writes text. `sampling` adds to `GenerationOptions`."""
    check_destination(settings.output_file, settings.data_path, "--output_file")

    import torch

    from truetune.backend.rng import seeded
    from truetune.evaluation.predict import Job
    from truetune.models.generate import GenerationOptions

    try:
        with quiet_libraries(), seeded(seed):
            job = Job.read(settings)
            for line in remarks(job.saved.task_info.task.generates):
                remark(line)
            job.run(
                remark, GenerationOptions(settings.max_new_tokens, settings.num_beams, **sampling)
            )
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(
            "Out of memory. Lower --per_device_eval_batch_size, --max_length or --num_beams."
        ) from error
