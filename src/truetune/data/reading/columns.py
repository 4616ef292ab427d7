"""Chooses the columns to read: those that the flags name, or those with the usual names."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from truetune.data.reading.messages import holds_turns
from truetune.data.reading.records import column_key, quoted

# "text", "pairs", "chat", "table", one of PREFERENCE_KINDS or LABEL_KINDS, or a task's own columns
# joined by commas.
Kind = str
PREFERENCE_KINDS = {"preferences": "pairs", "chat_preferences": "chat"}  # with each answer's kind

# Each role has tiers of usual names. The first tier with a match decides; two in it are ambiguous.
_Tiers = Sequence[Sequence[str]]
_PROMPTS: _Tiers = (
    ("prompt", "instruction", "question", "query"),
    ("input", "input_text", "source_text", "article", "document", "dialogue", "src"),
    ("source", "text"),
)
_TARGETS: _Tiers = (
    ("completion", "response", "output", "answer", "target", "target_text", "output_text", "tgt"),
    ("summary", "highlights"),
)
CONTEXT_NAMES = ("input", "context")
_CONTEXTS: _Tiers = (CONTEXT_NAMES,)
_TEXTS: _Tiers = (("text",), ("sentence", "content", "review", "document"))
_LABELS: _Tiers = (("label", "labels"), ("class", "sentiment"))
_MESSAGES: _Tiers = (("messages",), ("conversations", "conversation"))
USUAL_NAMES = {
    name
    for tiers in (_PROMPTS, _TARGETS, _CONTEXTS, _TEXTS, _LABELS, _MESSAGES)
    for tier in tiers
    for name in tier
}
_CHOSEN, _REJECTED = "chosen", "rejected"
_WORDS: _Tiers = (("tokens", "words"),)
_TAGS: _Tiers = (("ner_tags",), ("tags", "labels"))
_IMAGES: _Tiers = (("image", "img", "image_path"), ("path", "file", "file_name", "filename"))
# The kinds of records that have an input and labels, with the usual names of those two columns.
LABEL_KINDS: dict[Kind, tuple[_Tiers, _Tiers]] = {
    "labelled": (_TEXTS, _LABELS),
    "multi_labelled": (_TEXTS, (*_LABELS, ("tags", "categories", "topics"))),
    "scored": (_TEXTS, (*_LABELS, ("score", "target", "rating", "value"))),
    "tagged": ((*_WORDS, *_TEXTS), _TAGS),
    "images": (_IMAGES, _LABELS),
}
# The usual names of the input, where no label or target is read.
_INPUTS: dict[Kind, _Tiers] = {
    **{kind: inputs for kind, (inputs, _) in LABEL_KINDS.items()},
    "images": (*_IMAGES, ("text",)),  # A text file may list their paths.
    "text": (*_TEXTS, *_PROMPTS),
    "pairs": (*_PROMPTS, *_TEXTS),
    "chat": (*_MESSAGES, *_PROMPTS, *_TEXTS),
}
_WAYS_TO_NAME = (
    "Pass --prompt_column and --target_column, or --text_column and --label_column, "
    "or --text_column alone for plain text."
)


@dataclass(frozen=True)
class Columns:
    """The columns to read. Those left out are looked for under their usual names."""

    prompt_column: str | None = None
    target_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    # The "input" of instruction/input/output. It follows the prompt, and may be empty or absent.
    # As a flag it only asks for a context, which each record then has under either usual name.
    context_column: str | None = None
    messages_column: str | None = None
    # Turns that follow those of `messages_column`, which are then a prompt and are not learnt.
    completion_column: str | None = None
    user_column: str | None = None
    # The columns of a task that reads records of its own kind. The first is the model's input.
    task_columns: tuple[str, ...] = ()
    # As a flag only: every such task's columns, which are looked for before the usual names.
    known_task_columns: tuple[tuple[str, ...], ...] = ()
    # What the text and label columns hold. The task or the names decide it, and never a cell.
    label_kind: Kind | None = None
    label_columns: tuple[str, ...] = ()  # one for each label, which holds 0 or 1
    # Of a table that is learnt whole: those beside its text and its label.
    other_columns: tuple[str, ...] | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    are_turns: bool = False  # The prompt or the two answers are.
    # As flags only: just the input of this kind of records is read, which is then `text_column`.
    unlabelled: Kind | None = None
    trained_column: str | None = None  # which is then looked for before the usual names

    @property
    def kind(self) -> Kind:
        if self.task_columns:
            return ",".join(self.task_columns)
        if self.other_columns is not None:
            return "table"
        if self.chosen_column:
            return "chat_preferences" if self.are_turns else "preferences"
        if self.messages_column:
            return "chat"
        if self.label_column or self.label_columns:
            return self.label_kind or "labelled"
        return "pairs" if self.target_column else "text"

    @property
    def has_classes(self) -> bool:
        if self.kind == "table":
            return self.label_column is not None
        return self.kind in LABEL_KINDS and self.kind != "scored"

    @functools.cached_property
    def _named(self) -> set[str]:
        if self.unlabelled:
            return {column_key(self.text_column)} if self.text_column else set()
        cells = astuple(replace(self, user_column=None, label_kind=None))
        names = [name for name in cells if isinstance(name, str)]
        names += [*self.task_columns, *self.label_columns]
        return {column_key(name) for name in names if name}

    @property
    def are_named(self) -> bool:
        """Whether any column of text or labels is named."""
        return bool(self._named)

    @functools.cached_property
    def expected(self) -> set[str]:
        """The names by which a header is told from a title above it."""
        inputs, labels = LABEL_KINDS[self.label_kind or "tagged"]
        more = filter(None, [self.trained_column, _CHOSEN, _REJECTED])
        return self._named or USUAL_NAMES.union(*self.known_task_columns, *inputs, *labels, more)

    def for_held_out(self, flags: "Columns") -> "Columns":
        """Turns the columns that `flags` chose for training into flags for the held-out records."""
        takes_context = self.kind in ("pairs", *PREFERENCE_KINDS) and not flags.prompt_column
        return replace(self, user_column=None, context_column="input" if takes_context else None)


class UnclearColumnsError(Exception):
    """The names of a record's fields do not say what to read. The message is whole sentences."""


