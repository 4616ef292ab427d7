"""From flags and files to a run. Bad input is found here, and nothing is written."""

from dataclasses import asdict, replace

from transformers import PreTrainedConfig

from truetune.backend.rng import seeded
from truetune.data.labels import label_names
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.models.for_training import ModelSpec, set_up_model
from truetune.models.from_pretrained import position_limit
from truetune.models.save_pretrained import TaskInfo
from truetune.privacy.caveats import CHOSEN_BY_METRIC
from truetune.privacy.census import Census
from truetune.privacy.unit import Unit
from truetune.settings.train import TrainSettings
from truetune.tasks.registry import tasks_that_read
from truetune.training.checkpoint.output_dir import check_folders, check_releasable
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.integrations import check_reporters
from truetune.training.private.census import census_of_labels, kept_labels
from truetune.training.run import ModelBundle, Row, Run
from truetune.training.setup import defaults
from truetune.training.setup.build import build_run, commit_to_resume
from truetune.training.setup.dataset import Records, choose_max_length, classes_of
from truetune.training.setup.loaders import by_unit, loader_of, tokens_for, untokenised_loader
from truetune.training.setup.summary import described, marked
from truetune.training.terminal import Log


def prepare(
    settings: TrainSettings, log: Log, will_write: bool = True, ranks: Ranks | None = None
) -> Run:
    """A collective. Cheap things are checked first, so that no typo waits for a long download."""
    output, ranks = settings.output, ranks or Ranks()
    start = ResumePoint.find(settings)
    if will_write:
        check_folders(settings, output.overwrite_output_dir or start.continues_folder)
    check_reporters(settings)
    is_private = settings.privacy.enabled
    chooses_privately = is_private and output.load_best_model_at_end
    records = Records.read(settings.data, settings.units.user_column, is_private, chooses_privately)
    if output.load_best_model_at_end:
        _require_metric(output.best_metric, records.kind)
    if output.predict_with_generate and records.kind != "pairs":
        raise InputError("--predict_with_generate needs records with a prompt and a target.")
    # A resumed run reads the commit that it began from, wherever main is by now.
    revision = settings.model.revision or commit_to_resume(start, settings.model.model_name_or_path)
    spec = ModelSpec.read(replace(settings.model, revision=revision), records.kind, ranks)
    settings = spec.stored.applied_to(settings, log)
    if will_write and is_private:
        check_releasable(output.output_dir, spec.stored.base.name)
    labels, census = settings.data.labels, None
    unit = Unit(records.one_record, settings.data.sample_by, **settings.users)
    if spec.task.has_classes and labels is None:
        labels, census = _labels(records, spec.config, settings, start, ranks, log)
    mesh = Mesh.of(ranks, settings.distributed.sharding)
    with seeded(settings.steps.seed):
        model, losses_of = set_up_model(spec, labels, settings, mesh, log)
    positions = position_limit(model, spec.config)
    usual = getattr(spec.tokenizer, "model_max_length", defaults.MAX_LENGTH)
    max_length = choose_max_length(settings.data.max_length, positions, usual, log)
    task_info = TaskInfo(spec.task, records.kind, max_length, labels, settings.model.load_in_4bit)
    bundle = ModelBundle(model, spec.tokenizer, task_info, losses_of, mesh)
    if spec.tokenizer is None:
        stats, held_out = records.train.stats, None
        train = untokenised_loader(stats.count - stats.held_out, bundle, settings)
    else:
        items, held_out = records.tokens(spec, max_length, labels, log, census is not None)
        train = loader_of(items, bundle, settings, log)
    run = build_run(bundle, by_unit(train, settings, log), settings, start, unit, log, census)
    if chooses_privately:
        run = replace(run, privacy_notes=(*run.privacy_notes, CHOSEN_BY_METRIC))
    if held_out is not None:
        size = output.per_device_eval_batch_size
        limit = replace(train.limit, examples=size, tokens=None) if size else train.limit
        source = tokens_for(held_out, bundle)
        run = replace(run, held_out=replace(train, source=source, limit=limit))
    return replace(run, described=described(run, _data_rows(records, task_info, settings)))


def _require_metric(metric: str, kind: str) -> None:
    offered = dict.fromkeys(
        name for task in tasks_that_read(kind) for name in task.validation_metrics
    )
    if (name := metric.removeprefix("eval_")) not in offered:
        raise InputError(
            f"--metric_for_best_model {name} is not measured on these records. "
            f"Choose from: {', '.join(offered)}."
        )


def _labels(
    records: Records,
    config: PreTrainedConfig,
    settings: TrainSettings,
    start: ResumePoint,
    ranks: Ranks,
    log: Log,
) -> tuple[tuple[str, ...], Census | None]:
    """Finds classes that no flag declares. A private run knows only those of its census."""
    if not settings.privacy.enabled or start.began_in_format_1:
        return records.labels(config), None
    examples = records.train.examples
    found = label_names(examples)
    labelled = ((each.user, each.target) for each in records.train_examples())
    census = census_of_labels(labelled, settings, start, ranks)
    remedy, public = "declare them with --labels", classes_of(config)
    return tuple(kept_labels(census, found, examples.source, remedy, log, public)), census


def _data_rows(records: Records, task_info: TaskInfo, settings: TrainSettings) -> list[Row]:
    named = {role.removesuffix("_column"): name for role, name in asdict(records.columns).items()}
    columns = [f'{role} "{name}"' for role, name in named.items() if isinstance(name, str)]
    columns += [f'"{name}"' for name in records.columns.task_columns]
    rows = [("columns", ", ".join(columns))]
    if task_info.labels:
        rows.append(("labels", marked(", ".join(task_info.labels), settings.data.labels)))
    rows.append(("max length", marked(f"{task_info.max_length} tokens", settings.data.max_length)))
    return rows
