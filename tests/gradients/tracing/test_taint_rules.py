"""Every taint rule, against what its operator really does."""

import pytest
import torch

from tests.gradients.tracing.perturbing import calls_of, faults_of, marks_in_the_ordinary_layout
from tests.gradients.tracing.programs import APART, OTHERS
from tests.gradients.tracing.stand_ins import cuda_kernels
from truetune.gradients.tracing.grad_rules import GRAD_RULES
from truetune.gradients.tracing.taint import PerExample
from truetune.gradients.tracing.taint_rules.registry import RULES, Rule, rule_for

PROGRAMS = APART | OTHERS


@pytest.fixture(scope="module", autouse=True)
def _cuda_operators_run_here():
    with cuda_kernels():
        yield


@pytest.fixture(scope="module")
def already_checked():
    return set()


def faults_in(program, already_checked):
    faults = []
    for call in calls_of(program):
        is_pointwise = str(call.op) not in RULES and torch.Tag.pointwise in call.op.tags
        if rule_for(call.op) and not (is_pointwise and call.signature in already_checked):
            already_checked.add(call.signature)
            faults += faults_of(call)
    return faults


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_moves_only_the_elements_tainted_as_its_own(name, already_checked):
    assert faults_in(PROGRAMS[name], already_checked) == []


@pytest.mark.parametrize("name", APART)
def test_examples_on_the_first_axis_are_seen_to_stay_apart(name):
    taints = marks_in_the_ordinary_layout(APART[name])
    assert taints
    assert [taint for taint in taints if not isinstance(taint, PerExample)] == []


def test_every_registered_name_is_an_overload():
    def exists(name):
        namespace, family, overload = name.split(".")
        return hasattr(getattr(getattr(torch.ops, namespace), family, None), overload)

    assert [name for name in [*RULES, *GRAD_RULES] if not exists(name)] == []


def test_every_rule_has_a_case():
    called = {str(call.op) for program in PROGRAMS.values() for call in calls_of(program)}
    assert set(RULES) - called == set()


WRONG_RULES = {
    "aten._softmax.default": ("softmax", lambda call, operand, output: operand.axis),
    "aten.mm.default": ("matrices", lambda call, operand, output: operand.axis),
    "aten.stack.default": ("joining", lambda call, operand, output: operand.axis),
    "aten.index.Tensor": ("reorder examples", lambda call, operand, output: 0),
    "aten.index_add.default": ("write rows by data", lambda call, operand, output: operand.axis),
    "aten.isin.Tensor_Tensor": ("unique values assumed", lambda call, operand, output: 0),
    "bitsandbytes.int8_vectorwise_quant.default": (
        "8-bit outliers",
        lambda call, operand, output: 0 if operand.axis == 0 else None,
    ),
}


@pytest.mark.parametrize("overload", WRONG_RULES)
def test_a_wrong_rule_is_caught(overload, monkeypatch, request):
    program, place = WRONG_RULES[overload]
    monkeypatch.setitem(RULES, overload, Rule(place))
    rule_for.cache_clear()
    request.addfinalizer(rule_for.cache_clear)
    faults = faults_in(PROGRAMS[program], set())
    assert faults
    assert all(fault.startswith(overload) for fault in faults)
