"""`truetune synthesize`."""

import gc
import secrets
from dataclasses import replace
from pathlib import Path

from truetune.cli.output import quiet_libraries, show
from truetune.cli.preparing import launched, prepared_run
from truetune.errors import InputError
from truetune.settings.data import NAMES_OF_HELD_OUT
from truetune.settings.groups import ModelSettings
from truetune.settings.options import options_of
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.synthesize import HELD_OUT_FOR_THE_LOSS, HELD_OUT_FRACTION, SynthesisSettings
from truetune.settings.train import GROUPS, REFUSED, TrainSettings

PARSER = Parser(
    "truetune synthesize",
    "Train on a table with text, and write synthetic rows that can be shared.",
    (*GROUPS, SynthesisSettings),
    positional="model_name_or_path",
    refused=REFUSED,
)

_FOR_MORE_ROWS = {
    *(option.name for option in options_of(SynthesisSettings)),
    *("model_name_or_path", "output_dir", "seed", "per_device_eval_batch_size"),
    *("revision", "trust_remote_code", "bf16", "fp16", "use_cpu"),
}
_HOLDING_OUT = {"eval_fraction", *NAMES_OF_HELD_OUT}


def run(parsed: ParsedArgs) -> int:
    asked = parsed.build(SynthesisSettings)
    if "data_path" not in parsed.values:
        _draw_more(parsed, asked)
        return 0
    parsed = _with_defaults(parsed)
    if (status := launched(parsed, PARSER)) is not None:
        return status
    if settings := _trained(parsed):
        gc.collect()  # The model is loaded again, so that the rows come from the release alone.
        _draw_and_report(settings, asked)
    return 0


def _with_defaults(parsed: ParsedArgs) -> ParsedArgs:
    from truetune.tasks.synthesis import TASK

    if parsed.values.get("task", TASK.name) != TASK.name:
        raise InputError("`truetune synthesize` has one task. Remove --task.")
    usual: dict[str, object] = {"task": TASK.name}
    if not (parsed.values.keys() & _HOLDING_OUT or parsed.values.get("load_best_model_at_end")):
        usual |= {"eval_fraction": HELD_OUT_FRACTION, "max_eval_samples": HELD_OUT_FOR_THE_LOSS}
    return replace(parsed, values=usual | dict(parsed.values))


def _trained(parsed: ParsedArgs) -> TrainSettings | None:
    """Gives None on every rank but the first, which alone draws the rows."""
    with prepared_run(parsed, PARSER) as (prepared, terminal):
        from truetune.checking.preflight import preflight_check
        from truetune.training.train import train

        train(preflight_check(prepared, terminal.log), terminal)
    assert isinstance(prepared.settings, TrainSettings)
    return prepared.settings if prepared.mesh.ranks.is_first else None


def _draw_and_report(settings: TrainSettings, asked: SynthesisSettings) -> None:
    from truetune.synthesis.draw import Draw
    from truetune.synthesis.report import report_on

    output = settings.output
    folder, size = output.output_dir, output.per_device_eval_batch_size
    model = replace(settings.model, model_name_or_path=str(folder), revision=None)
    with quiet_libraries():
        rows = Draw(model, folder, asked, settings.steps.seed, size).run(show)
        guarantee = _show_outcome(folder, folder)
        report_on(rows, settings, guarantee, show)


def _draw_more(parsed: ParsedArgs, asked: SynthesisSettings) -> None:
    values = parsed.values
    if for_training := [name for name in values if name not in _FOR_MORE_ROWS]:
        raise InputError(
            f"--{for_training[0]} is for training, which needs --data_path. To draw more rows from "
            "a finished folder, leave it out."
        )
    if not (name := values.get("model_name_or_path") or values.get("output_dir")):
        raise InputError("Give --data_path to train, or a finished folder to draw more rows from.")
    if not Path(name).is_dir():
        raise InputError(f"{name} is not a finished folder. To train, add --data_path.")
    model = replace(parsed, values={**values, "model_name_or_path": str(name)}).build(ModelSettings)
    folder, seed = values.get("output_dir") or Path(name), values.get("seed", secrets.randbits(63))
    for line in [*parsed.remarks, *model.revision_without_effect()]:
        show(line)

    from truetune.synthesis.draw import Draw

    with quiet_libraries():
        Draw(model, folder, asked, seed, values.get("per_device_eval_batch_size")).run(show)
    _show_outcome(Path(name), folder)


def _show_outcome(model: Path, folder: Path) -> str | None:
    """Returns the guarantee, if the model has a statement."""
    from truetune.privacy.release_files import SYNTHETIC_FILE
    from truetune.privacy.statement import STATEMENT_FILE, read_statement

    wrote = f"Wrote {folder / SYNTHETIC_FILE}."
    if not (model / STATEMENT_FILE).exists():
        show(f"{wrote} It is NOT PRIVATE, and may copy records: --target_epsilon was not given.")
        return None
    statement = read_statement(model)
    same = " So are the rows, however many are drawn." if statement["private"] else ""
    show(f"{wrote} {statement['guarantee']}{same}")
    return f"{statement['guarantee']}{same}"
