"""Reads and tokenises the user's files, and logs what was skipped, cut or read from the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from truetune.data.cache import Cache, stamps, usual_folder
from truetune.data.dataset import Split, TokenizedDataset
from truetune.data.labels import label_names, require_classes
from truetune.data.overlap import overlap
from truetune.data.reading.columns import LABEL_KINDS, PREFERENCE_KINDS, Columns, Kind
from truetune.data.reading.examples import Example
from truetune.data.reading.sources import DataFiles, Source, check_encoding_is_used, find
from truetune.data.reading.table import Table, require_columns, table_of
from truetune.data.tokenization.token_store import TokenStore
from truetune.data.tokenization.tokenize import Encoding
from truetune.errors import InputError, PrivacyError
from truetune.models.for_training import ModelSpec
from truetune.settings.data import DataSettings
from truetune.tasks.registry import named_columns
from truetune.training.setup import defaults
from truetune.training.terminal import Log

# Less is tokenised in seconds, which is not worth a lasting copy of private records.
LEAST_CACHED_BYTES = 4 << 20


@dataclass(frozen=True)
class Records:
    train: TokenizedDataset
    held_out: TokenizedDataset | None  # the same as `train`, with --eval_fraction
    max_eval_samples: int | None
    table: Table | None = None  # if the records are learnt as whole rows

    @classmethod
    def read(
        cls,
        data: DataSettings,
        user_column: str | None = None,
        is_private: bool = False,
        must_not_overlap: bool = False,
        kind: Kind | None = None,
    ) -> "Records":
        """`kind` is the one that the task or the model asks for, if either does.

        The held-out records are read by the same columns as the training records.
        """
        found, found_held_out = _find(data, is_private, kind == "images")
        check_encoding_is_used([found, found_held_out] if found_held_out else [found])
        if is_private and found.format == "text" and not data.sample_by:
            raise InputError(
                f"{found.name} is plain text, and a private run must be told what one record is, "
                "since that is what it protects. Pass --sample_by line, paragraph or document."
            )
        named = replace(
            named_columns(data, kind),
            messages_column=data.messages_column,
            user_column=user_column,
            other_columns=() if kind == "table" else None,
        )
        _require_flags_for(named, data)
        if table := table_of(found, named, data.columns) if kind == "table" else None:
            named = replace(table.columns, user_column=user_column)
        train = _corpus(found, named, data)
        if data.eval_fraction:
            _require_both_sides(train, data.eval_fraction)
            return cls(train, train, data.max_eval_samples, table)
        columns = train.examples.columns.for_held_out(named)
        held_out = _corpus(found_held_out, columns, data) if found_held_out else None
        if held_out and table:
            require_columns(table.columns, held_out.found)
        if held_out and must_not_overlap:
            _require_no_overlap(train, held_out, replace(columns, user_column=user_column), data)
        return cls(train, held_out, data.max_eval_samples, table)

    @property
    def kind(self) -> Kind:
        return self.train.examples.kind

    @property
    def columns(self) -> Columns:
        return self.train.examples.columns

    @property
    def one_record(self) -> str:
        """What one record is, in words. It follows from the files' suffix and the flags alone."""
        return self.train.found.one_record

    def train_examples(self) -> Iterator[Example]:
        """Reads the examples to train on, without those that --eval_fraction holds out."""
        return self.train.chosen(Split())

    def found_labels(self, known: Sequence[str]) -> list[str]:
        """The records' exact labels. Those of a model, a file's header or folders are classes."""
        examples = self.train.examples
        labels = examples.label_places.keys()
        if self.table and len(labels) < 2:
            raise InputError(
                f"{examples.source}: every record has the same label. Name the other columns with "
                "--columns, and leave out --label_column."
            )
        are_classes = examples.classes or self.train.found.images or labels <= set(known)
        if self.kind in ("labelled", "images") and not are_classes:
            require_classes(labels, self.train.stats.count, examples.source)
        return label_names(examples)

    def labels(self, known: tuple[str, ...]) -> tuple[str, ...]:
        """A model that already classifies into these labels keeps them, in its own order."""
        found = self.found_labels(known)
        return known if set(found) <= set(known) else tuple(found)

    def tokens(
        self,
        spec: ModelSpec,
        max_length: int,
        labels: Sequence[str] | None,
        log: Log,
        leaves_out_other_labels: bool = False,
    ) -> tuple[TokenStore, TokenStore | None]:
        """Returns the items to train on and the held-out ones. Classes follow `labels`' order."""
        how = spec, max_length, labels, log
        part = Split(leaves_out_other_labels=leaves_out_other_labels)
        train, held_out = _tokens_of(self.train, part, *how), None
        if self.held_out:
            part = replace(part, held_out=True, most=self.max_eval_samples)
            held_out = _tokens_of(self.held_out, part, *how)
        corpora = filter(None, (self.train, self.held_out))
        for remark in dict.fromkeys(line for corpus in corpora for line in _remarks(corpus)):
            log(remark)
        return train, held_out


def _require_flags_for(named: Columns, data: DataSettings) -> None:
    """Refuses flags that the kind of records which the task asks for would leave unread."""
    unread = ["columns"]
    if named.kind == "table":
        unread = ["messages_column", "label_columns", "chosen_column", "rejected_column"]
        unread += ["target_column"] if data.text_column else []
    elif named.kind in PREFERENCE_KINDS:
        unread += ["messages_column", "target_column", "text_column"]
        unread += ["label_column", "label_columns"]
    for name in unread:
        if getattr(data, name):
            raise InputError(f"--{name} is for another task than this run's. Remove it.")


