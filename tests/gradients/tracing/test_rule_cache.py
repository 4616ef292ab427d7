"""Taints are reused only for a call that the rules would have tainted alike."""

import pytest
import torch
from torch.utils._pytree import tree_map_only, tree_unflatten

from tests.gradients.tracing.perturbing import (
    SIZE,
    calls_of,
    copied,
    layouts_of,
    new_pass,
    taint_for,
    tensors_in,
    traced,
)
from tests.gradients.tracing.programs import APART, OTHERS
from tests.gradients.tracing.stand_ins import cuda_kernels
from truetune.gradients.tracing import dispatch_mode
from truetune.gradients.tracing.deferred import Deferred
from truetune.gradients.tracing.op_call import Call, Operand, op_info
from truetune.gradients.tracing.rule_cache import is_cacheable
from truetune.gradients.tracing.taint import Mixed, PerExample, rows
from truetune.gradients.tracing.taint_rules.registry import rule_for, taint_of

aten = torch.ops.aten
EVERYONE = list(range(SIZE))


def owned(current, axis=0, owners=EVERYONE, shape=(SIZE, SIZE), selected=False):
    tensor = torch.rand(shape)
    current.trace.taint_store.assign(tensor, rows(axis, owners, selected))
    return tensor


def taints(current, function, *calls):
    with current:
        results = [function(*arguments) for arguments in calls]
    return [current.trace.taint_store.read(result) for result in results]


def plainly(taint):
    return (Mixed, taint.stale) if isinstance(taint, Mixed) else taint


@pytest.fixture
def asked(monkeypatch):
    """The operators that the rules were asked about."""
    names = []

    def noting(call, *others):
        names.append(call.info.name)
        return taint_of(call, *others)

    monkeypatch.setattr(dispatch_mode, "taint_of", noting)
    return names


def test_a_like_call_is_tainted_without_the_rules(asked):
    current = new_pass()
    found = taints(current, torch.neg, *[(owned(current),) for _ in range(3)])
    assert found == [rows(0, EVERYONE)] * 3
    assert asked == ["aten.neg.default"]


def test_nothing_is_reused_from_another_pass(asked):
    for current in (new_pass(), new_pass()):
        taints(current, torch.neg, (owned(current),))
    assert len(asked) == 2


def _from_an_earlier_pass(current):
    return owned(new_pass())


def _partly_unwritten(current):
    with current:
        return torch.empty(SIZE, SIZE)


def _mixed(current):
    tensor = torch.rand(SIZE, SIZE)
    current.trace.taint_store.assign(tensor, Mixed("for a test"))
    return tensor


OPERANDS = {
    "unmarked": lambda current: torch.rand(SIZE, SIZE),
    "rows": owned,
    "columns": lambda current: owned(current, axis=1),
    "other owners": lambda current: owned(current, owners=EVERYONE[::-1]),
    "one owner": lambda current: owned(current, owners=[2] * SIZE),
    "selected": lambda current: owned(current, selected=True),
    "other strides": lambda current: owned(current).T,
    "first half": lambda c: owned(c, owners=[0, 0, 1, 1, 2, 2, 3, 3], shape=(8, SIZE))[:SIZE],
    "other offset": lambda c: owned(c, owners=[0, 0, 1, 1, 2, 2, 3, 3], shape=(8, SIZE))[SIZE:],
    "floats of wide rows": lambda c: owned(c, shape=(SIZE, 8)).as_strided((4, 4), (4, 1)),
    "other dtype": lambda c: owned(c, shape=(SIZE, 8)).view(torch.float64),
    "stale": _from_an_earlier_pass,
    "unwritten": _partly_unwritten,
    "mixed": _mixed,
}


@pytest.mark.parametrize("function", [torch.neg, lambda x: x.sum(1), lambda x: x @ x])
@pytest.mark.parametrize("earlier", OPERANDS)
def test_an_operand_is_tainted_the_same_after_any_other(earlier, function):
    for name, later in OPERANDS.items():
        first, second = new_pass(), new_pass()
        (expected,) = taints(first, function, (later(first),))
        _, found = taints(second, function, (OPERANDS[earlier](second),), (later(second),))
        assert plainly(found) == plainly(expected), name


@pytest.mark.parametrize(
    "function",
    [
        lambda x, axis: x.softmax(axis),
        lambda x, axis: x.sum([axis]),
        lambda x, axis: aten.sort.stable(x, stable=True, dim=axis)[0],
    ],
    ids=["positional", "list", "keyword"],
)
def test_other_arguments_are_judged_afresh(function):
    current = new_pass()
    tensor = owned(current)
    apart, across = taints(current, function, (tensor, 1), (tensor, 0))
    assert apart == rows(0, EVERYONE)
    assert isinstance(across, Mixed)


