"""Turns flags into a run that is ready on every rank, for `train`, `check` and `audit`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from truetune.cli.output import quiet_libraries
from truetune.distributed.launch import end_with_the_launcher, launch, launched_ranks, must_launch
from truetune.errors import TrainingError
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.train import TrainSettings, with_files, without_effect

if TYPE_CHECKING:
    from truetune.training.run import Run
    from truetune.training.terminal import Terminal

_SET_BY_ACCELERATE = {
    "ACCELERATE_USE_FSDP": "--fsdp",
    "ACCELERATE_USE_DEEPSPEED": "--deepspeed",
    "ACCELERATE_MIXED_PRECISION": "--bf16 or --fp16",
}


def launched(parsed: ParsedArgs, parser: Parser) -> int | None:
    """Starts the ranks that `--num_processes` asks for, if any, and returns their exit status."""
    count = parsed.values.get("num_processes")
    if not must_launch(count):
        return None
    TrainSettings.of(with_files(parsed, parser), count or 1)  # so that bad flags are named once
    return launch([sys.executable, "-m", *parser.command.split(), *parsed.arguments], count or 1)


@contextmanager
def prepared_run(
    parsed: ParsedArgs, parser: Parser, will_write: bool = True
) -> Iterator[tuple["Run", "Terminal"]]:
    end_with_the_launcher()
    parsed = with_files(parsed, parser)
    remarks = list(parsed.remarks)
    for name, flag in _SET_BY_ACCELERATE.items():
        if os.environ.get(name, "no").lower() not in ("no", "false"):
            remarks.append(f"accelerate's own setting ({name}) has no effect; {flag} decides that.")
    settings = TrainSettings.of(parsed, launched_ranks() or 1)

    import torch

    from truetune.distributed.process_group import joined
    from truetune.training.checkpoint.output_dir import reserved
    from truetune.training.setup.from_flags import prepare
    from truetune.training.setup.summary import summary
    from truetune.training.terminal import Terminal

    is_sharded = settings.distributed.sharding is not None
    with (
        quiet_libraries(),
        joined(settings.model.use_cpu, is_sharded) as ranks,
        ExitStack() as exits,
    ):
        terminal = (
            Terminal(bar=not settings.output.disable_tqdm) if ranks.is_first else Terminal.silent()
        )
        if settings.model.tf32 and ranks.device.type != "cuda":
            remarks.append("--tf32 has no effect on a CPU.")
        for line in remarks:
            terminal.log(line)
        matmul = torch.backends.cuda.matmul
        usual_precision = matmul.fp32_precision
        try:
            matmul.fp32_precision = "tf32" if settings.model.tf32 else usual_precision
            if will_write:
                may_replace = settings.output.overwrite_output_dir or settings.checkpoints.resumes
                exits.enter_context(reserved(settings.output, ranks, may_replace))
            prepared = prepare(settings, terminal.log, will_write, ranks)
            # A stored model may turn LoRA on, so only now is it known which flags are read.
            for line in [*without_effect(prepared.settings, parsed), *summary(prepared)]:
                terminal.log(line)
            yield prepared, terminal
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise TrainingError(
                "Out of memory. Lower --per_device_train_batch_size or --max_length, "
                "or add --gradient_checkpointing, --use_peft or --fsdp."
            ) from error
        finally:
            matmul.fp32_precision = usual_precision
