"""Wraps every private torch API that the engine uses, so that an upgrade has one file to check.

Those that a pass needs are looked up on import: inside one, an error would pass for the model's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from truetune.backend.versions import private_torch_apis

with private_torch_apis():
    from torch._C import (
        _are_functorch_transforms_active,
        _current_autograd_node,
        _dispatch_has_kernel,
        _dispatch_has_kernel_for_dispatch_key,
        _get_dispatch_stack_at,
        _get_fp32_precision_getter,
        _len_torch_dispatch_stack,
    )
    from torch._ops import OpOverload
    from torch.autograd import forward_ad
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import (
        TorchDispatchMode,
        _get_current_dispatch_mode_stack,
        _pop_mode,
        _push_mode,
    )
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

    without_function_modes = torch._C.DisableTorchFunction
    without_subclass_functions = torch._C.DisableTorchFunctionSubclass
    without_any_dispatch = torch._C._DisableTorchDispatch
    function_modes = _get_current_function_mode_stack
    dispatch_modes = _get_current_dispatch_mode_stack
    no_torch_function: Any = torch._C._disabled_torch_function_impl
    _is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    _unwrap = torch._C._functorch.get_unwrapped
    _COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
    # torch's own test also counts a table that a removed hook stays in.
    _GLOBAL_HOOKS = attrgetter(
        *(
            f"_global_{way}_{kind}"
            for way in ("forward", "backward")
            for kind in ("hooks", "pre_hooks")
        )
    )(torch.nn.modules.module)
    add_each = torch._foreach_add_
    _below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
    _saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _SWITCHES = attrgetter(
        *("get_default_dtype", "is_autocast_cache_enabled", "_C._get_deterministic_algorithms"),
        *("_C._get_mkldnn_enabled", "_C._get_cudnn_enabled", "_C._get_sdp_priority_order"),
        *(f"_C._get_{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "cudnn", "math")),
    )(torch)

    # These are read from the user's objects later, so try them on some of our own.
    attrgetter("_version", "_is_view", "_backward_hooks", "_make_wrapper_subclass")(Tensor)
    attrgetter("_schema", "_op", "_op_dk")(torch.ops.aten.mm.default)
    attrgetter("_parameters", "_buffers", "_modules")(torch.nn.Module())
    attrgetter("_forward_pre_hooks")(torch.nn.Module())
    attrgetter("_current_level")(forward_ad)
    attrgetter("_forward_hooks", "_backward_hooks", "_backward_pre_hooks")(torch.nn.Module())

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]


class BottomMode(TorchDispatchMode):
    """Such a mode sees all that reaches the device, so nothing steps out of it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the guard against it costs as much as the mode


class SimulatedDeviceMode(BottomMode):
    """Such a mode stands in for the device."""


@contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """Torch's own `_disable_current_modes` runs four imports each time."""
    modes = [_pop_mode() for _ in range(_len_torch_dispatch_stack())]
    while modes and isinstance(modes[-1], BottomMode):
        _push_mode(modes.pop())
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def innermost_dispatch_mode() -> Any:
    count = _len_torch_dispatch_stack()
    return _get_dispatch_stack_at(count - 1) if count else None


@contextmanager
def without_innermost_dispatch_mode() -> Iterator[None]:
    mode = _pop_mode()
    try:
        yield
    finally:
        _push_mode(mode)


@contextmanager
def below_autograd(device: torch.device) -> Iterator[None]:
    """Operators go straight to their kernels in here, as they do inside a dispatch mode."""
    # Some kernels keep what their backward pass needs only if gradients are on.
    with (
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        _below_autograd(),
        without_function_modes(),
    ):
        yield


def is_watched() -> bool:
    """Tells whether a mode, a hook or a transform expects to see the model's own code run."""
    # The mode that `torch.set_default_device` leaves on is one of the `switches`.
    has_modes = _len_torch_dispatch_stack() or any(
        type(m) is not DeviceContext for m in function_modes()
    )
    has_hooks = any(_GLOBAL_HOOKS) or _saved_tensors_hooks(False) or torch.is_anomaly_enabled()
    return bool(has_modes or has_hooks or is_transforming())


def switches() -> list[object]:
    """Returns torch's global settings that choose the operators of a pass."""
    found = [read() for read in _SWITCHES]
    for device in ("cpu", "cuda"):
        found += torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    return [
        *found,
        has_reduced_matmul_precision(),
        *(mode.device for mode in function_modes() if type(mode) is DeviceContext),
    ]


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def hooks_of(tensor: Tensor) -> object:
    return tensor._backward_hooks


def redispatch(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one of torch's Python functions, without handing this call to a function mode again."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, types, args, kwargs)
    # torch 2.11 lacks it, so this runs a copy of the function whose own check finds no mode.
    checks = (name for name in func.__code__.co_names if name.startswith("has_torch_function"))
    scope = func.__globals__ | dict.fromkeys(checks, lambda *_: False)
    unchecked = FunctionType(func.__code__, scope, None, func.__defaults__, func.__closure__)
    unchecked.__kwdefaults__ = func.__kwdefaults__
    return unchecked(*args, **kwargs)


def is_transforming() -> bool:
    """Tells whether a compiler, `torch.func` or forward differentiation is at work on the model."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def tensors_in(values: Any) -> list[Tensor]:
    """Finds tensors however deeply they are nested in lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_simulating() -> bool:
    return any(isinstance(mode, SimulatedDeviceMode) for mode in dispatch_modes())


def schema_arguments(op: OpOverload) -> list[Any]:
    return list(op._schema.arguments)


def tensor_without_data(cls: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


# Only `plan` needs the next three, so a torch without them can still train.
@private_torch_apis()
def strided_without_data(
    cls: type, shape: Any, strides: Any, offset: int, dtype: torch.dtype, sharing: Tensor | None
) -> Any:
    cpu = torch.device("cpu")
    tensor: Any = Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, dtype=dtype, device=cpu
    )
    if sharing is not None:
        torch._functionalize_unsafe_set(tensor, sharing)
    return tensor


@private_torch_apis()
def is_working_out_shapes() -> bool:
    """Tells whether torch's own fake tensors are in use."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@private_torch_apis()
def finished_collective() -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def version_of(tensor: Tensor) -> int:
    """Returns a count of the writes to `tensor` and its views."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def running_backward_node() -> Any:
    return _current_autograd_node()


def unwrapped(tensor: Tensor) -> Tensor:
    """Returns the real tensor behind one that `vmap` or `torch.func` hands to Python."""
    while _is_wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def is_only_composite(op: OpOverload) -> bool:
    """Tells whether `op` only calls other operators, which autograd normally resolves it into."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    if not _dispatch_has_kernel(op.name()):
        return False
    composite, *own = (_dispatch_has_kernel_for_dispatch_key(op.name(), k) for k in keys)
    return composite and not any(own)


def decomposed(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def writes_arguments(op: OpOverload) -> bool:
    return op._schema.is_mutable


def returned_types(op: OpOverload) -> list[str]:
    return [str(result.type) for result in op._schema.returns]


def registries(module: torch.nn.Module) -> tuple[Any, Any, Any]:
    """Returns the tables that really hold the module's parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def entry_point(op: OpOverload) -> Any:
    """Returns what calling `op` calls, without the Python frame in between."""
    return op._op if type(op) is OpOverload else op


def has_reduced_matmul_precision() -> bool:
    """Tells whether fp32 products use TF32 or bf16, more quickly than `torch.backends` does."""
    read = _get_fp32_precision_getter
    return not {read("cuda", "matmul"), read("mkldnn", "matmul")}.isdisjoint(("tf32", "bf16"))


def has_hooks_on_its_output(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    is_watched = module._forward_pre_hooks or any(_GLOBAL_HOOKS)
    return bool(is_watched) or has_hooks_on_its_output(module)
