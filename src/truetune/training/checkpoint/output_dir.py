"""The output folder, which holds only the release, and the run folder beside it."""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.privacy.history import HISTORY_FILE
from truetune.privacy.ledger import LEDGER_FILE, Ledger
from truetune.privacy.model_folder import is_temporary, locked
from truetune.privacy.release_files import RUN_MARKER, SYNTHETIC_FILE
from truetune.settings.groups import OutputSettings, run_folder_beside
from truetune.settings.train import RunSettings, TrainSettings

LOG_FILE = "log.jsonl"
_CHECKPOINT_NAME = re.compile(r"checkpoint-(\d+)")
_WHOLE_LINE = re.compile(r'\{"step": (\d+),.*\}\n')
_WARNING = """\
This folder is not for release.

Its losses, counts and checkpoints are computed from the records, and epsilon does not cover them.
Guard it like the data.
"""
# Other trainers, `truetune audit` and `truetune synthesize` leave these in their output folder.
_LEFTOVERS = (
    *("checkpoint-[0-9]*", "runs", "events.out.tfevents.*"),
    *("*_results.json", "trainer_state.json", "training_args.bin", "audit.json", SYNTHETIC_FILE),
)


@contextmanager
def reserved(output: OutputSettings, ranks: Ranks, may_replace: bool) -> Iterator[None]:
    """A collective. Keeps every other run out of the output folder while the block lasts."""
    with ExitStack() as exits:

        def reserve() -> None:
            _require_writable(output.output_dir, "--output_dir")
            exits.enter_context(locked(output.output_dir))
            if may_replace:
                _move_old_run_folder(output)

        ranks.on_first(reserve)
        yield


@contextmanager
def run_folder_reserved(output: OutputSettings, ranks: Ranks) -> Iterator[None]:
    """A collective. Runs with different output folders may name the same --run_dir."""
    with ExitStack() as exits:

        def reserve() -> None:
            make_run_folder(output)
            exits.enter_context(locked(output.run_folder, "--run_dir"))

        ranks.on_first(reserve)
        yield


def check_usable(folder: Path, overwrite: bool, model: str) -> None:
    """Refuses a folder that a model could not, or should not, be written to."""
    _require_writable(folder, "--output_dir")
    if not folder.is_dir():
        return
    if model and Path(model).is_dir() and Path(model).samefile(folder):
        raise InputError(
            f"{folder} holds the model that this one is made from. Choose another --output_dir."
        )
    if not overwrite and not all(map(is_temporary, folder.iterdir())):
        raise _not_empty(f"{folder} is not empty")


def check_folders(settings: RunSettings, overwrite: bool) -> None:
    """Refuses folders that a run could not, or should not, write to. Nothing is created."""
    folder, run = settings.output.output_dir, settings.output.run_folder
    check_usable(folder, overwrite, settings.model.model_name_or_path)
    _check_run_folder(settings.output)
    if not overwrite and checkpoints_in(run):
        raise _not_empty(f"{run} is not empty, and holds checkpoints for {folder}")
    if settings.privacy.enabled:
        check_releasable(folder, settings.model.model_name_or_path)
    confidential = {"--privacy_ledger": settings.privacy.privacy_ledger}
    if isinstance(settings, TrainSettings) and settings.privacy.enabled:
        data = settings.data
        confidential |= {"--data_path": data.data_path, "--eval_data_path": data.eval_data_path}
        confidential["--data_cache_dir"] = data.data_cache_dir
    for flag, path in confidential.items():
        if path is None or not is_within(path, folder):
            continue
        # A data path that matches no file may be a name on the Hub.
        if "_path" not in flag or path.exists() or glob.glob(str(path), recursive=True):
            raise _in_the_release(flag, path, folder)


def check_releasable(folder: Path, model: str) -> None:
    """Refuses a folder that could not be uploaded even once its leftovers are set aside."""
    for pattern in ("*", "*/*", "*/*/*"):
        for marker in folder.glob(f"{pattern}/{RUN_MARKER}"):
            if marker.parent != folder / "run":  # That of format 1 is moved out.
                raise _in_the_release("--output_dir", marker.parent, folder)
    if Path(model).is_dir() and any(is_within(Path(model), each) for each in leftovers_in(folder)):
        raise _in_the_release("--model_name_or_path", Path(model), folder)


def is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _check_run_folder(output: OutputSettings) -> None:
    run = output.run_folder
    _require_writable(run, "--run_dir")
    if is_within(run, output.output_dir):
        raise _in_the_release("--run_dir", run, output.output_dir)
    is_foreign = run.is_dir() and any(run.iterdir()) and not is_run_folder(run)
    if is_foreign or is_within(output.output_dir, run):
        raise InputError(
            f"{run} holds other files than a run's, so it cannot be the run folder. Give a new "
            "folder as --run_dir."
        )