def choose_columns(flags: Columns, fields: Mapping[str, object]) -> Columns:
    """Chooses for one record, from that record alone. As flags, the result chooses the same."""
    has_conversation = "conversation" in fields and holds_turns(fields["conversation"])
    columns = _by_names(flags, tuple(fields), has_conversation)
    if isinstance(columns, str):
        raise UnclearColumnsError(columns)
    prompt, target = columns.prompt_column, columns.target_column
    if columns.chosen_column:
        names = filter(None, (prompt, columns.chosen_column, columns.rejected_column))
        return replace(columns, are_turns=any(holds_turns(fields[name]) for name in names))
    if prompt and target and holds_turns(fields[prompt]) and holds_turns(fields[target]):
        return Columns(
            messages_column=prompt, completion_column=target, user_column=columns.user_column
        )
    return columns


def usual_label(keys: Sequence[str], text: str) -> str | None:
    return _Header(keys)._usual(_LABELS, "--label_column", text)


def why_not_a_header(flags: Columns, keys: Sequence[str]) -> str | None:
    """Returns None if a table with these column names can be read."""
    columns = _by_names(replace(flags, user_column=None), tuple(filter(None, keys)), True)
    return columns if isinstance(columns, str) else None


@functools.lru_cache(maxsize=256)
def _by_names(flags: Columns, present: tuple[str, ...], has_conversation: bool) -> Columns | str:
    """Returns the columns, or why none can be chosen, so that the cache keeps either."""
    header, text_flags = _Header(present), replace(flags, user_column=None)
    try:
        if flags.unlabelled:
            return header.only_input(flags)
        user = header.named(flags.user_column, "--user_column")
        columns = header.any_kind(text_flags, has_conversation)
    except UnclearColumnsError as error:
        return str(error)
    return replace(columns, user_column=user)


