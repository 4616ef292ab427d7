"""One call of `train`, as a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.compat.trainer.held_out import require_held_out
from truetune.compat.trainer.history import History
from truetune.compat.trainer.refusals import require_trainable
from truetune.compat.trainer.rows import Rows
from truetune.compat.trainer.workbench import Workbench
from truetune.errors import InputError
from truetune.training.folder import check_usable, run_folder
from truetune.training.resuming import Start
from truetune.training.run import Run, planned
from truetune.training.summary import described

_CHOSEN_BY_METRIC = (
    "Which step's weights were kept was decided on the evaluation data, which epsilon does not "
    "protect."
)


def run_for(trainer: Any, workbench: Workbench, resume: Any) -> Run:
    """A collective. What earlier runs on the same model have spent counts too."""
    settings, arguments = workbench.settings, trainer.args
    folder = settings.output.output_dir
    checkpoints = replace(settings.checkpoints, resume_from_checkpoint=_checkpoint(resume))
    settings = replace(settings, checkpoints=checkpoints)
    require_held_out(trainer, settings.privacy.enabled)
    has_own_optimizer = trainer.given_optimizers[0] or trainer.optimizer_cls_and_kwargs
    if settings.privacy.noise_corrected_adam and has_own_optimizer:
        raise InputError("Give noise_corrected_adam or an optimizer of your own, not both.")
    require_trainable(workbench.subject.model)
    start = Start.find(settings)
    may_replace = getattr(arguments, "overwrite_output_dir", None) is not False
    if resume and not (start.checkpoint or start.continues_folder):
        may_replace = False  # a finished model is there, and the script did not mean to start over
    check_usable(folder, may_replace or start.continues_folder, settings.model.model_name_or_path)
    history = History.of(workbench.subject.model)
    if trainer.model_init and trainer.state.global_step and not start.checkpoint:
        raise InputError("model_init is called once. For a fresh model, make a new Trainer.")
    if settings.privacy.enabled and not start.checkpoint:
        start = replace(start, spent=history.spent.joined(start.spent))
    subject, feed = workbench.for_training(Rows.of(trainer.train_dataset, "train_dataset"))
    run = planned(subject, feed, settings, start, workbench.say)
    notes = history.notes_for(run)
    for note in notes:
        workbench.say(note)
    notes += [_CHOSEN_BY_METRIC] * bool(run.is_private and arguments.metric_for_best_model)
    return replace(run, privacy_notes=tuple(notes), described=described(run))


def _checkpoint(resume: Any) -> str | None:
    """Scripts name `output_dir/checkpoint-N`, where transformers would have put it."""
    if isinstance(resume, bool) or resume is None:
        return "latest" if resume else None
    path = Path(resume).expanduser()
    inside = run_folder(path.parent) / path.name
    return str(inside if inside.is_dir() and not path.exists() else path)
