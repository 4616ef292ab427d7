"""On a torch that it was not tested on, the engine says so and checks itself more often."""

import re
import runpy
import warnings

import pytest
import torch

from tests.compat.opacus.loops import Job, assert_follows_the_definition
from tests.gradients.small import assert_equals_the_loop, small
from truetune import backward_clipped
from truetune.backend import torch_private, versions

pytestmark = pytest.mark.filterwarnings("ignore:truetune was tested on")

TESTED, UNTESTED = f"{versions.TESTED_TORCH[-1]}.1+cu130", "2.99.0+cpu"


@pytest.fixture
def pretend(monkeypatch):
    """Sets the version that torch reports."""
    versions._warn_once.cache_clear()
    return lambda version: monkeypatch.setattr(
        torch, "__version__", type(torch.__version__)(version)
    )


@pytest.mark.parametrize(
    ("version", "count"),
    [
        (TESTED, 0),
        (f"{versions.TESTED_TORCH[-1]}.0", 0),
        ("2.11.0+cu130", 0),
        ("2.10.0", 1),
        (UNTESTED, 1),
        (f"{versions.TESTED_TORCH[-1]}0.0", 1),
        (f"{versions.TESTED_TORCH[-1]}.0.dev20260101+cpu", 1),
    ],
)
def test_an_untested_version_is_named_in_one_warning(pretend, version, count):
    pretend(version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backward_clipped(*small()).method for _ in range(2)] == ["trace"] * 2
    assert sum(f"this is torch {version}." in str(each.message) for each in caught) == count


@pytest.mark.parametrize(
    ("version", "expected"), [(TESTED, [1, 8]), (UNTESTED, [*range(1, 9), 16, 24])]
)
def test_the_batches_that_are_compared_with_the_loop(pretend, version, expected):
    pretend(version)
    case, passes, compared = small(), [], []
    case.model.register_forward_pre_hook(lambda *_: passes.append(None))
    for number in range(1, 26):
        passes.clear()
        backward_clipped(*case)
        compared += [number] * (len(passes) > 1)
    assert compared == expected


def test_a_trace_that_goes_wrong_on_the_second_batch_is_not_used(pretend):
    pretend(UNTESTED)
    case = small(lambda m, h, b: h + m.weight / len(h), weight=torch.tensor(0.0))
    assert assert_equals_the_loop(case).method == "trace"
    case.model.weight = torch.tensor(1.0)
    assert assert_equals_the_loop(case).method == "loop"


def test_a_users_own_loop_is_warned_and_compared_more_often_too(pretend):
    def passes_on(version):
        pretend(version)
        job, passes = Job(), []
        job.model[0].register_forward_pre_hook(lambda *_: passes.append(None))
        assert_follows_the_definition(job)
        return len(passes)

    usual = passes_on(TESTED)
    with pytest.warns(UserWarning, match=re.escape(UNTESTED)):
        assert passes_on(UNTESTED) > usual


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "DisableTorchFunction"),
        (torch._C, "_current_autograd_node"),
        (torch._C._functorch, "get_unwrapped"),
        (torch.utils._python_dispatch, "_pop_mode"),
        (torch.ops.aten.mm.default, "_op_dk"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_private_api_that_is_gone_is_named_on_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=f"lacks a private API.*{name}.*Install"):
        runpy.run_path(torch_private.__file__)


def test_a_private_api_that_only_a_plan_needs_is_named_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch._C, "_TorchDispatchModeKey")
    imported = runpy.run_path(torch_private.__file__)
    with pytest.raises(ImportError, match=r"lacks a private API.*_TorchDispatchModeKey"):
        imported["is_working_out_shapes"]()
