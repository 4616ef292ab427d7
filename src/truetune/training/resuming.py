"""Where a run starts, and whether it is the run that the checkpoint belongs to."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.errors import InputError, PrivacyError
from truetune.models.export import USAGE_FILE
from truetune.privacy.ledger import Ledger
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.meta import CheckpointMeta
from truetune.training.checkpoints import checkpoints_in
from truetune.training.folder import is_ours, run_folder
from truetune.training.terminal import Say


@dataclass(frozen=True)
class Start:
    checkpoint: Path | None = None
    progress: CheckpointMeta | None = None
    spent: Ledger = field(default_factory=Ledger)  # may hold steps that came after the checkpoint
    continues_folder: bool = False  # the output folder holds this very run

    @property
    def step(self) -> int:
        return self.progress.step if self.progress else 0

    @classmethod
    def find(cls, settings: RunSettings) -> "Start":
        own, checkpoint = (
            run_folder(settings.output.output_dir),
            settings.checkpoints.named_checkpoint,
        )
        if checkpoint is None and not (settings.checkpoints.resumes_latest and is_ours(own)):
            return cls()
        checkpoint = checkpoint or next(reversed(checkpoints_in(own)), None)
        if checkpoint is None:  # killed before its first one, unless a finished model is there
            is_finished = (settings.output.output_dir / USAGE_FILE).exists()
            return cls() if is_finished else cls(spent=Ledger.read(own), continues_folder=True)
        progress, home = CheckpointMeta.read(checkpoint), checkpoint.resolve().parent
        spent = Ledger.read(checkpoint).joined(Ledger.read(home)).joined(Ledger.read(own))
        return cls(checkpoint, progress, spent, continues_folder=home == own.resolve())

    def require_same_run(self, ours: CheckpointMeta, say: Say) -> None:
        is_private, theirs = ours.must_match["privacy"] != "off", self.progress
        if theirs is None:
            return
        for name, value in ours.must_match.items():
            if (old := theirs.must_match.get(name)) != value:
                raise (PrivacyError if is_private else InputError)(
                    f"{self.checkpoint} cannot be resumed with other {name}: it had {old}, and "
                    f"this run has {value}. Give the same, or start a new run."
                )
        if is_private and self.spent.steps < self.step:
            raise PrivacyError(
                f"{self.checkpoint} has lost its ledger, so the privacy spent is not known. "
                "Restore ledger.json."
            )
        if self.step > ours.step:
            raise InputError(
                f"{self.checkpoint} is past this run's last step, {ours.step}. "
                "Raise --max_steps or --num_train_epochs."
            )
        for name, value in ours.may_differ.items():
            if (old := theirs.may_differ.get(name)) != value:
                say(f"The checkpoint had {name} {old}; from here on it is {value}.")
        say(f"Resuming after step {self.step}, from {self.checkpoint}.")


def binding_settings(settings: RunSettings, records: str, batch_size: int) -> dict[str, Any]:
    privacy, steps = settings.privacy, settings.steps
    seeded = privacy.insecure_privacy_seed is not None
    order = f"seed {steps.order_seed}" + ", short steps left out" * steps.dataloader_drop_last
    return {
        "privacy": "off" if not privacy.enabled else "an insecure seed" if seeded else "on",
        "records": records,
        "examples in a step (--global_batch_size)": batch_size,
        "--seed": steps.seed,
        "order of records": None if privacy.enabled else order,
        "--optim": settings.optimizer.optim.partition("_")[0],
        "--noise_corrected_adam": bool(privacy.noise_corrected_adam),
        "--average_weights": settings.optimizer.average_weights,
        "--load_in_4bit": settings.model.load_in_4bit,
        "--lora_alpha": settings.lora.lora_alpha if settings.lora.use_peft else None,
    }
