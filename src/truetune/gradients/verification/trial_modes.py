"""Takes randomness and coarse rounding out of a trial, so that two passes can be compared."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import full_precision, ieee_fp32
from truetune.gradients.fallback_reason import is_called_from
from truetune.gradients.tracing.op_call import Call, op_info, overloads

_FILLS = {
    f"aten.{name}"
    for name in (
        *("rand", "rand_like", "randn", "randn_like"),
        *("normal_", "exponential_", "log_normal_", "cauchy_"),
    )
}
_CUDNN_RECURRENT = frozenset(overloads("_cudnn_rnn _cudnn_rnn_backward"))
_MAY_USE_TF32 = _CUDNN_RECURRENT | frozenset(
    overloads("mm addmm addmm_ bmm baddbmm baddbmm_ convolution convolution_backward")
)
HALF_DTYPES = (torch.float16, torch.bfloat16)


class WithoutRandomness(torch_private.TorchDispatchMode):
    """Makes random operators give constants.

    Unlike `model.eval()`, it leaves on whatever else a model does only in training. It also turns
    off TF32, whose rounding changes with the batch size by more than a comparison allows.
    """

    supports_higher_order_operators = True
    used_half_precision = False  # which calls for a wider tolerance

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(op, args, kwargs)
        if isinstance(result, Tensor) and not self.used_half_precision:
            with torch_private.without_function_modes():
                self.used_half_precision = result.dtype in HALF_DTYPES
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, torch_private.OpOverload):
            return op(*args, **kwargs or {})
        with _without_tf32() if op_info(op).name in _MAY_USE_TF32 else nullcontext():
            if torch.Tag.nondeterministic_seeded not in op.tags and not _dropout_argument(op):
                return op(*args, **kwargs or {})
            with torch_private.without_function_modes():
                return _without_randomness(Call(op, args, kwargs or {}))


def _without_tf32() -> AbstractContextManager[None]:
    """Use it for one operator only: torch's older `allow_tf32` cannot be read in here."""
    backends: Any = torch.backends
    return ieee_fp32(backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)


def _dropout_argument(op: torch_private.OpOverload) -> dict[str, float]:
    """Returns the argument that turns off an operator's own dropout.

    Backward operators need it too. They carry no tag, and autograd hands them the rate that the
    model asked for, not the one that the forward operator ran with.
    """
    info = op_info(op)
    if "dropout_p" in info.names:
        return {"dropout_p": 0.0}
    if info.name in _CUDNN_RECURRENT:
        return {"dropout": 0.0}
    return {"scale": 1.0} if info.name == "aten.native_dropout_backward.default" else {}


def _without_randomness(call: Call) -> Any:
    family = str(call.op.overloadpacket)
    if turned_off := _dropout_argument(call.op):
        return call.run(**turned_off)
    if family == "aten.native_dropout" and (call["train"] is False or call["p"] == 1):
        return call.op(*call.args, **call.kwargs)
    if family == "aten.rrelu_with_noise":
        slope = (call["lower"] + call["upper"]) / 2
        return call.run(lower=slope, upper=slope)
    result = call.op(*call.args, **call.kwargs)
    if family == "aten.native_dropout":
        return result[0].copy_(call["input"]), result[1].fill_(True)
    if family in ("aten.bernoulli", "aten.bernoulli_"):
        # This gives the chance, which dropout's rescaling turns into 1, or the likelier outcome.
        chance = call["p"] if call.get("p") is not None else call["self"]
        mean = torch.as_tensor(chance, dtype=torch.float64).expand(result.shape)
        return result.copy_(mean if result.is_floating_point() else mean >= 0.5)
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


@contextmanager
def in_fp32(device: torch.device) -> Iterator[None]:
    """The model computes in fp32 in here, and without randomness."""
    with full_precision(device), _Upcasting(), WithoutRandomness():  # which also turns TF32 off
        yield


class _Upcasting(torch_private.TorchDispatchMode):
    """Converts an operator's operands as it runs, so that no fp32 copy of the model is held."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        computes = isinstance(op, torch_private.OpOverload) and not op_info(op).is_view
        if computes and not op_info(op).written and not is_called_from("torch.distributed.fsdp."):
            args = torch_private.tree_map_only(Tensor, _upcast, args)
            kwargs = torch_private.tree_map_only(Tensor, _upcast, kwargs)
            # Autograd itself casts the gradient of a weight that is held in half precision.
            is_backward = torch_private.running_backward_node() and not torch.is_grad_enabled()
            if kwargs.get("dtype") in HALF_DTYPES and not is_backward:
                kwargs["dtype"] = torch.float32
        return op(*args, **kwargs)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor
