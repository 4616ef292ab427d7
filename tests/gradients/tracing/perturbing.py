"""Test an taint rule by changing one example and seeing which output elements move.

A program is a function of tensors. Running it forward and backward records operator calls, and a
second run on other values gives each call valid values to perturb with.
"""

import inspect
import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, rows
from truetune.gradients.tracing.traced_pass import TracedPass

SIZE = 4  # of the batch and of every other axis, so that a wrong axis cannot hide
WHOLE = "whole"  # in place of an axis: one example owns the operand
MOST_JOINT_LAYOUTS = 50

# A parameter's name gives its kind and rank: x3 is a batch of floats with three axes.
DRAWS = {
    "xyz": torch.randn,
    "p": lambda shape: torch.rand(shape) * 0.8 + 0.1,
    "i": lambda shape: torch.randint(SIZE, shape),
    "m": lambda shape: torch.rand(shape) < 0.5,
    "wvb": torch.randn,
    "k": lambda shape: torch.randint(SIZE, shape),
}
SHARED = "wvbk"  # the same for all examples


def inputs_of(program, seed):
    torch.manual_seed(seed)
    draws = {letter: draw for letters, draw in DRAWS.items() for letter in letters}
    names = inspect.signature(program).parameters
    return {name: draws[name[0]]((SIZE,) * int(name[1])) for name in names}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def forward_and_backward(program, inputs, own=lambda tensor: tensor):
    """The outputs and the examples' gradients. `own` is applied to all that enters as data."""
    data = {name: own(tensor) for name, tensor in inputs.items() if name[0] not in SHARED}
    floats = [tensor.requires_grad_() for tensor in data.values() if tensor.is_floating_point()]
    outputs = tensors_in(program(**inputs | data))
    ends = [output for output in outputs if output.requires_grad]
    seeds = [torch.randn_like(output) * output.detach() for output in ends]
    with torch._C.DisableTorchFunction():  # grad() reads the shapes of what it is given
        gradients = torch.autograd.grad(ends, floats, seeds, allow_unused=True) if ends else ()
    return outputs + tensors_in(gradients)


@dataclass
class Recorded:
    op: object
    leaves: list
    structure: object
    other_values: list = None

    def run(self, leaves):
        args, kwargs = tree_unflatten(leaves, self.structure)
        torch.default_generator.manual_seed(0)
        return tensors_in(self.op(*args, **kwargs))

    @property
    def signature(self):
        return str(self.op), str([getattr(leaf, "shape", leaf) for leaf in self.leaves])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        leaves, structure = tree_flatten((args, kwargs or {}))
        self.calls.append(Recorded(op, copied(leaves), structure))
        return op(*args, **kwargs or {})


def copied(leaves):
    return [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


@cache
def calls_of(program):
    runs = []
    for seed in (0, 1):
        inputs = inputs_of(program, seed)
        with Recorder() as recorder:
            forward_and_backward(program, inputs)
        runs.append(recorder.calls)
    for call, other in zip(*runs, strict=True):
        call.other_values = other.leaves
    return runs[0]


def new_pass():
    model = nn.Identity()
    return TracedPass(model, SIZE, ModelState(model), FUSED_KERNELS)


def marks_in_the_ordinary_layout(program):
    inputs = inputs_of(program, 0)
    with new_pass() as current:
        results = forward_and_backward(program, inputs, current.own)
    return [current.trace.taint_store.read(result) for result in results]


def layouts_of(call):
    """Each axis of each operand in turn, then several operands at once: {leaf number: axis}."""
    choices = {
        number: [axis for axis, size in enumerate(leaf.shape) if size > 1]
        for number, leaf in enumerate(call.leaves)
        if isinstance(leaf, torch.Tensor) and leaf.numel()
    }
    layouts = [{number: axis} for number, axes in choices.items() for axis in [*axes, WHOLE]]
    if math.prod(len(axes) + 1 for axes in choices.values()) <= MOST_JOINT_LAYOUTS:
        joint = itertools.product(*([None, *axes] for axes in choices.values()))
    else:
        joint = [[axis if axis in axes else None for axes in choices.values()] for axis in (0, 1)]
    for axes in joint:
        layout = {n: axis for n, axis in zip(choices, axes, strict=True) if axis is not None}
        layouts += [layout] if len(layout) > 1 else []
    return layouts


def taint_for(tensor, axis):
    if axis == WHOLE:
        return rows(None, [1])
    return rows(axis, np.arange(tensor.shape[axis]) * SIZE // tensor.shape[axis])


def owner_of_each_element(tensor, taint):
    if taint is None or taint.axis is None:
        return torch.full(tensor.shape, NO_OWNER if taint is None else int(taint.owners[0]))
    trailing = [1] * (tensor.ndim - 1 - taint.axis)
    return torch.tensor(taint.owners).view(-1, *trailing).expand(tensor.shape)


def traced(call, leaves, layout):
    """Each output with its taint; nothing if the trace gave up."""
    current, leaves = new_pass(), copied(leaves)
    for number, axis in layout.items():
        current.trace.taint_store.assign(leaves[number], taint_for(leaves[number], axis))
    with current:
        outputs = call.run(leaves)
    if current.reason is not None or current.trace.first_read is not None:
        return []
    return [(output, current.trace.taint_store.read(output)) for output in outputs]


def perturbations(call, layout):
    """(example, leaves) with that example's part of one operand changed."""
    for number, axis in layout.items():
        tensor, other = call.leaves[number], call.other_values[number]
        other = other if other.shape == tensor.shape else tensor.roll(1)
        owners = owner_of_each_element(tensor, taint_for(tensor, axis))
        for example in owners.unique().tolist():
            leaves = list(call.leaves)
            # The same strides, since they decide the order of rounding and of random draws.
            leaves[number] = tensor.clone().copy_(torch.where(owners == example, other, tensor))
            yield example, leaves


def moved(before, after):
    return (before != after) & ~(before.isnan() & after.isnan())


def others_moved(example, before, taint, after, later_mark):
    """Where indices are data, a changed example may take over elements that were nobody's."""
    if isinstance(later_mark, Mixed):
        return False
    owners = owner_of_each_element(before, taint)
    later = owner_of_each_element(after, later_mark)
    if before.shape != after.shape or (isinstance(taint, PerExample) and taint.selected):
        ours, theirs = before[owners != example], after[later != example]
        return ours.shape != theirs.shape or moved(ours, theirs).any()
    is_own = (owners == example) & ((later == example) | (later == NO_OWNER))
    return (moved(before, after) & ~is_own & ~((owners == NO_OWNER) & (later == example))).any()


def faults_of(call):
    """Where an example moved an element that the taint gives to another example or to nobody."""
    for layout in layouts_of(call):
        found = traced(call, call.leaves, layout)
        claims = [(k, *pair) for k, pair in enumerate(found) if not isinstance(pair[1], Mixed)]
        for example, leaves in perturbations(call, layout) if claims else ():
            try:
                outputs = call.run(copied(leaves))
            except RuntimeError:  # a changed mask can leave too few values to write
                continue
            for k, before, taint in claims:
                fits = before.shape == outputs[k].shape
                if fits and not others_moved(example, before, taint, outputs[k], taint):
                    continue
                again = traced(call, leaves, layout)
                if again and others_moved(example, before, taint, *again[k]):
                    yield f"{call.op} on {layout}: example {example} moves output {k}, {taint}"
