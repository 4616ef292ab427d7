"""Take the output layer out of a model's forward pass, so that the loss can apply it sparingly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from truetune.gradients.token_losses import token_losses


@dataclass(frozen=True)
class Head:
    """What the model does between its last hidden state and its logits."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def guessed(cls, model: Any) -> "Head | None":
        """From the config. It must be tried before it is trusted."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if type(layer) is not nn.Linear:
            return None
        scale = (getattr(config, "logit_scale", 1) or 1) / (
            getattr(config, "logits_scaling", 1) or 1
        )
        if scale != 1 and layer.bias is not None:
            return None
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def losses(self, model: Any, forward: Callable[[], object], labels: Tensor) -> Tensor:
        """[examples, positions]. `forward` runs the model, whose output layer is given no token."""
        layer, states = model.get_output_embeddings(), []

        def take(_: nn.Module, given: tuple[Tensor]) -> Tensor:
            states.append(given[0])
            return given[0].detach()[:, :0]

        with layer.register_forward_pre_hook(take):
            forward()
        (hidden,), bias = states, layer.bias
        if bias is None and hasattr(model, "final_logits_bias"):  # BART and its kin
            bias = model.final_logits_bias[0]
        hidden = hidden if self.scale == 1 else hidden * self.scale
        return token_losses(hidden, layer.weight, bias, labels, self.cap)
