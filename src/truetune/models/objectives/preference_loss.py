"""DPO's loss for each pair, from the model's log-probabilities and the reference model's."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend.batch import Batch
from truetune.data.example import IGNORE_INDEX
from truetune.models.objectives.task_loss import TaskLosses
from truetune.tasks.preference import REF_LOG_PROBS

BETA = 0.1


@dataclass(frozen=True, eq=False)
class PreferenceLosses(TaskLosses):
    """A batch's tensors are [pairs, 2, tokens], and it holds the reference's log-probabilities."""

    beta: float = BETA

    @classmethod
    def of(cls, of_sequences: TaskLosses, beta: float | None) -> "PreferenceLosses":
        return cls(**vars(of_sequences), beta=beta or BETA)

    def without_balancing(self, model: nn.Module, batch: Batch) -> Tensor:
        return -F.logsigmoid(self._margins(model, batch))

    def scores(
        self, model: nn.Module, batch: Batch, keeps_logits: bool = False
    ) -> dict[str, Tensor]:
        """A tie counts as half right."""
        margins = self._margins(model, batch)
        accuracy = (margins.round(decimals=4).sign() + 1) / 2
        return {"loss": -F.logsigmoid(margins), "accuracy": accuracy, "margin": margins}

    def log_probs(self, model: nn.Module, batch: Batch) -> Tensor:
        """[pairs, 2], of the tokens from the first in which the two answers differ.

        Earlier ones would add the same to both, and their gradients would cancel.
        """
        ids, labels = batch["input_ids"], batch["labels"]
        differs = (ids[:, :1] != ids[:, 1:]) | (labels[:, :1] != labels[:, 1:])
        labels = labels.masked_fill(differs.cumsum(-1) == 0, IGNORE_INDEX)
        pairs = {"input_ids": ids, "attention_mask": batch["attention_mask"], "labels": labels}
        sequences = {name: each.flatten(0, 1) for name, each in pairs.items()}
        counts = (self.task.targets(sequences) != IGNORE_INDEX).sum(1)
        return -(super().without_balancing(model, sequences) * counts).view(-1, 2)

    def _margins(self, model: nn.Module, batch: Batch) -> Tensor:
        rewards = self.beta * (self.log_probs(model, batch) - batch[REF_LOG_PROBS])
        return rewards[:, 0] - rewards[:, 1]
