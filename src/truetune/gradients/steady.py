"""A mode in which random operators give constants, so that two runs can be compared.

Unlike `model.eval()`, it leaves on whatever else a model does only in training.
"""

from typing import Any

import torch
from torch import Tensor

from truetune.gradients import internals
from truetune.gradients.calls import Call

_FILLS = {
    f"aten.{name}"
    for name in (
        *("rand", "rand_like", "randn", "randn_like"),
        *("normal_", "exponential_", "log_normal_", "cauchy_"),
    )
}


class WithoutRandomness(internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            not isinstance(op, internals.OpOverload)
            or torch.Tag.nondeterministic_seeded not in op.tags
        ):
            return op(*args, **kwargs or {})
        with internals.without_function_modes():
            return _steady(Call(op, args, kwargs or {}))


def _steady(call: Call) -> Any:
    family = str(call.op.overloadpacket)
    if call.get("dropout_p"):
        return call.run(dropout_p=0.0)
    if family == "aten.native_dropout" and (call["train"] is False or call["p"] == 1):
        return call.run()
    if family == "aten.rrelu_with_noise":
        slope = (call["lower"] + call["upper"]) / 2
        return call.run(lower=slope, upper=slope)
    result = call.run()
    if family == "aten.native_dropout":
        return call["input"] / (1 - call["p"]), result[1].fill_(True)
    if family in ("aten.bernoulli", "aten.bernoulli_"):
        return _expected_draw(result, call["p"] if call.get("p") is not None else call["self"])
    if family in _FILLS:
        return result.fill_(0.5)
    if family == "aten.uniform_":
        return result.fill_((call["from"] + call["to"]) / 2)
    if family == "aten.normal":
        return result.fill_(0.5).mul_(call["std"]).add_(call["mean"])
    if family in ("aten.randint", "aten.randint_like", "aten.random_"):
        return result.fill_(call.get("low") or call.get("from") or 0)
    if family in ("aten.poisson", "aten._standard_gamma"):
        return result.copy_(call["self"])
    if family == "aten._sample_dirichlet":
        return result.copy_(call["self"] / call["self"].sum(-1, keepdim=True))
    if family == "aten.multinomial":
        count = 1 if call["replacement"] else call["num_samples"]
        return result.copy_(call["self"].topk(count).indices)
    if family == "aten.randperm":
        return result.copy_(torch.arange(len(result)).flip(0))
    return result


def _expected_draw(draw: Tensor, chance: Tensor | float) -> Tensor:
    """The chance itself, which dropout's rescaling turns into 1; or else the likelier outcome."""
    mean = torch.as_tensor(chance, dtype=torch.float64).expand(draw.shape)
    return draw.copy_(mean if draw.is_floating_point() else mean >= 0.5)
