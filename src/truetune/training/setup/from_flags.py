"""From flags and files to a run. Bad input is found here, and nothing is written."""

from collections import Counter
from dataclasses import asdict, replace

from torch import nn

from truetune.backend.rng import seeded
from truetune.console import listed
from truetune.data.reading.columns import CONTEXT_NAMES, PREFERENCE_KINDS
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.models.for_training import ModelSpec, set_up_model
from truetune.models.from_pretrained import position_limit
from truetune.models.save_pretrained import Reference, TaskInfo
from truetune.models.source import lasting_name
from truetune.models.stored_model import StoredModel
from truetune.privacy.caveats import CHOSEN_BY_METRIC, SYNTHETIC_ROWS
from truetune.privacy.census import Census
from truetune.privacy.unit import Unit
from truetune.settings.data import DataSettings
from truetune.settings.train import TrainSettings
from truetune.tasks.base import Task
from truetune.tasks.registry import asked_task, tasks_that_read
from truetune.training.checkpoint.output_dir import check_folders, check_releasable
from truetune.training.checkpoint.resume import ResumePoint
from truetune.training.integrations import check_reporters
from truetune.training.private.census import census_of_labels, kept_labels
from truetune.training.run import ModelBundle, Row, Run
from truetune.training.setup import class_weights, defaults
from truetune.training.setup.build import build_run, commit_to_resume
from truetune.training.setup.dataset import Records, choose_max_length, classes_of
from truetune.training.setup.loaders import by_unit, loader_of, tokens_for, untokenised_loader
from truetune.training.setup.recipe import with_recipe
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
    # A resumed run reads the commit that it began from, wherever main is by now.
    revision = settings.model.revision or commit_to_resume(start, settings.model.model_name_or_path)
    asked_model = replace(settings.model, revision=revision)
    task = None if settings.data.task is None else asked_task(settings.data.task)
    kind = task.kinds[0] if task else ranks.on_first(lambda: StoredModel.of(asked_model).label_kind)
    user_column = settings.units.user_column
    records = Records.read(settings.data, user_column, is_private, chooses_privately, kind)
    if task:
        task.require_kind(records.train.examples, f"--task {task.name}")
    if output.load_best_model_at_end:
        _require_metric(output.best_metric, records.kind)
    if output.predict_with_generate and records.kind != "pairs":
        raise InputError("--predict_with_generate needs records with a prompt and a target.")
    spec = ModelSpec.read(asked_model, records.kind, ranks, task)
    settings = spec.stored.applied_to(settings, log)
    if will_write and is_private:
        check_releasable(output.output_dir, spec.stored.base.name)
    labels, census = settings.data.declared_labels, None
    unit = Unit(records.one_record, settings.data.sample_by, **settings.users)
    settings = class_weights.with_class_weights(settings, spec.task, start)
    public, notes = labels or classes_of(spec), tuple[str, ...]()
    if (spec.task.has_classes or records.columns.has_classes) and labels is None:
        if is_private:  # The census may be refused, for a reason that matters less.
            class_weights.given_weights(settings, public, bool(public))
        labels, census = _labels(records, public, settings, start, ranks, log)
    leaves_out_other_labels = census is not None
    weights = class_weights.given_weights(settings, labels or (), labels == public)
    if weights and is_private:
        notes = (class_weights.GIVEN_IN_PUBLIC,)
    if labels and settings.recipe.balances_classes:
        if is_private and census is None:
            census = _census_of_labels(records, settings, start, ranks)
            notes = (class_weights.BALANCED_BY_CENSUS,)
        weights = _balanced(records, spec.task, labels, census, log)
    label_counts = None
    if records.table and labels:
        if is_private:
            census = census or _census_of_labels(records, settings, start, ranks)
        label_counts = _label_counts(records, labels, census, log)
    if records.table and is_private:
        notes += (SYNTHETIC_ROWS,)
    settings = with_recipe(settings, spec, labels, start)
    mesh = Mesh.of(ranks, settings.distributed.sharding)
    with seeded(settings.steps.seed):
        model, losses_of = set_up_model(spec, labels, settings, mesh, log)
    losses_of = replace(losses_of, class_weights=weights)
    max_length = _max_length(settings.data.max_length, model, spec, log)
    prompted_as = PREFERENCE_KINDS.get(records.kind, records.kind)
    task_info = TaskInfo(spec.task, prompted_as, max_length, labels, settings.model.load_in_4bit)
    task_info = _with_input_columns(task_info, records, settings.data)
    task_info = replace(task_info, table=records.table, label_counts=label_counts)
    if spec.task.needs_reference:
        name, beta = lasting_name(spec.stored.name), settings.recipe.beta
        task_info = replace(task_info, reference=Reference(name, settings.model.load_in_4bit, beta))
    bundle = ModelBundle(model, spec.tokenizer, task_info, losses_of, mesh)
    if spec.tokenizer is None:
        stats, held_out = records.train.stats, None
        train = untokenised_loader(stats.count - stats.held_out, bundle, settings)
    else:
        items, held_out = records.tokens(spec, max_length, labels, log, leaves_out_other_labels)
        train = loader_of(items, bundle, settings, log)
    run = build_run(bundle, by_unit(train, settings, log), settings, start, unit, log, census)
    notes += (CHOSEN_BY_METRIC,) if chooses_privately else ()
    run = replace(run, privacy_notes=(*run.privacy_notes, *notes))
    if held_out is not None:
        size = output.per_device_eval_batch_size
        limit = replace(train.limit, examples=size, tokens=None) if size else train.limit
        source = tokens_for(held_out, bundle)
        run = replace(run, held_out=replace(train, source=source, limit=limit))
    return replace(run, described=described(run, _data_rows(records, bundle, settings.data)))


