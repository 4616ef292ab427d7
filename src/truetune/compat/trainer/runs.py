"""One call of `train`, as a run."""

from dataclasses import replace
from typing import Any

from truetune.compat.trainer.held_out import require_held_out
from truetune.compat.trainer.labels import Labels
from truetune.compat.trainer.refusals import require_trainable
from truetune.compat.trainer.rows import Rows
from truetune.compat.trainer.workbench import Workbench
from truetune.errors import InputError
from truetune.privacy.ledger import Ledger
from truetune.privacy.unit import Unit
from truetune.training.checkpoint.output_dir import check_folders
from truetune.training.resuming import Start, with_resume
from truetune.training.run import Run, planned
from truetune.training.summary import described

_CHOSEN_BY_METRIC = (
    "Which step's weights were kept was decided on the evaluation data, which epsilon does not "
    "protect."
)


def may_overwrite(arguments: Any) -> bool:
    """As in transformers, a script replaces its earlier model unless it says otherwise."""
    return getattr(arguments, "overwrite_output_dir", None) is not False


def run_for(trainer: Any, workbench: Workbench, labels: Labels | None, resume: Any) -> Run:
    """A collective."""
    settings, arguments = with_resume(workbench.settings, resume), trainer.args
    require_held_out(trainer, settings.privacy.enabled, settings.units.user_column)
    has_own_optimizer = trainer.given_optimizers[0] or trainer.optimizer_cls_and_kwargs
    if settings.privacy.noise_corrected_adam and has_own_optimizer:
        raise InputError("Give noise_corrected_adam or an optimizer of your own, not both.")
    require_trainable(workbench.subject.model)
    start, may_replace = Start.find(settings), may_overwrite(arguments)
    if resume and not (start.checkpoint or start.continues_folder):
        may_replace = False  # a finished model is there, and the script did not mean to start over
    check_folders(settings, may_replace or start.continues_folder)
    if trainer.model_init and trainer.state.global_step and not start.checkpoint:
        raise InputError("model_init is called once. For a fresh model, make a new Trainer.")
    dataset, census = trainer.train_dataset, None
    if labels is not None and settings.privacy.enabled:
        labels.require_released(start)
        if labels.census and labels.census.charge and start.census is None:
            # The head came from that census, whichever records are trained on now.
            spent = start.spent.joined(Ledger(censuses=(labels.census.charge,)))
            start = replace(start, spent=spent)
            census = labels.census if labels.counted is dataset else None
    if labels is not None:
        dataset = labels.applied(dataset, is_for_training=True)
    subject, feed = workbench.for_training(Rows.of(dataset, "train_dataset"))
    unit = Unit("one element of train_dataset", **settings.users)
    run = planned(subject, feed, settings, start, unit, workbench.say, census)
    if run.is_private and arguments.metric_for_best_model:
        run = replace(run, privacy_notes=(_CHOSEN_BY_METRIC,))
    return replace(run, described=described(run))
