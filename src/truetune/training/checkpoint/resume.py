"""Where a run starts, what its checkpoint says of it, and what it has been charged by then.

A resumed run is charged for every step whose result was stored, even one that it now takes again.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from truetune.errors import InputError, PrivacyError
from truetune.privacy.census import Census
from truetune.privacy.history import History
from truetune.privacy.ledger import Ledger
from truetune.privacy.model_folder import holds_model
from truetune.settings.train import RunSettings
from truetune.storage import read_versioned, write_atomically
from truetune.training.checkpoint.output_dir import checkpoints_in, is_run_folder, locate_checkpoint

FORMAT_VERSION = 2
_PROGRESS_FILE = "progress.json"
_TABLES = ("loss_scale", "must_match", "may_differ", "supervisor")
_CENSUS_FILE, _CENSUS_VERSION = "census.json", 2
PRIVATE_HEAD, FROZEN_EMBEDDINGS = "--private_head", "--freeze_embeddings"  # in `must_match`
CLASS_WEIGHTS = "--class_weights"
BATCH_SIZE, LAST_STEP = "examples in a step (--global_batch_size)", "a last step of"
CLIPPING_NORM, DROPOUT = "clipping norm", "dropout"


@dataclass(frozen=True)
class CheckpointMeta:
    """`progress.json`. The schedule and the position in the data both follow from `step`."""

    step: int
    loss_scale: dict[str, float]
    must_match: dict[str, Any]  # settings that a resumed run may not change
    may_differ: dict[str, Any]
    supervisor: dict[str, Any] = field(default_factory=dict)  # the state of the run's hooks
    census: Census | None = None  # of a private run
    history: History = field(default_factory=History)  # with this run last
    began_in_format_1: bool = False

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointMeta":
        if not (path := checkpoint / _PROGRESS_FILE).is_file():
            raise InputError(
                f"{checkpoint} is not a truetune checkpoint. Name a folder such as "
                "OUTPUT_DIR.run/checkpoint-500, or `latest`."
            )
        stored = read_versioned(path, FORMAT_VERSION)
        kinds = {"step": int} | dict.fromkeys(_TABLES, dict)
        for name, kind in kinds.items():
            if type(stored.get(name)) is not kind:
                raise InputError(f'{path}: "{name}" is damaged. Resume from another checkpoint.')
        if stored["format_version"] == 1:
            stored |= _migrated(stored["must_match"])
        census = stored.get("census") and Census.of(stored["census"], path)
        history = History.of(stored.get("history"), path)
        return cls(
            **{name: stored[name] for name in kinds},
            census=census,
            history=history,
            began_in_format_1=bool(stored.get("began_in_format_1")),
        )

    def write(self, checkpoint: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        stored["history"] = self.history.stored()
        write_atomically(checkpoint / _PROGRESS_FILE, json.dumps(stored, indent=2))


def _migrated(must_match: dict[str, Any]) -> dict[str, Any]:
    """Format 1 took the count and the labels as public, and its stored steps rest on that."""
    count = str(must_match.get("records")).partition(" ")[0]
    census = None
    if must_match.get("privacy") != "off":
        census = asdict(Census(int(count) if count.isdecimal() else 0, count_is_public=True))
    return {"census": census, "history": History().stored(), "began_in_format_1": True}


@dataclass(frozen=True)
class ResumePoint:
    checkpoint: Path | None = None
    meta: CheckpointMeta | None = None
    spent: Ledger = field(default_factory=Ledger)  # may hold steps that came after the checkpoint
    continues_folder: bool = False  # the run folder holds this very run
    census: Census | None = None  # that the run took when it first began

    @property
    def step(self) -> int:
        return self.meta.step if self.meta else 0

    @property
    def began_in_format_1(self) -> bool:
        """Such a run read its classes from the data, so its head has them all."""
        return bool(self.meta and self.meta.began_in_format_1)

    @classmethod
    def find(cls, settings: RunSettings) -> "ResumePoint":
        output, checkpoint = settings.output, settings.checkpoints.named_checkpoint
        own = output.run_folder
        if not own.exists() and is_run_folder(output.output_dir / "run"):  # It is of format 1.
            own = output.output_dir / "run"
        if checkpoint is None and not (settings.checkpoints.resumes_latest and is_run_folder(own)):
            return cls()
        checkpoint = checkpoint or next(reversed(checkpoints_in(own)), None)
        if checkpoint is None:  # killed before its first one, unless a finished model is there
            if holds_model(output.output_dir):
                return cls()
            spent = Ledger.read(own)
            # A census that a stored result came from would show that the records are unchanged.
            census = None if spent.steps or spent.heads else _stored_census(own, settings)
            return cls(spent=spent, continues_folder=True, census=census)
        checkpoint = locate_checkpoint(checkpoint, output)
        meta, home = CheckpointMeta.read(checkpoint), checkpoint.resolve().parent
        spent = Ledger.read(checkpoint).joined(Ledger.read(home)).joined(Ledger.read(own))
        return cls(checkpoint, meta, spent, home == own.resolve(), meta.census)

    def require_same_run(self, must_match: dict[str, Any]) -> None:
        """Refuses a checkpoint with other `binding_settings`, or with steps but no charge."""
        is_private, theirs = must_match["privacy"] != "off", self.meta
        if theirs is None:
            return
        for name, value in must_match.items():
            if (old := theirs.must_match.get(name)) != value:
                raise (PrivacyError if is_private else InputError)(
                    f"{self.checkpoint} cannot be resumed with other {name}: it had {old}, and "
                    f"this run has {value}. Give the same, or start a new run."
                )
        lacks_head = theirs.must_match.get(PRIVATE_HEAD) and not self.spent.heads
        if is_private and (self.spent.steps < self.step or lacks_head):
            raise PrivacyError(
                f"{self.checkpoint} has lost its ledger, so the privacy spent is not known. "
                "Restore ledger.json."
            )


def with_resume(settings: RunSettings, resume: bool | str | Path | None) -> RunSettings:
    """Returns the settings with Trainer's `resume_from_checkpoint`."""
    checkpoints = replace(settings.checkpoints, resume_from_checkpoint=str(resume or False))
    return replace(settings, checkpoints=checkpoints)