def _with_input_columns(info: TaskInfo, records: Records, data: DataSettings) -> TaskInfo:
    """The flags say whether a context is read, since a single record may have one."""
    columns = records.columns
    name = columns.prompt_column or columns.text_column or columns.messages_column
    reads_context = info.kind == "pairs" and not data.prompt_column
    reads_context = reads_context and columns.target_column not in CONTEXT_NAMES
    return replace(info, input_column=name, reads_context=reads_context)


def _require_metric(metric: str, kind: str) -> None:
    offered = dict.fromkeys(
        name for task in tasks_that_read(kind) for name in task.validation_metrics
    )
    if (name := metric.removeprefix("eval_")) not in offered:
        raise InputError(
            f"--metric_for_best_model {name} is not measured on these records. "
            f"Choose from: {', '.join(offered)}."
        )


def _max_length(asked: int | None, model: nn.Module, spec: ModelSpec, log: Log) -> int:
    if not spec.task.reads_images:
        usual = getattr(spec.tokenizer, "model_max_length", defaults.MAX_LENGTH)
        return choose_max_length(asked, position_limit(model, spec.config), usual, log)
    if asked:
        raise InputError("The model's image processor sets an image's size. Remove --max_length.")
    return spec.tokenizer.patches


def _labels(
    records: Records,
    public: tuple[str, ...],
    settings: TrainSettings,
    start: ResumePoint,
    ranks: Ranks,
    log: Log,
) -> tuple[tuple[str, ...], Census | None]:
    """Finds classes that no flag declares. A private run knows only those of its census."""
    if not settings.privacy.enabled or start.began_in_format_1:
        return records.labels(public), None
    found, source = records.found_labels(public), records.train.examples.source
    census = _census_of_labels(records, settings, start, ranks)
    remedy, several = "declare them with --labels", records.kind in ("tagged", "multi_labelled")
    return tuple(kept_labels(census, found, source, remedy, log, public, several)), census


def _census_of_labels(
    records: Records, settings: TrainSettings, start: ResumePoint, ranks: Ranks
) -> Census:
    labelled = ((each.user, each.all_labels) for each in records.train_examples())
    return census_of_labels(labelled, settings, start, ranks)


def _balanced(
    records: Records, task: Task, labels: tuple[str, ...], census: Census | None, log: Log
) -> tuple[float, ...]:
    """Only an ordinary run has no census."""
    if census is not None:
        return class_weights.balanced_by_census(task, labels, census, log)
    counts = Counter(label for each in records.train_examples() for label in each.all_labels)
    stats = records.train.stats
    return class_weights.balanced_exactly(task, labels, counts, stats.count - stats.held_out)


def _label_counts(
    records: Records, labels: tuple[str, ...], census: Census | None, log: Log
) -> dict[str, float]:
    """The mix of synthetic rows. Only an ordinary run has no census."""
    if census is None:
        counts = Counter(each.target for each in records.train_examples())
        return {label: counts[label] for label in labels}
    histogram, guess = census.histogram or {}, (census.threshold or 1) / 2
    if rare := [label for label in labels if label not in histogram]:
        log(
            f"The census found too few of {listed(rare)} to count, so each is drawn as if "
            f"{guess:,.0f} held it."
        )
    return {label: histogram.get(label, guess) for label in labels}


def _data_rows(records: Records, bundle: ModelBundle, data: DataSettings) -> list[Row]:
    info, named = bundle.task_info, asdict(records.columns)
    assert info
    roles = {
        role.removesuffix("_column"): named[role] for role in named if role.endswith("_column")
    }
    if info.task.reads_images:
        roles = {"image": roles.pop("text"), **roles}
    columns = [f'{role} "{name}"' for role, name in roles.items() if name]
    columns += [f'"{name}"' for name in (*named["task_columns"], *named["label_columns"])]
    columns += [f'"{name}"' for name in named["other_columns"] or ()]
    rows = [] if records.train.found.images else [("columns", ", ".join(columns))]
    if info.labels:
        rows.append(("labels", marked(", ".join(info.labels), data.declared_labels)))
    if info.task.reads_images:
        size = " x ".join(map(str, bundle.tokenizer.shape[-2:]))
        return [*rows, ("image size", f"{size} pixels, which count as {info.max_length:,} tokens")]
    return [*rows, ("max length", marked(f"{info.max_length} tokens", data.max_length))]
