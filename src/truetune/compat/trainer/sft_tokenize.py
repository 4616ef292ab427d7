"""Tokenises text and conversations as TRL's SFTTrainer does."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.compat.trainer.arguments import field_of
from truetune.compat.trainer.dataset_view import DatasetView, plain
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.lists import common_prefix_length
from truetune.data.tokenization.chat_template import TemplateMarkers, give_template, rendered_chat
from truetune.data.tokenization.token_store import TokenStore
from truetune.errors import InputError
from truetune.training.batching.record_rng import require_stateless, seeded_for_record
from truetune.training.terminal import Log

Encoded = tuple[list[int], list[bool]]  # It holds the ids, and which of them are supervised.

_ROLES = {"human": "user", "gpt": "assistant"}
_RECORDS_TRIED = 64  # They show whether reading a record draws random numbers.


@dataclass(frozen=True)
class SftTokenizer:
    tokenizer: Any
    arguments: Any
    formatting_func: Callable[[Any], Any] | None
    max_length: int
    secret: int | None = None  # In a private run, it seeds each record's random draws.

    def tokenize(self, rows: DatasetView, log: Log, user_column: str | None = None) -> TokenStore:
        users = rows.users(user_column) if user_column else None
        if self.secret is None:
            return self._store(rows, users, log)
        what = f"formatting_func, the chat template or the transform of {rows.name}"
        require_stateless(lambda record: self._read(rows, record), len(rows), what)
        store, public = self._store(rows, users, log), replace(self, secret=0)
        tried = range(min(len(rows), _RECORDS_TRIED))
        if all(self._seeded(rows, record) == public._seeded(rows, record) for record in tried):
            return store
        # A resumed run has another secret, and must still recognise its records.
        return replace(store, fingerprint=public._store(rows, users, lambda _: None).fingerprint)

    def _store(self, rows: DatasetView, users: NDArray[np.uint64] | None, log: Log) -> TokenStore:
        cut = 0

        def fitted() -> Iterator[TokenizedExample]:
            nonlocal cut
            for record, encoded in enumerate(self._encode_all(rows)):
                if example := self._truncated(encoded):
                    cut += example.truncated
                    yield example if users is None else replace(example, user=int(users[record]))
                elif rows.is_for_predict:
                    raise InputError(
                        f"{rows.name}[{record}] keeps no target, so it would get no prediction. "
                        "Raise max_length, or leave the record out."
                    )

        store = TokenStore.of(fitted())
        if not len(store):
            raise InputError(f"No record of {rows.name} keeps a target. Raise max_length.")
        counts = {f"cut to {self.max_length} tokens": cut}
        counts["left out for having no target"] = len(rows) - len(store)
        told = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        log(f"{rows.name}: {len(store):,} records{told}.")
        return store

    def _encode_all(self, rows: DatasetView) -> Iterator[Encoded]:
        """In a private run all must be of one kind, since the saved model says which it learnt."""
        records_of: dict[str, list[int]] = defaultdict(list)
        for record in range(len(rows)):
            kind, encoded = self._seeded(rows, record)
            records_of[kind].append(record)
            yield encoded
        if rows.is_private and len(records_of) > 1:
            odd, *_, usual = sorted(records_of, key=lambda kind: len(records_of[kind]))
            raise InputError(
                f"{rows.name}[{records_of[odd][0]}] holds {odd}, but {len(records_of[usual]):,} "
                f"other records hold {usual}. Give all records one form, or leave that one out."
            )

    def _seeded(self, rows: DatasetView, record: int) -> tuple[str, Encoded]:
        with nullcontext() if self.secret is None else seeded_for_record(self.secret, record):
            return self._read(rows, record)

    def _read(self, rows: DatasetView, record: int) -> tuple[str, Encoded]:
        """Gives the record's kind too. It is read alone, so that a transform cannot mix records."""
        row, place = rows.own(record), f"{rows.name}[{record}]"
        if any(row.get(name) is not None for name in ("image", "images")):
            raise InputError(
                f"{place} holds images. Pass a data_collator that makes the model's inputs, "
                'and dataset_kwargs={"skip_prepare_dataset": True}.'
            )
        if not is_conversation(row):
            return "text", self._encode(row, place)
        give_template(self.tokenizer)
        return "a conversation", self._encode(row, place)

    def _truncated(self, encoded: Encoded) -> TokenizedExample | None:
        ids, supervised = encoded
        keeps_end = field_of(self.arguments, "truncation_mode") == "keep_end"
        kept = slice(-self.max_length, None) if keeps_end else slice(self.max_length)
        pairs = zip(ids[kept][1:], supervised[kept][1:], strict=True)
        labels = [IGNORE_INDEX, *(token if counts else IGNORE_INDEX for token, counts in pairs)]
        count = len(labels) - labels.count(IGNORE_INDEX)
        is_cut = len(ids) > self.max_length
        return TokenizedExample.of(ids[kept], labels, count, is_cut) if count else None

    def _encode(self, row: Mapping[str, Any], place: str) -> Encoded:
        column = field_of(self.arguments, "dataset_text_field")
        if "input_ids" in row:
            return self._as_given(row, place)
        if self.formatting_func:
            return self._plain("", _text(self.formatting_func(row), "formatting_func", place))
        if "prompt" in row and "completion" in row:
            if isinstance(row["prompt"], list):
                answer = row["completion"]
                if isinstance(answer, str):
                    answer = [{"role": "assistant", "content": answer}]
                return self._chat(row["prompt"], answer, row, place)
            return self._plain(*(_text(row[k], f'"{k}"', place) for k in ("prompt", "completion")))
        if turns := row.get("messages") or row.get("conversations"):
            if isinstance(turns, str):
                raise InputError(
                    f"{place}: its conversation is one string, not a list of messages. Parse it "
                    "if it is JSON. If a chat template has rendered it, make it the column "
                    f'"{column}".'
                )
            return self._chat([], turns, row, place)
        if column not in row:
            raise InputError(
                f'{place} has no "{column}", "messages", or "prompt" and "completion". Its columns '
                f"are {', '.join(row)}. Set dataset_text_field, or pass formatting_func."
            )
        return self._plain("", _text(row[column], f'"{column}"', place))

    def _as_given(self, row: Mapping[str, Any], place: str) -> Encoded:
        ids = [int(token) for token in row["input_ids"]]
        masks = [row[name] for name in ("assistant_masks", "attention_mask") if name in row]
        is_asked = field_of(self.arguments, "completion_only_loss") or "completion" in row
        if "completion_mask" in row and self._masks_prompts and is_asked:
            masks.append(row["completion_mask"])
        if "labels" in row:
            masks = [[label != IGNORE_INDEX for label in row["labels"]]]
            pairs = zip(row["labels"], ids, strict=False)
            differ = (label not in (IGNORE_INDEX, token) for label, token in pairs)
            if len(masks[0]) != len(ids) or any(differ):
                raise InputError(f"{place}: the labels are not its tokens. Pass a data_collator.")
        supervised = [all(bits) for _, *bits in zip(ids, *masks, strict=True)]
        real = [k for k, bit in enumerate(row.get("attention_mask", [1] * len(ids))) if bit]
        return [ids[k] for k in real], [supervised[k] for k in real]

    @property
    def _masks_prompts(self) -> bool:
        return field_of(self.arguments, "completion_only_loss") is not False

    def _plain(self, prompt: str, completion: str) -> Encoded:
        if field_of(self.arguments, "assistant_only_loss"):
            raise InputError(
                "assistant_only_loss needs conversations, and the records are text. If a chat "
                'template has rendered them, pass the "messages" instead: Trainer applies it.'
            )
        if self.formatting_func and field_of(self.arguments, "completion_only_loss"):
            raise InputError(
                "completion_only_loss cannot tell the prompt in formatting_func's text."
            )
        stop = self.tokenizer.eos_token or ""
        # A chat template may have put a line break after the stop token.
        has_stop = completion.endswith(stop) or completion.rstrip().endswith(stop)
        text = prompt + completion + ("" if has_stop else stop)
        ids = self._ids(text)
        return ids, self._after(self._ids(prompt) if prompt else [], ids)

    def _ids(self, text: str) -> list[int]:
        """A text that spells out its start or stop token does not get another."""
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        start, stop = self.tokenizer.bos_token, self.tokenizer.eos_token
        if start and text.startswith(start) and ids[:2] == 2 * [self.tokenizer.bos_token_id]:
            ids = ids[1:]
        if stop and text.endswith(stop) and ids[-2:] == 2 * [self.tokenizer.eos_token_id]:
            ids = ids[:-1]
        return ids

    def _chat(self, prompt: Any, answer: Any, row: Mapping[str, Any], place: str) -> Encoded:
        tools = json.loads(tools) if isinstance(tools := row.get("tools"), str) else tools
        options = {"tools": plain(tools) or None, **plain(row.get("chat_template_kwargs") or {})}
        if not all(isinstance(turn, Mapping) for turn in (*prompt, *answer)):
            raise InputError(f'{place}: each message must be a dict with "role" and "content".')
        turns = [_turn(plain(turn)) for turn in (*prompt, *answer)]
        asked = (turn.get("content") for turn in turns if turn.get("role") in ("user", "system"))
        if any(isinstance(text, str) and self._markers.are_in(text) for text in asked):
            raise InputError(
                f"{place}: a message is already rendered by the chat template, which would be "
                "applied twice. Give its plain words, or pass the rendered conversation as "
                f'"{field_of(self.arguments, "dataset_text_field")}".'
            )
        if field_of(self.arguments, "assistant_only_loss"):
            ids, supervised = rendered_chat(self.tokenizer, turns, place, **options)
        else:
            ids = self._templated(turns, place, options)
            supervised = [True] * len(ids)
        if not prompt:
            return ids, supervised
        options["add_generation_prompt"] = True
        follows = self._after(self._templated(turns[: len(prompt)], place, options), ids)
        return ids, [first and second for first, second in zip(supervised, follows, strict=True)]

    @cached_property
    def _markers(self) -> TemplateMarkers:
        return TemplateMarkers.of(self.tokenizer)

    def _templated(self, turns: list[Any], place: str, options: dict[str, Any]) -> list[int]:
        try:
            return self.tokenizer.apply_chat_template(turns, return_dict=False, **options)
        except Exception as error:  # A template may raise anything.
            raise InputError(f"{place}: the model's chat template refuses it: {error}") from error

    def _after(self, prompt: list[int], ids: list[int]) -> list[bool]:
        """A token that straddles the prompt's end counts as the answer's."""
        shared = common_prefix_length(prompt, ids) if self._masks_prompts else 0
        return [place >= shared for place in range(len(ids))]


def is_conversation(row: Mapping[str, Any]) -> bool:
    return any(isinstance(row.get(name), list) for name in ("messages", "conversations", "prompt"))


def _turn(turn: Mapping[str, Any]) -> dict[str, Any]:
    if "from" in turn:  # ShareGPT
        return {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
    # A list that was made from a table gives every turn the keys that any turn has.
    return {key: value for key, value in turn.items() if value is not None or key == "content"}


def _text(value: Any, what: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {what} must give one string, not {type(value).__name__}.")
    return value
