"""`truetune predict`."""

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
    check_destination(settings.output_file, settings.data_path, "--output_file")

    import torch

    from truetune.evaluation.predict import Job

    try:
        with quiet_libraries():
            job = Job.read(settings)
            unread = [] if job.saved.task_info.task.generates else ["max_new_tokens", "num_beams"]
            unread = parsed.without_effect(unread, "on a model that writes no text")
            for line in [*parsed.remarks, *settings.revision_without_effect(), *unread]:
                remark(line)
            job.run(remark)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise TrainingError(
            "Out of memory. Lower --per_device_eval_batch_size, --max_length or --num_beams."
        ) from error
