"""`--report_to`: the log's figures, sent through transformers' own integration callbacks."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.settings.groups import OutputSettings
from truetune.settings.train import RunSettings
from truetune.training.checkpoint.output_dir import is_within, set_aside
from truetune.training.run import Run
from truetune.training.terminal import Log

_FOLDER = "integrations"
_PACKAGES = {"azure_ml": "azureml-sdk", "flyte": "flytekit"}
# Where the libraries write by default, and the variables that tell them to write elsewhere.
_WORKING_FILES = ("wandb", "mlruns", "mlflow.db", "dvclive", "swanlog", ".neptune", ".cometml-runs")
_PLACE_VARIABLE = re.compile(
    r"(TENSORBOARD|WANDB|MLFLOW|TRACKIO|SWANLAB|COMET|CLEARML|NEPTUNE|CODECARBON)"
    r"\w*_(DIR|DIRECTORY|URI|PATH)"
)


def reporters_of(output: OutputSettings) -> list[str]:
    if not output.reporters:
        return []
    from transformers.integrations import get_available_reporting_integrations

    named = output.reporters
    return get_available_reporting_integrations() if named == ("all",) else list(named)


def check_reporters(settings: RunSettings) -> None:
    """Refuses one that is not installed, or that would write into a private run's release."""
    output = settings.output
    if not (names := reporters_of(output)):
        return
    from transformers.integrations import integration_utils

    known = integration_utils.INTEGRATION_TO_CALLBACK
    for name in names:
        if name not in known:
            raise InputError(
                f'--report_to cannot be "{name}". Choose from: {", ".join(known)}, all, none.'
            )
        if name not in integration_utils.get_available_reporting_integrations():
            try:  # The list leaves some out, whose callbacks know better.
                known[name]()
            except Exception:
                raise InputError(
                    f"--report_to {name} needs a library that is not installed, or not set up. "
                    f"Run pip install {_PACKAGES.get(name, name)}, or leave it out."
                ) from None
    if not settings.privacy.enabled:
        return
    for cause, place in _places(output, names):
        if is_within(place, output.output_dir):
            raise InputError(
                f"{cause} would put the figures of --report_to in {output.output_dir}, which is "
                "for release, and epsilon does not cover them. Choose another folder for either."
            )


def _places(output: OutputSettings, names: list[str]) -> Iterator[tuple[str, Path]]:
    if output.logging_dir:
        yield "--logging_dir", output.logging_dir
    for variable, value in os.environ.items():
        if value and _PLACE_VARIABLE.fullmatch(variable):
            path = re.sub(r"^(sqlite:///|file:(//)?)", "", value)
            if "://" not in path:
                yield variable, Path(path).expanduser()
    if names != ["tensorboard"]:
        yield from (("The current folder", Path(name)) for name in _WORKING_FILES)


@dataclass
class _Arguments:
    """What the callbacks read of `TrainingArguments`, whose constructor would set up devices."""

    output_dir: str  # a folder of its own, since callbacks write there and may upload all of it
    run_name: str
    report_to: list[str]
    resume_from_checkpoint: str | None
    load_best_model_at_end: bool
    metric_for_best_model: str
    greater_is_better: bool
    world_size: int
    settings: dict[str, Any] = field(default_factory=dict)
    project: str = "huggingface"
    process_index: int = 0
    hub_private_repo: bool = True
    save_total_limit: int | None = None
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    trackio_static_space_id: bool = False  # Nothing is published.

    def to_dict(self) -> dict[str, Any]:
        return {**self.settings, "run_name": self.run_name, "world_size": self.world_size}

    to_sanitized_dict = to_dict

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


class Reporters:
    """They get the settings and the log's figures, but never the model or a checkpoint."""

    def __init__(self, run: Run, log: Log) -> None:
        self._run, self._log = run, log
        self._callbacks: dict[str, Any] = {}
        self._event_arguments: tuple[Any, ...] = ()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """A collective. Only the first rank reports."""
        try:
            if self._run.settings.output.reporters:
                self._run.mesh.ranks.on_first(self._begin)
            yield
        finally:
            self._tell("on_train_end")

    def log(self, entry: Mapping[str, float | None]) -> None:
        if not self._callbacks:
            return
        state = self._event_arguments[1]
        state.global_step, state.epoch = entry["step"], entry["epoch"]
        logs = {name: each for name, each in entry.items() if each is not None and name != "step"}
        self._tell("on_log", logs=logs)

    def _begin(self) -> None:
        from transformers import TrainerControl, TrainerState
        from transformers.integrations import get_reporting_integration_callbacks

        run = self._run
        names = reporters_of(run.settings.output)
        if not names:
            self._log("--report_to all has no effect, since no integration is installed.")
        state = TrainerState(global_step=run.start.step, max_steps=run.sampler.steps)
        state.logging_steps = run.intervals.log_every
        self._event_arguments = _arguments_of(run, names), state, TrainerControl()
        for name, kind in zip(names, get_reporting_integration_callbacks(names), strict=True):
            try:
                callback = kind()
                if name == "tensorboard":
                    callback.logging_dir = _tensorboard_folder(run, callback.logging_dir)
                else:
                    (run.run_folder / _FOLDER).mkdir(exist_ok=True)
                callback.on_train_begin(*self._event_arguments, model=None)
            except Exception as error:  # Each library has its own.
                raise InputError(
                    f"--report_to {name} cannot start: {_gist(error)}. Set it up, or leave it out."
                ) from error
            self._callbacks[name] = callback

    def _tell(self, event: str, **details: Any) -> None:
        for name, callback in list(self._callbacks.items()):
            try:
                getattr(callback, event)(*self._event_arguments, model=None, **details)
            except Exception as error:  # A lost connection must not cost the run.
                del self._callbacks[name]
                self._log(f"Nothing more is reported to {name}, which failed: {_gist(error)}.")


def _arguments_of(run: Run, names: list[str]) -> _Arguments:
    output, settings = run.settings.output, run.settings
    shown: dict[str, Any] = {name.replace(" ", "_"): words for name, words in run.described}
    shown |= {"max_steps": run.sampler.steps, "global_batch_size": run.sampler.batch_size}
    shown |= asdict(run.optimizer_config) | (
        asdict(settings.lora) if settings.lora.use_peft else {}
    )
    return _Arguments(
        str(run.run_folder / _FOLDER),
        output.run_name or run.folder.resolve().name,
        names,
        str(run.start.checkpoint) if run.start.checkpoint else None,
        output.load_best_model_at_end,
        output.best_metric,
        output.prefers_greater,
        run.mesh.ranks.world_size,
        shown,
    )


def _tensorboard_folder(run: Run, from_environment: str | None) -> str:
    if named := run.settings.output.logging_dir or from_environment:
        return str(named)
    folder = run.run_folder / "tensorboard"
    if folder.exists() and not run.start.continues_folder:  # Two runs' curves would be joined.
        set_aside([folder], run.run_folder)
    return str(folder)


def _gist(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
