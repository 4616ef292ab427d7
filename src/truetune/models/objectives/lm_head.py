"""Takes the output layer out of a model's forward pass, so that the loss can apply it sparingly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.gradients.fused.cross_entropy import plain_token_losses, token_losses
from truetune.gradients.fused.forward_override import is_unpatched


def has_plain_output_layer(model: Any) -> bool:
    """This is asked for every pass, as a script may add an adapter or a hook at any time."""
    layer = model.get_output_embeddings()
    is_linear = type(layer) is nn.Linear and is_unpatched(layer)
    return is_linear and not torch_private.has_hooks_on_its_output(layer)


@dataclass(frozen=True)
class Head:
    """What the model does between its last hidden state and its logits."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def guessed(cls, model: Any) -> "Head | None":
        """Guesses from the config. The result must be tried before it is trusted."""
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if not has_plain_output_layer(model):
            return None
        scale = getattr(config, "logit_scale", 1) or 1
        scale /= getattr(config, "logits_scaling", 1) or 1
        if scale != 1 and layer.bias is not None:
            return None
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def is_all_that_follows(self, model: Any, forward: Callable[[], Tensor]) -> bool:
        """Whether dummy outputs of the layer become the logits that this head makes of them.

        They are fp32 and have no graph, so neither autocast's rounding hides a difference, nor a
        trained weight that has no effect yet.
        """
        layer, expected = model.get_output_embeddings(), []

        def replace_output(_: nn.Module, __: object, real: Tensor) -> Tensor:
            small_and_large = torch.linspace(-5, 5, real.numel(), device=real.device) ** 3
            dummy, bias = small_and_large.view(real.shape), _bias_of(model)
            logits = dummy * self.scale + (0 if bias is None or bias is layer.bias else bias)
            expected.append((logits / self.cap).tanh() * self.cap if self.cap else logits)
            return dummy

        saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _)
        with layer.register_forward_hook(replace_output), torch.enable_grad(), saving_nothing:
            found = forward()
        if found.requires_grad or [found.shape] != [each.shape for each in expected]:
            return False
        return torch.allclose(found.to(expected[0]), expected[0], rtol=1e-5, atol=1e-5)

    def losses(
        self, model: Any, forward: Callable[[], object], labels: Tensor, fused: bool = True
    ) -> Tensor:
        """[examples, positions]. `forward` runs the model, whose output layer is given no token."""
        layer, states = model.get_output_embeddings(), []

        def take(_: nn.Module, given: tuple[Tensor]) -> Tensor:
            states.append(given[0])
            return given[0].detach()[:, :0]

        with layer.register_forward_pre_hook(take):
            forward()
        (hidden,) = states
        hidden = hidden if self.scale == 1 else hidden * self.scale
        # A subclass, such as a quantised weight, may support nothing but its layer's own call.
        is_plain = type(layer.weight) in (nn.Parameter, Tensor) or torch_private.is_simulating()
        losses_of = token_losses if fused and is_plain else plain_token_losses
        return losses_of(hidden, layer.weight, _bias_of(model), labels, self.cap)


def _bias_of(model: Any) -> Tensor | None:
    bias = model.get_output_embeddings().bias
    is_apart = bias is None and hasattr(model, "final_logits_bias")  # BART and its kin
    return model.final_logits_bias[0] if is_apart else bias