@dataclass(frozen=True)
class _Header:
    """The columns that a table or a record has, and the choice among them."""

    present: Sequence[str]

    def any_kind(self, flags: Columns, has_conversation: bool) -> Columns:
        """Preferences are read if a flag asks for them, or if no other kind can be."""
        if flags.other_columns is not None:
            return self._table(flags)
        if flags.chosen_column or flags.rejected_column:
            return self._preferences(flags)
        try:
            return (
                self.of_a_task(flags)
                or self.conversations(flags, has_conversation)
                or self.resolve(flags)
            )
        except UnclearColumnsError:
            is_open = not (replace(flags, prompt_column=None).are_named or flags.label_kind)
            if is_open and {_CHOSEN, _REJECTED} <= set(self.present):
                return self._preferences(flags)
            raise

    def _preferences(self, flags: Columns) -> Columns:
        chosen = self.named(flags.chosen_column or _CHOSEN, "--chosen_column")
        rejected = self.named(flags.rejected_column or _REJECTED, "--rejected_column")
        prompt = self.named(flags.prompt_column, "--prompt_column")
        prompt = prompt or self._usual(_PROMPTS, "--prompt_column", chosen, rejected)
        if len({prompt, chosen, rejected}) < 3:
            raise self._error("one column is named twice", "Give each flag its own.")
        takes_context = prompt and (flags.context_column or not flags.prompt_column)
        taken = prompt, chosen, rejected
        context = self._usual(_CONTEXTS, "--prompt_column", *taken) if takes_context else None
        return Columns(
            prompt, context_column=context, chosen_column=chosen, rejected_column=rejected
        )

    def _table(self, flags: Columns) -> Columns:
        label = self.named(flags.label_column, "--label_column")
        text = self.named(flags.text_column or flags.target_column, "--text_column")
        text = text or self._required((*_TEXTS, *_TARGETS), "--text_column", label)
        if text == label:
            raise self._error("the text is named as the label too", "Give each flag its own.")
        return Columns(text_column=text, label_column=label, other_columns=flags.other_columns)

    def only_input(self, flags: Columns) -> Columns:
        flag = "--prompt_column" if flags.unlabelled == "pairs" else "--text_column"
        trained, usual = flags.trained_column, _INPUTS.get(flags.unlabelled or "", _TEXTS)
        tiers = ((trained,), *usual) if trained else usual
        if not (name := self.named(flags.text_column, flag) or self._usual(tiers, flag)):
            cause = f"no column has a usual name for {flag}"
            if trained:
                cause = f"there is no column {quoted(trained)}, which the model was trained on"
            raise self._error(cause, f"Pass one as {flag}.")
        # Until the input is chosen, a table's header is not refused for its other columns.
        asks = flags.context_column and flags.text_column
        context = self._usual(_CONTEXTS, flag, name) if asks else None
        return Columns(text_column=name, context_column=context)

    def of_a_task(self, flags: Columns) -> Columns | None:
        for name in flags.task_columns:
            if name not in self.present:
                raise self._error(f"there is no column {quoted(name)}", "Add it.")
        is_open = not (flags.are_named or flags.label_kind)
        wanted = flags.known_task_columns if is_open else [flags.task_columns]
        found = [names for names in wanted if names and set(names) <= set(self.present)]
        return Columns(task_columns=max(found, key=len)) if found else None

    def conversations(self, flags: Columns, has_conversation: bool) -> Columns | None:
        if flags.messages_column:
            return Columns(
                messages_column=self.named(flags.messages_column, "--messages_column"),
                completion_column=self.named(flags.completion_column, "--target_column"),
            )
        is_open = not (flags.are_named or flags.label_kind)
        name = self._usual(_MESSAGES, "--messages_column") if is_open else None
        # A "conversation" is as often the transcript of one, or its number.
        is_meant = name and (name != "conversation" or has_conversation)
        return Columns(messages_column=name) if is_meant else None

    def resolve(self, flags: Columns) -> Columns:
        prompt = self.named(flags.prompt_column, "--prompt_column")
        target = self.named(flags.target_column, "--target_column")
        text = self.named(flags.text_column, "--text_column")
        label = self.named(flags.label_column, "--label_column")
        if (prompt or target) and (text or label):
            raise UnclearColumnsError(
                f"the column flags describe two kinds of data. {_WAYS_TO_NAME}"
            )
        if (prompt and prompt == target) or (text and text == label):
            raise UnclearColumnsError(
                f"column {quoted(prompt or text or '')} is named as both what the "
                f"model reads and what it predicts. {_WAYS_TO_NAME}"
            )
        if prompt and target:
            context = None
            if flags.context_column:
                context = self._usual(_CONTEXTS, "--prompt_column", prompt, target)
            return Columns(prompt, target, context_column=context)
        if prompt or target:
            return self._pairs(prompt, target)
        if flags.label_columns:
            for name in flags.label_columns:
                self.named(name, "--label_columns")
            text = text or self._required(_TEXTS, "--text_column", None)
            kind = "multi_labelled"
            return Columns(text_column=text, label_kind=kind, label_columns=flags.label_columns)
        if flags.label_kind:
            return self._labelled(flags.label_kind, text, label)
        if not text and self._has_only_words() and (label or self._matches(_TAGS)):
            return self._labelled("tagged", None, label)
        if label:
            return self._labelled("labelled", text, label)
        return Columns(text_column=text) if text else self._detect()

    def _has_only_words(self) -> bool:
        """Beside a text, "tokens" is as often their number."""
        has_pairs = self._matches(_PROMPTS) and self._matches(_TARGETS)
        return bool(self._matches(_WORDS)) and not (has_pairs or self._matches(_TEXTS))

    def _labelled(self, kind: Kind, text: str | None, label: str | None) -> Columns:
        inputs, labels = LABEL_KINDS[kind]
        text = text or self._required(inputs, "--text_column", label)
        label = label or self._required(labels, "--label_column", text)
        label_kind = None if kind == "labelled" else kind
        return Columns(text_column=text, label_column=label, label_kind=label_kind)

    def _detect(self) -> Columns:
        has_pairs = self._matches(_PROMPTS) and self._matches(_TARGETS)
        has_labels = self._matches(_TEXTS) and self._matches(_LABELS)
        # Beside "text", a "target" is as often a class as it is a text to write.
        unclear_target = self._matches(_PROMPTS) + self._matches(_TARGETS) == ["text", "target"]
        if (has_pairs and has_labels) or unclear_target:
            raise self._error("the columns could be pairs or labelled text", _WAYS_TO_NAME)
        if has_pairs:
            return self._pairs(None, None)
        if not self._matches(_TEXTS):
            raise self._error("it is not clear which columns to train on", _WAYS_TO_NAME)
        return Columns(
            text_column=self._usual(_TEXTS, "--text_column"),
            label_column=self._usual(_LABELS, "--label_column"),
        )

    def _pairs(self, prompt: str | None, target: str | None) -> Columns:
        target = target or self._required(_TARGETS, "--target_column", prompt)
        if prompt:
            return Columns(prompt, target)
        prompt = self._required(_PROMPTS, "--prompt_column", target)
        context = self._usual(_CONTEXTS, "--prompt_column", prompt, target)
        return Columns(prompt, target, context_column=context)

    def named(self, name: str | None, flag: str) -> str | None:
        if name is None:
            return None
        if (key := column_key(name)) in self.present:
            return key
        nearest = difflib.get_close_matches(key, self.present, n=1, cutoff=0)
        hint = f" The nearest is {quoted(nearest[0])}." if nearest else ""
        raise self._error(f"there is no column {quoted(name)}", f"Pass one as {flag}.{hint}")

    def _matches(self, tiers: _Tiers, *taken: str | None) -> list[str]:
        free = [name for name in self.present if name not in taken]
        found = ([name for name in tier if name in free] for tier in tiers)
        return next(filter(None, found), [])

    def _usual(self, tiers: _Tiers, flag: str, *taken: str | None) -> str | None:
        matches = self._matches(tiers, *taken)
        if len(matches) > 1:
            either = " or ".join(map(quoted, matches))
            raise self._error(f"either {either} could be meant", f"Choose with {flag}.")
        return matches[0] if matches else None

    def _required(self, tiers: _Tiers, flag: str, taken: str | None) -> str:
        if name := self._usual(tiers, flag, taken):
            return name
        raise self._error(f"no column has a usual name for {flag}", f"Pass one as {flag}.")

    def _error(self, cause: str, remedy: str) -> UnclearColumnsError:
        names = ", ".join(map(quoted, self.present[:30])) or "none"
        more = f" and {len(self.present) - 30} more" if len(self.present) > 30 else ""
        return UnclearColumnsError(f"{cause}. Its columns are {names}{more}. {remedy}")
