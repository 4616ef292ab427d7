"""From flags and files to a run. Bad input is found here, and nothing is written."""

from dataclasses import asdict, replace

from truetune.errors import InputError
from truetune.models.export import Usage
from truetune.models.load import position_limit
from truetune.models.setup import Blueprint, set_up_model
from truetune.privacy.statement import notes_on_source
from truetune.ranks.group import Ranks
from truetune.ranks.layout import Layout
from truetune.settings.train import TrainSettings
from truetune.training import defaults
from truetune.training.feed import Feed
from truetune.training.folder import check_usable
from truetune.training.records import LABELS_NOTE, Records, choose_max_length
from truetune.training.resuming import Start
from truetune.training.run import Row, Run, Subject, planned
from truetune.training.seeding import seeded
from truetune.training.setup.loaders import by_unit, feed_of, tokens_for
from truetune.training.summary import described, marked
from truetune.training.terminal import Say
from truetune.training.untokenised import Untokenised


def prepare(
    settings: TrainSettings, say: Say, will_write: bool = True, ranks: Ranks | None = None
) -> Run:
    """A collective. Cheap things are checked first, so that no typo waits for a long download."""
    name, output, ranks = settings.model.model_name_or_path, settings.output, ranks or Ranks()
    start = Start.find(settings)
    if will_write:
        check_usable(output.output_dir, output.overwrite_output_dir or start.continues_folder, name)
    records = Records.read(settings.data, settings.units.user_column, settings.privacy.enabled)
    if output.predict_with_generate and records.kind != "pairs":
        raise InputError("--predict_with_generate needs records with a prompt and a target.")
    blueprint = Blueprint.read(name, records.kind, has_weights=not ranks.are_imagined)
    labels, reads_labels = settings.data.labels, False
    if blueprint.task == "classification" and labels is None:
        labels, reads_labels = records.labels(blueprint.config), True
    layout = Layout.of(ranks, settings.spread.sharding)
    with seeded(settings.steps.seed):
        model, losses_of = set_up_model(blueprint, labels, settings, layout, say)
    limit = position_limit(model, blueprint.config)
    usual = getattr(blueprint.tokenizer, "model_max_length", defaults.MAX_LENGTH)
    max_length = choose_max_length(settings.data.max_length, limit, usual, say)
    usage = Usage(blueprint.task, records.kind, max_length, labels, settings.model.load_in_4bit)
    subject = Subject(model, blueprint.tokenizer, usage, losses_of, layout)
    if blueprint.tokenizer is None:
        run = planned(subject, _untokenised(records, subject, settings), settings, start, say)
        return replace(run, described=described(run, _data_rows(records, usage, settings)))
    items, held_out = records.tokens(blueprint, max_length, labels, say)
    train = feed_of(items, subject, settings, say)
    run = planned(subject, by_unit(train, settings, say), settings, start, say)
    if held_out is not None:
        size = output.per_device_eval_batch_size
        room = replace(train.room, examples=size, tokens=None) if size else train.room
        source = tokens_for(held_out, subject)
        run = replace(run, held_out=replace(train, source=source, room=room))
    notes = (*[LABELS_NOTE] * reads_labels, *notes_on_source(name)) if run.is_private else ()
    rows = described(run, _data_rows(records, usage, settings))
    return replace(run, privacy_notes=notes, described=rows)


def _untokenised(records: Records, subject: Subject, settings: TrainSettings) -> Feed:
    assert subject.usage
    if settings.protects_users or settings.checkpoints.resume_from_checkpoint:
        raise InputError(
            f"To plan with --user_column or from a checkpoint, {settings.model.model_name_or_path} "
            "needs its tokenizer. Save that beside the config."
        )
    survey, task = records.train.survey, subject.usage.task
    source = Untokenised.of(survey.count - survey.held_out, subject.usage.max_length, task)
    room = defaults.room(settings.steps, subject.layout)
    return Feed(source, room, False, subject.layout, task == "seq2seq")


def _data_rows(records: Records, usage: Usage, settings: TrainSettings) -> list[Row]:
    named = {role.removesuffix("_column"): name for role, name in asdict(records.columns).items()}
    rows = [("columns", ", ".join(f'{role} "{name}"' for role, name in named.items() if name))]
    if usage.labels:
        rows.append(("labels", marked(", ".join(usage.labels), settings.data.labels)))
    return [*rows, ("max length", marked(f"{usage.max_length} tokens", settings.data.max_length))]