def test_a_sum_is_deferred_although_its_like_ran_in_the_forward_pass():
    current = new_pass()
    tensor = owned(current, owners=[1, -1, -1, -1]).zero_()  # its sum has one owner, and is cached
    with current, torch.no_grad():
        forward = tensor.sum(0)
        current.trace.in_backward = True
        backward = [tensor.sum(0), tensor.sum(0)]
    assert not isinstance(forward, Deferred)
    assert all(isinstance(each, Deferred) for each in backward)


def test_nothing_is_reused_once_values_have_reached_python():
    current = new_pass()
    tensor = owned(current)
    with current:
        before = tensor.neg()
        tensor[0, 0].item()
        after = tensor.neg()
    assert isinstance(current.trace.taint_store.read(before), PerExample)
    assert isinstance(current.trace.taint_store.read(after), Mixed)


def test_a_write_between_two_calls_is_seen():
    current = new_pass()
    tensor = owned(current)
    with current:
        tensor.neg()
        after = tensor.add_(tensor.sum(0)).neg()
    assert isinstance(current.trace.taint_store.read(after), Mixed)


def test_other_indices_are_judged_afresh():
    current = new_pass()
    tensor, orders = owned(current), [EVERYONE, EVERYONE[::-1]]
    calls = [(tensor, 0, torch.tensor(order)) for order in orders]
    assert taints(current, torch.index_select, *calls) == [rows(0, order) for order in orders]


@pytest.fixture(scope="module")
def moody():
    """An element-wise operator whose values decide how it answers."""
    with torch.library._scoped_library("rule_cache", "DEF") as library:
        library.define("moody(Tensor x, Tensor y) -> Tensor", tags=[torch.Tag.pointwise])

        def kernel(x, y):
            if x.min() == 1:
                raise ValueError("a one")
            if x.min() == 2:
                return x.T.contiguous().T
            return y if x.min() == 3 else x.clone()

        library.impl("moody", kernel, "CPU")
        yield torch.ops.rule_cache.moody.default


def test_an_error_after_a_cached_call_counts_as_a_read(moody):
    current, shared = new_pass(), torch.rand(SIZE, SIZE)
    with pytest.raises(ValueError, match="a one"):
        taints(current, moody, (owned(current), shared), (owned(current).fill_(1), shared))
    assert current.trace.first_read is not None


def test_an_output_that_lies_otherwise_gets_its_own_layout(moody):
    current, shared = new_pass(), torch.rand(SIZE, SIZE)
    found = taints(current, moody, (owned(current), shared), (owned(current).fill_(2), shared))
    assert found == [rows(0, EVERYONE)] * 2


def test_an_output_that_is_an_input_goes_back_to_the_rules(moody, asked):
    current, shared = new_pass(), torch.rand(SIZE, SIZE)
    taints(current, moody, (owned(current), shared), (owned(current).fill_(3), shared))
    assert len(asked) == 2


def test_sorting_is_never_reused_since_its_caller_matters():
    assert not is_cacheable(op_info(aten.sort.default))


@pytest.fixture(scope="module")
def calls_by_form():
    with cuda_kernels():
        calls = [call for program in (APART | OTHERS).values() for call in calls_of(program)]
        cacheable = [call for call in calls if rule_for(call.op) and rule_for(call.op).cacheable]
        yield {call.signature: call for call in cacheable}.values()


def test_cacheable_rules_need_no_values(calls_by_form):
    def without_values(tree):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), tree)

    for recorded in calls_by_form:
        outputs = without_values(recorded.run(copied(recorded.leaves)))
        call = Call(
            recorded.op, *without_values(tree_unflatten(recorded.leaves, recorded.structure))
        )
        for name, position, tensor in call.tensors:
            for axis in range(tensor.ndim) if tensor.numel() else ():
                operand = Operand(name, position, tensor, taint_for(tensor, axis))
                for index, output in enumerate(tensors_in(outputs)):
                    taint_of(call, [operand], output, index)


def test_one_long_pass_taints_every_call_as_a_fresh_pass_does(calls_by_form):
    current = new_pass()
    taint_store = current.trace.taint_store
    for call in (each for each in calls_by_form if is_cacheable(op_info(each.op))):
        for layout in layouts_of(call):
            expected = [plainly(taint) for _, taint in traced(call, call.leaves, layout)]
            for _ in range(2):
                leaves = copied(call.leaves)
                for number, axis in layout.items():
                    taint_store.assign(leaves[number], taint_for(leaves[number], axis))
                with current:
                    outputs = call.run(leaves)
                assert [plainly(taint_store.read(each)) for each in outputs] == expected, call.op
