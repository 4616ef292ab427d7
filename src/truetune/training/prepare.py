"""From flags and files to a run. Bad input is found here, and nothing is written."""

from dataclasses import asdict, replace

from torch import nn

from truetune.data.store import Items
from truetune.data.tokens import made_up_item
from truetune.errors import InputError
from truetune.models.export import Usage
from truetune.models.load import position_limit
from truetune.models.losses import unwrapped
from truetune.models.padding import ONE_LENGTH, depends_on_padding
from truetune.models.setup import Blueprint, set_up_model
from truetune.privacy.statement import notes_on_source
from truetune.ranks.group import Ranks
from truetune.ranks.layout import Layout
from truetune.settings.train import RunSettings, TrainSettings
from truetune.training import defaults
from truetune.training.feed import Feed, Tokens
from truetune.training.folder import check_usable
from truetune.training.people import People, require_padding_for_users
from truetune.training.records import LABELS_NOTE, Records, choose_max_length
from truetune.training.resuming import Start
from truetune.training.run import Row, Run, Subject, planned
from truetune.training.seeding import seeded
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
    records = Records.read(settings.data)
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
    run = planned(subject, _by_unit(train, settings, say), settings, start, say)
    if held_out is not None:
        size = output.per_device_eval_batch_size
        room = replace(train.room, examples=size, tokens=None) if size else train.room
        source = tokens_for(held_out, subject)
        run = replace(run, held_out=replace(train, source=source, room=room))
    notes = (*[LABELS_NOTE] * reads_labels, *notes_on_source(name)) if run.is_private else ()
    rows = described(run, _data_rows(records, usage, settings))
    return replace(run, privacy_notes=notes, described=rows)


def feed_of(items: Items, subject: Subject, settings: RunSettings, say: Say) -> Feed:
    """A collective."""
    assert subject.usage
    source, ranks = tokens_for(items, subject), subject.layout.ranks
    probed = subject.model, subject.tokenizer, subject.usage.task, ranks.device
    feels = not ranks.are_imagined and depends_on_padding(*probed)
    if same_length := bool(ranks.most(feels)):
        say(ONE_LENGTH)
    room = defaults.room(settings.steps, subject.layout)
    if settings.privacy.enabled and not settings.protects_users and len(repeats := items.repeats):
        say(
            f"{repeats.sum():,} records are copies of others, up to {repeats.max():,} of one. "
            "Epsilon covers one copy, so a text that is repeated is protected less."
        )
    return Feed(source, room, same_length, subject.layout, subject.usage.task == "seq2seq")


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


def _by_unit(feed: Feed, settings: TrainSettings, say: Say) -> Feed:
    if not settings.protects_users:
        return feed
    assert isinstance(feed.source, Tokens)
    most = settings.data.max_records_per_user
    room = (
        feed.room
        if feed.room.tokens
        else replace(feed.room, examples=max(feed.room.examples // most, 1))
    )
    users = replace(feed, source=People(feed.source, most), room=room)
    if feed.same_length:
        require_padding_for_users(users)
    say(f"{len(users):,} users, whom batches count. A step takes up to {most} records of each.")
    return users


def tokens_for(items: Items, subject: Subject) -> Tokens:
    assert subject.usage
    tokenizer = subject.tokenizer
    _require_embeddings(max(tokenizer.pad_token_id, items.highest_token), subject.model)
    return Tokens(items, tokenizer.pad_token_id, made_up_item(tokenizer, subject.usage.task))


def _require_embeddings(highest: int, model: nn.Module) -> None:
    inner = unwrapped(model)
    if highest >= (rows := len(inner.get_input_embeddings().weight)):
        raise InputError(
            f"The tokenizer of {inner.name_or_path} gives token {highest}, but the model has only "
            f"{rows} embeddings. Save the model with its own tokenizer, or resize its embeddings."
        )


def _data_rows(records: Records, usage: Usage, settings: TrainSettings) -> list[Row]:
    named = {role.removesuffix("_column"): name for role, name in asdict(records.columns).items()}
    rows = [("columns", ", ".join(f'{role} "{name}"' for role, name in named.items() if name))]
    if usage.labels:
        rows.append(("labels", marked(", ".join(usage.labels), settings.data.labels)))
    return [*rows, ("max length", marked(f"{usage.max_length} tokens", settings.data.max_length))]
