"""Walks the autograd graph behind a loss, so that no gradient reaches a weight unclipped."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from truetune.errors import PrivacyError

STRAY_BACKWARD = (
    "The code that computes the loss calls backward() itself, and that gradient would "
    "not be clipped. Return the losses instead."
)


@contextmanager
def intercepting_gradients(
    weights: Mapping[str, Tensor], take: Callable[[str, tuple[Tensor | None, ...]], tuple[None]]
) -> Iterator[set[Any]]:
    """Autograd gives each weight's gradient to `take` in here, and adds nothing to its `.grad`.

    The result holds the weights' nodes. If they were freed, autograd would make unhooked ones.
    """
    nodes = {name: get_gradient_edge(weight).node for name, weight in weights.items()}
    with ExitStack() as hooks:
        for name, node in nodes.items():
            hooks.enter_context(node.register_prehook(partial(take, name)))
        yield set(nodes.values())


def nodes_behind(losses: Tensor) -> set[Any]:
    waiting: list[Any] = [get_gradient_edge(losses).node]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen


def other_leaves(losses: Tensor, known: Set[Any]) -> list[Any]:
    """Returns the leaves' nodes that are not `known`. Raises PrivacyError for a parameter."""
    leaves = [node for node in nodes_behind(losses) - known if hasattr(node, "variable")]
    for node in leaves:
        if isinstance(node.variable, nn.Parameter):
            raise PrivacyError(
                f"The loss depends on a trainable parameter of shape "
                f"{tuple(node.variable.shape)} that is not part of the model, so its gradient "
                "would not be clipped. Make it an attribute of the model, or freeze it."
            )
    return leaves
