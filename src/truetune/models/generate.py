"""Put prompts to a saved model, in exactly the format that it was trained on."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from truetune.data.chats import ChatLayout
from truetune.data.tokens import encode_prompt
from truetune.errors import InputError
from truetune.models.export import Usage
from truetune.models.load import (
    choose_device,
    position_limit,
)
from truetune.models.losses import TaskLosses
from truetune.models.saved import Saved
from truetune.settings.generate import GenerateSettings


@dataclass(frozen=True)
class SavedModel:
    model: Any
    tokenizer: PreTrainedTokenizerBase
    usage: Usage

    @classmethod
    def load(cls, name: str, use_cpu: bool = False) -> "SavedModel":
        """A folder that training wrote, adapters included, or any model that transformers loads."""
        saved = Saved.read(name)
        return cls(saved.model.to(choose_device(use_cpu)), saved.tokenizer, saved.usage)

    def cuts(self, prompt: str) -> bool:
        return len(self._encode(prompt, sys.maxsize)) > len(self._encode(prompt))

    @torch.no_grad()
    def classify(self, text: str) -> tuple[str, float]:
        """The likeliest label, and its probability."""
        logits = TaskLosses("classification").logits(self.model, self._inputs(text))
        probability, index = logits[0].softmax(0).max(0)
        return self.model.config.id2label[int(index)], float(probability)

    @torch.no_grad()
    def write(self, prompt: str, settings: GenerateSettings) -> str:
        """What the model writes after the prompt, or in answer to it."""
        inputs = self._inputs(prompt)
        given = inputs["input_ids"].size(1) if self.usage.task == "causal_lm" else 1
        room = (position_limit(self.model, self.model.config) or sys.maxsize) - given
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p, "top_k": 0}
        written = self.model.generate(
            **inputs,
            max_new_tokens=max(1, min(settings.max_new_tokens, room)),
            num_beams=settings.num_beams,
            do_sample=settings.do_sample,
            **(sampling if settings.do_sample else {}),
        )
        return str(self.tokenizer.decode(written[0, given:], skip_special_tokens=True))

    def _encode(self, prompt: str, max_length: int | None = None) -> list[int]:
        usage, plain = self.usage, self.usage.kind == "text"
        length = max_length or usage.max_length
        if usage.kind == "chat":
            return ChatLayout(self.tokenizer, length).prompt_ids(prompt)
        return encode_prompt(prompt, self.tokenizer, usage.task, length, plain_text=plain)

    def _inputs(self, prompt: str) -> dict[str, Tensor]:
        if not (encoded := self._encode(prompt)):
            raise InputError("The prompt makes no tokens. Give --prompt some text.")
        ids = torch.tensor([encoded], device=self.model.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