def _find(
    data: DataSettings, is_private: bool, holds_images: bool
) -> tuple[DataFiles, DataFiles | None]:
    source = Source(
        data.data_path,
        split=data.dataset_train_split,
        config=data.dataset_config_name,
        sheet=data.sheet_name,
        sample_by=data.sample_by,
        encoding=data.encoding,
        labels=data.labels or (),
        is_private=is_private,
        holds_images=holds_images,
    )
    train = find(source)
    if not data.holds_out or data.eval_fraction:
        return train, None
    path = data.eval_data_path or data.data_path
    config = source.config if path == data.data_path else None
    other = replace(source, path=path, split=data.dataset_test_split, config=config)
    held_out = find(replace(other, held_out=True, sheet=data.eval_sheet_name))
    ours, theirs = ({file.resolve() for file in each.files} for each in (train, held_out))
    if ours != theirs and (shared := ours & theirs):
        raise InputError(
            f"{min(shared)} is among both the training and the held-out files. Move it, or name "
            "the training files with a quoted pattern."
        )
    return train, held_out


def _corpus(found: DataFiles, columns: Columns, data: DataSettings) -> TokenizedDataset:
    """A private run leaves no tokens on disk, except in a folder that the user names for them."""
    folder = data.data_cache_dir
    if found.source.holds_images and folder:
        raise InputError("Images are read when a batch needs them. Remove --data_cache_dir.")
    may_cache = folder is None and data.data_cache and not found.source.is_private
    may_cache = may_cache and not found.source.holds_images
    if may_cache and sum(size for size, _ in stamps(found.files)) >= LEAST_CACHED_BYTES:
        folder = usual_folder()
    cache = Cache(folder) if folder else None
    return TokenizedDataset(found, columns, data.skip_bad_records, data.eval_fraction, cache)


def _require_both_sides(corpus: TokenizedDataset, fraction: float) -> None:
    count, held_out = corpus.stats.count, corpus.stats.held_out
    if held_out in (0, count):
        raise InputError(
            f"{corpus.found.name}: --eval_fraction {fraction:g} holds out {held_out:,} of "
            f"{count:,} records, as each user or prompt is drawn by itself. Change it, or give "
            "--eval_data_path."
        )


def _require_no_overlap(
    train: TokenizedDataset, held_out: TokenizedDataset, columns: Columns, data: DataSettings
) -> None:
    """A private run chooses its weights only on records, and users, that it does not train on."""
    theirs, has_users = held_out.examples, columns.user_column is not None
    if has_users:
        try:  # No record may be skipped here, or a user would go unchecked.
            theirs = TokenizedDataset(
                held_out.found, columns, data.skip_bad_records, None, None
            ).examples
            if theirs.skipped > held_out.examples.skipped:
                raise InputError(f"{held_out.found.name}: some records name no user.")
        except InputError as error:
            raise PrivacyError(
                "--load_best_model_at_end must check that no held-out user is trained on, so the "
                f"held-out records need the --user_column too. {error}"
            ) from error
    has_labels = theirs.kind in (*LABEL_KINDS, "table")
    if found := overlap(theirs.items, train.examples.items, has_labels, has_users):
        raise PrivacyError(
            f"{found}, so --load_best_model_at_end would read private records without noise. "
            "Hold other records out."
        )


def _remarks(corpus: TokenizedDataset) -> Iterator[str]:
    yield from corpus.examples.notes
    if left_out := corpus.found.left_out:
        yield f"Files in other formats were not read: {len(left_out):,}, such as {left_out[0]}."
    if corpus.cache_fault:
        yield f"{corpus.cache_fault}, so the tokens are held in memory. See --data_cache_dir."
    if corpus.cache:
        yield (
            f"The records are cached as tokens in {corpus.cache.folder}, for your account alone. "
            "Guard it like the data, and delete it when you delete the data."
        )


def classes_of(spec: ModelSpec) -> tuple[str, ...]:
    """The classes of the head that the model already has for the task."""
    return (spec.task.is_saved_in(spec.config) and spec.task.labels_of(spec.config)) or ()


def choose_max_length(asked: int | None, limit: int | None, usual: int, log: Log) -> int:
    """`limit` is what the model has positions for, and `usual` what its tokenizer suggests."""
    wanted = asked or min(defaults.MAX_LENGTH, usual)
    if limit is None or wanted <= limit:
        return wanted
    if asked:
        log(f"--max_length {asked} is more than the model has positions for; using {limit}.")
    return limit


def _tokens_of(
    corpus: TokenizedDataset,
    part: Split,
    spec: ModelSpec,
    max_length: int,
    labels: Sequence[str] | None,
    log: Log,
) -> TokenStore:
    items, lost = corpus.tokens(part, spec.task, Encoding(spec.tokenizer, max_length, labels))
    is_carved_out = part.held_out and corpus.stats.held_out > 0
    losses = {
        "skipped as broken": lost.refused + (0 if is_carved_out else corpus.stats.skipped),
        "left out for having no target": lost.dropped,
        "left out for a label that the model does not have": lost.other_labels,
        "with a label that the model does not have, which is ignored": lost.ignored_labels,
        f"cut to {max_length} tokens": lost.truncated,
    }
    counts = "".join(f", {count:,} {what}" for what, count in losses.items() if count)
    what = "records held out" if is_carved_out else "records"
    log(f"{corpus.found.name}: {len(items):,} {what}{counts}.")
    if lost.rendered and not part.held_out:
        log(
            f"{lost.rendered:,} texts are already rendered by the chat template, so it is not "
            "applied again, and the loss covers every turn. For a loss on the assistant's turns "
            "alone, give the conversations as --messages_column."
        )
    return items
