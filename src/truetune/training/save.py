"""What a run leaves behind: the model with its history and its guarantee, and the report."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from truetune.backend.architectures import unwrapped
from truetune.backend.parameters import trainable
from truetune.console import listed
from truetune.distributed.mesh import local_shard
from truetune.errors import InputError, PrivacyError, TrainingError
from truetune.models.history import history_of
from truetune.models.save_pretrained import keeping_configs, save_pretrained
from truetune.privacy.model_card import card_of
from truetune.privacy.model_folder import is_temporary
from truetune.privacy.release import try_release, write_release
from truetune.privacy.release_files import SYNTHETIC_FILE
from truetune.privacy.shared_ledger import SharedLedger
from truetune.reporting.page import Sample, write_report
from truetune.training.checkpoint.output_dir import (
    LOG_FILE,
    check_releasable,
    check_usable,
    leftovers_in,
    make_run_folder,
    named_adapters_in,
    set_aside,
)
from truetune.training.private.plan import Accountant
from truetune.training.run import ModelBundle, Run
from truetune.training.stats import NOT_FINITE
from truetune.training.terminal import Log

T = TypeVar("T")
WriteModel = Callable[[Path], None]

_STOPPED_EARLY = (
    "The weights were saved after step {taken}. When to stop may depend on earlier steps' results, "
    "so epsilon covers every step that was planned."
)


class SaveError(TrainingError):
    """The model could not be written. The output folder is as it was."""


def try_saving(run: Run) -> None:
    """A collective. Does all that the final save will do, but keeps nothing."""

    def attempt(write_model: WriteModel) -> None:
        if run.privacy:
            statement = _statement(run, Accountant(run.privacy), run.start.step, None)
            json.dumps(statement, allow_nan=False)
            card_of(statement)
        try_release(run.folder, write_model, run.is_private)

    with keeping_configs(run.model):
        _writing(run, run.folder, attempt)


def save_bundle(bundle: ModelBundle, folder: Path) -> None:
    """A collective. Saves a model with its history and no statement."""
    _require_finite_weights(bundle)
    _writing(bundle, folder, lambda write: write_release(folder, write, history_of(bundle.model)))


def save_run(
    run: Run, folder: Path, taken: int, accountant: Accountant | None, log: Log
) -> dict[str, Any] | None:
    """A collective. Writes the release, and returns the statement of a private run."""
    _require_finite_weights(run)
    if not run.is_private:
        _writing(run, folder, partial(_write_ordinary, run, folder, log))
        return None
    assert accountant
    accountant.require_charged(run.history, taken)  # on every rank, before any sends its shards
    check_releasable(folder, run.settings.model.model_name_or_path)
    budget = run.renew_budget_request()

    def release(write_model: WriteModel) -> dict[str, Any]:
        accountant.ledger.write(make_run_folder(run.settings.output))
        statement = _statement(run, accountant, taken, budget)
        moved = set_aside(leftovers_in(folder), run.run_folder)
        names = write_release(folder, write_model, run.history, statement, card_of(statement))
        released = {folder / Path(name).parts[0] for name in names}
        moved += set_aside(sorted(set(named_adapters_in(folder)) - released), run.run_folder)
        if moved:
            log(f"Earlier runs' files were moved out of {folder}: {listed(moved)}.")
        name_other_files(folder, names, log)
        return statement

    return _writing(run, folder, release)


def _write_ordinary(run: Run, folder: Path, log: Log, write_model: WriteModel) -> None:
    if run.task_info and run.task_info.table:  # Its rows must not be added to an earlier model's.
        for path in set_aside(folder.glob(SYNTHETIC_FILE), run.run_folder):
            log(f"The earlier rows were moved to {path}.")
    write_release(folder, write_model, run.history)


def name_other_files(folder: Path, released: Sequence[str], log: Log) -> None:
    ours = {Path(name).parts[0] for name in released}
    found = (path.name for path in sorted(folder.iterdir()) if not is_temporary(path))
    if others := [name for name in found if name not in ours]:
        log(f"{folder} also holds your own {listed(others)}, which epsilon does not cover.")


def _statement(
    run: Run, accountant: Accountant, taken: int, budget: SharedLedger | None
) -> dict[str, Any]:
    notes, has_labels = list(run.privacy_notes), bool(run.task_info and run.task_info.labels)
    if taken < run.sampler.steps:
        notes.append(_STOPPED_EARLY.format(taken=taken))
    return accountant.statement(
        run.history, run.unit, taken, has_labels=has_labels, shared_ledger=budget, notes=notes
    )


def _require_finite_weights(bundle: ModelBundle) -> None:
    """Reads only the weights that would be released, so in a private run it costs no epsilon."""
    weights, ranks = trainable(bundle.model), bundle.mesh.ranks
    broken = [name for name, w in weights.items() if not local_shard(w).isfinite().all()]
    if names := [name for each in ranks.all_gather(broken) for name in each]:
        raise TrainingError(
            f"Training left {names[0]} with values that are not finite. {NOT_FINITE}"
        )


def _writing(bundle: ModelBundle, folder: Path, use: Callable[[WriteModel], T]) -> T:
    """A collective. The first rank writes, while the others send it their shards."""
    if (base := unwrapped(bundle.model)) is not bundle.model:  # Adapters need their base to stay.
        check_usable(folder, True, str(getattr(base, "name_or_path", "")))
    ranks = bundle.mesh.ranks
    write = partial(save_pretrained, bundle.model, bundle.tokenizer, bundle.task_info)

    def on_first() -> T:
        with saving_to(folder):
            return use(write)

    if bundle.mesh.shards is None:
        return ranks.on_first(on_first)
    if ranks.is_first:
        return ranks.broadcast(on_first())
    write(None)
    return ranks.broadcast(None)  # type: ignore[return-value]


@contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, PrivacyError):
        raise
    except Exception as error:  # safetensors and tokenizers raise plain Exceptions.
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise SaveError(f"The model cannot be saved to {folder}: {cause.rstrip('.')}.") from error


def save_report(
    run: Run, samples: Sequence[Sample], statement: dict[str, Any] | None, log: Log
) -> None:
    if not run.mesh.ranks.is_first:
        return
    try:
        lines = (run.run_folder / LOG_FILE).read_text(encoding="utf-8").splitlines()
        entries = [json.loads(line) for line in lines]
        kept = _evaluation_of_the_saved(run, [entry for entry in entries if "classes" in entry])
        write_report(
            run.run_folder / "report.html",
            title=str(run.folder),
            log=entries,
            settings=run.described,
            samples=samples,
            guarantee=statement["guarantee"] if statement else None,
            classes=(kept["step"], kept["classes"]) if kept else None,
        )
    except OSError as error:
        log(f"The model was saved, but its report was not: {error.strerror}.")


def _evaluation_of_the_saved(run: Run, entries: list[dict[str, Any]]) -> dict[str, Any] | None:
    output = run.settings.output
    scored = [each for each in entries if each["step"] and each.get(output.best_metric) is not None]
    if output.load_best_model_at_end and scored:
        return (max if output.prefers_greater else min)(scored, key=itemgetter(output.best_metric))
    return entries[-1] if entries else None