def store_census(census: Census, settings: RunSettings) -> None:
    """A run that is killed before its first checkpoint then starts again with the same plan."""
    stored: dict[str, Any] = {"format_version": _CENSUS_VERSION, "asked": _asked(settings)}
    stored["census"] = asdict(census)
    write_atomically(settings.output.run_folder / _CENSUS_FILE, json.dumps(stored, indent=2))


def _stored_census(run_folder: Path, settings: RunSettings) -> Census | None:
    if not (path := run_folder / _CENSUS_FILE).is_file():
        return None
    stored = read_versioned(path, _CENSUS_VERSION)
    if stored.get("asked") != _asked(settings):
        return None
    return Census.of(stored.get("census"), path)


def _asked(settings: RunSettings) -> str:
    """Returns the options that a census depends on."""
    privacy = settings.privacy
    noise = privacy.target_epsilon, privacy.noise_multiplier, privacy.insecure_privacy_seed
    asked = repr((noise, privacy.target_delta, settings.units, getattr(settings, "data", None)))
    return f"{asked}, balanced" if settings.recipe.balances_classes else asked


def binding_settings(settings: RunSettings, records: str, batch_size: int) -> dict[str, Any]:
    privacy, steps = settings.privacy, settings.steps
    seeded = privacy.insecure_privacy_seed is not None
    order = f"seed {steps.order_seed}"
    if steps.dataloader_drop_last:
        order += ", short steps left out"
    return {
        "privacy": "off" if not privacy.enabled else "an insecure seed" if seeded else "on",
        "records": records,
        BATCH_SIZE: batch_size,
        "--seed": steps.seed,
        "order of records": None if privacy.enabled else order,
        "--optim": settings.optimizer.optim.partition("_")[0],
        "--average_weights": settings.optimizer.average_weights,
        PRIVATE_HEAD: settings.recipe.private_head or None,  # None is what format 1 gives.
        FROZEN_EMBEDDINGS: settings.recipe.freeze_embeddings or None,
        CLASS_WEIGHTS: settings.recipe.weighting,
        "--load_in_4bit": settings.model.load_in_4bit,
        "--lora_alpha": settings.lora.lora_alpha if settings.lora.use_peft else None,
    }