def _require_writable(folder: Path, flag: str) -> None:
    try:
        nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise InputError(f"{flag}: {nearest} is a file, not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"{flag}: you may not write to {nearest}.")
    except OSError as error:
        raise InputError(f"{flag}: {folder} cannot be used: {error.strerror}.") from error


def _not_empty(finding: str) -> InputError:
    return InputError(
        f"{finding}. Choose another --output_dir, or pass --overwrite_output_dir. To go on from a "
        "checkpoint, pass --resume_from_checkpoint."
    )


def _in_the_release(flag: str, path: Path, folder: Path) -> InputError:
    return InputError(
        f"{flag}: {path} is not for release, and lies in the output folder {folder}, which is. "
        "Put it elsewhere, or choose another --output_dir."
    )


def is_run_folder(path: Path) -> bool:
    return (path / RUN_MARKER).is_file()


def make_run_folder(output: OutputSettings) -> Path:
    """The run folder is open to its owner alone before anything is written to it."""
    run = output.run_folder
    _move_old_run_folder(output)
    _check_run_folder(output)
    try:
        run.mkdir(mode=0o700, parents=True, exist_ok=True)
        run.chmod(0o700)
        if not is_run_folder(run):
            (run / RUN_MARKER).write_text(_WARNING, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--run_dir: {run} cannot be written: {error.strerror}.") from error
    return run


def _move_old_run_folder(output: OutputSettings) -> None:
    """Format 1 kept the run folder inside the output folder."""
    old, run = output.output_dir / "run", output.run_folder
    if not is_run_folder(old):
        return
    _check_run_folder(output)
    try:
        if run.exists():
            run.rmdir()
        shutil.move(old, run)
        run.chmod(0o700)
    except OSError as error:
        raise InputError(
            f"{old} is not for release, and cannot be moved to {run}: {error.strerror}. Give a new "
            "folder as --run_dir."
        ) from error


def checkpoints_in(run_folder: Path) -> list[Path]:
    """Returns the oldest first."""
    named = (
        (_CHECKPOINT_NAME.fullmatch(path.name), path) for path in run_folder.glob("checkpoint-*")
    )
    return [path for _, path in sorted((int(name[1]), path) for name, path in named if name)]


def discard(checkpoint: Path) -> None:
    """It is renamed first, so that half of one is never taken for a checkpoint."""
    aside = checkpoint.with_name(".discarded-checkpoint")
    shutil.rmtree(aside, ignore_errors=True)
    checkpoint.rename(aside)
    shutil.rmtree(aside)


def _set_aside_after(step: int, run_folder: Path) -> None:
    """A run that goes back to `step` must not later resume from the ones that it left behind."""
    for checkpoint in checkpoints_in(run_folder):
        if int(checkpoint.name.rpartition("-")[2]) > step:
            aside = checkpoint.with_name(f"abandoned-{checkpoint.name}")
            if aside.exists():
                discard(aside)
            checkpoint.rename(aside)


def locate_checkpoint(checkpoint: Path, output: OutputSettings) -> Path:
    """Scripts name OUTPUT_DIR/checkpoint-N, and format 1 had OUTPUT_DIR/run/checkpoint-N."""
    folder = checkpoint.parent.parent if checkpoint.parent.name == "run" else checkpoint.parent
    is_own = folder.resolve() == output.output_dir.resolve()
    places = (output.run_folder if is_own else run_folder_beside(folder), folder / "run")
    paths = (checkpoint, *(place / checkpoint.name for place in places))
    return next(filter(Path.exists, paths), checkpoint)


def leftovers_in(folder: Path) -> list[Path]:
    """Finds other runs' checkpoints and logs."""
    return sorted({path for pattern in _LEFTOVERS for path in folder.glob(pattern)})


def named_adapters_in(folder: Path) -> list[Path]:
    """Finds the subfolders in which peft saves adapters that have a name."""
    found = (path.parent for path in folder.glob("*/adapter_config.json"))
    return sorted(path for path in found if not (path / HISTORY_FILE).exists())


def set_aside(paths: Iterable[Path], run: Path) -> list[Path]:
    """Moves these to the run folder, and gives their new paths."""
    moved = []
    for path in paths:
        aside = run / f"set-aside-{path.name}"
        while aside.exists():
            aside = aside.with_name(f"{aside.name}~")
        moved.append(Path(shutil.move(path, aside)))
    return moved


def reset_run_folder(run: Path, ranks: Ranks, resumed_after: int, spent: Ledger) -> None:
    """A collective. It keeps the checkpoints and the log up to the step that the run resumes."""
    ranks.on_first(lambda: _reset(run, resumed_after, spent))
    if ranks.all_reduce_max(not is_run_folder(run)):  # Checkpoints would lose some of their shards.
        raise InputError(f"--run_dir: not every node sees {run}. Use a shared folder.")


def _reset(run: Path, resumed_after: int, spent: Ledger) -> None:
    log, kept = run / LOG_FILE, []
    try:
        _set_aside_after(resumed_after, run)  # They may be another run's.
        if spent == Ledger():
            (run / LEDGER_FILE).unlink(missing_ok=True)
        else:
            spent.write(run)
        if resumed_after and log.exists():
            lines = log.read_text(encoding="utf-8", errors="replace").splitlines(True)
            steps = ((_WHOLE_LINE.fullmatch(line), line) for line in lines)
            kept = [line for step, line in steps if step and int(step[1]) <= resumed_after]
        log.write_text("".join(kept), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--run_dir: {run} cannot be written: {error.strerror}.") from error
