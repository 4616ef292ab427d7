"""Holds a conversation with a model, in its chat template."""

import sys

from truetune.data.reading.examples import Example
from truetune.data.reading.messages import Turn
from truetune.data.tokenization.chat_template import ChatFormat
from truetune.errors import InputError
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import GenerationOptions, generate
from truetune.models.objectives.task_loss import ComputeContext


class Conversation:
    def __init__(self, saved: LoadedModel, name: str, system: str | None) -> None:
        if not (saved.task_info.task.is_causal and saved.tokenizer.chat_template):
            raise InputError(
                f"{name} has no chat template, so it cannot hold a conversation. Train it on "
                "conversations, or leave out --chat."
            )
        self._saved, self._format = saved, ChatFormat(saved.tokenizer, sys.maxsize)
        self._system = [Turn("system", system)] if system else []
        self._turns: list[Turn] = []
        self.is_cut = False  # The model no longer sees all of it.

    def answer(self, text: str, options: GenerationOptions, computing: ComputeContext) -> str:
        """Raises BadRecordError for a turn that the template refuses, and then forgets it.

        The oldest exchanges give way to the new one, and the system turn stays.
        """
        turns, most = [*self._turns, Turn("user", text)], self._saved.task_info.max_length
        room = max(most - options.max_new_tokens, most // 2)
        while len(ids := self._ids(turns)) > room and len(turns) > 1:
            turns, self.is_cut = turns[2:], True
        self.is_cut |= len(ids) > most
        (answer,) = generate(self._saved, [ids[-most:]], options, computing)
        self._turns = [*turns, Turn("assistant", answer.text)]
        return answer.text

    def _ids(self, turns: list[Turn]) -> list[int]:
        return self._format.ids_before_answer(Example("", "", "", (*self._system, *turns)))
