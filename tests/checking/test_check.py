"""`check` passes what is right, and names the place of each fault planted in it."""

import copy
import re

import peft
import pytest
import torch
from torch import nn

import truetune
from tests.checking.faulty import MIXING, REMEMBERING, Centred, around
from tests.gradients import zoo
from tests.gradients.small import WIDTH, first_rows, small
from truetune.backend.parameters import trainable
from truetune.gradients.tracing import batch_pass, deferred
from truetune.gradients.tracing.grad_rules import GRAD_RULES


def assert_fails(case, message):
    report = truetune.check(*case)
    assert not report.ok
    assert re.search(message, str(report)), str(report)
    return report


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["t5", "mixtral", "vit"])
def test_a_sound_model_passes_with_an_error_for_each_weight(name, lora):
    case = zoo.build(name, lora=lora, checkpointing=True)
    report = truetune.check(*case)
    assert (report.ok, report.method, report.examples_mix) == (True, "trace", False)
    assert list(report.errors) == list(trainable(case.model))
    assert max(report.errors.values()) < 1e-4


def test_the_model_and_the_generator_are_left_as_they_were():
    case = around(lambda: nn.Sequential(nn.Dropout(), nn.utils.spectral_norm(nn.Linear(6, 6))))()
    before, generator = copy.deepcopy(case.model.state_dict()), torch.get_rng_state()
    assert truetune.check(*case).ok
    torch.testing.assert_close(case.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(weight.grad is None for weight in case.model.parameters())


def test_a_fallback_is_ok_and_names_the_module_the_operator_and_the_line():
    class Asserting(nn.Module):
        def forward(self, h):
            assert h.isfinite().all()
            return h

    report = truetune.check(*around(Asserting)())
    assert (report.ok, report.method, report.examples_mix) == (True, "loop", False)
    assert re.match(r"layer \(Asserting\), .*test_check.py:\d+: __bool__ ", report.reason)


@pytest.mark.parametrize("name", MIXING)
def test_examples_that_influence_one_another_are_found(name):
    build, message = MIXING[name]
    assert assert_fails(build(), message).examples_mix


@pytest.mark.parametrize("name", REMEMBERING)
def test_state_that_learns_from_data_is_found(name):
    build, message = REMEMBERING[name]
    assert_fails(build(), message)


def test_a_batch_mean_is_found_even_by_a_trace_that_overlooks_it(monkeypatch):
    monkeypatch.setattr(
        "truetune.gradients.tracing.dispatch_mode.taint_of", lambda call, operands, *_: None
    )
    assert assert_fails(around(Centred)(), "influence one another").examples_mix


def test_a_wrong_rule_is_found_at_its_parameter(monkeypatch):
    name = "aten.native_layer_norm_backward.default"
    right = GRAD_RULES[name]

    def swapped(call, batch):
        inputs, weight, bias = right(call, batch)
        return inputs, bias, weight

    monkeypatch.setitem(GRAD_RULES, name, swapped)
    report = assert_fails(around(lambda: nn.LayerNorm(WIDTH))(), r"gradient of layer\.\w+ is off")
    assert {name for name, error in report.errors.items() if error > 1e-4} == {
        "layer.weight",
        "layer.bias",
    }


def test_a_dropped_term_of_a_tied_weight_is_found(monkeypatch):
    monkeypatch.setattr(deferred, "added", lambda first, second: first)
    monkeypatch.setattr(batch_pass, "added", lambda first, second: first or second)
    assert_fails(zoo.build("gpt2"), r"gradient of transformer\.wte\.weight is off")


def test_a_frozen_adapter_is_found():
    case = zoo.build("llama", lora=True)
    case.model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").requires_grad_(False)
    assert_fails(case, r"layers\.0\.mlp\.up_proj\.lora_B.* frozen")


def adapted(*targets):
    case = small()
    return case._replace(
        model=peft.get_peft_model(case.model, peft.LoraConfig(r=2, target_modules=targets))
    )


def test_an_adapter_that_matches_no_layer_or_is_never_called_is_found():
    assert truetune.check(*adapted("first")).ok
    assert_fails(adapted("first", "lats"), '"lats" matches no layer')
    assert_fails(adapted("first", "inner"), r"inner\.lora_A.* get no gradient")


def test_weights_that_never_change_are_named():
    assert re.search(r"No gradient reached inner\.weight", truetune.check(*small()).notes[0])
    case = small()
    assert_fails(case._replace(losses_of=lambda m, b: case[1](m, b).detach()), "No weight gets")
    case.model.requires_grad_(False)
    assert_fails(case, "No weight is trainable")


def test_a_record_with_no_target_is_found():
    case = zoo.build("gpt2")
    case.batch["labels"][2] = -100
    assert_fails(case, "Row 2 of the batch has no target")


@pytest.mark.parametrize("row", range(4))
def test_a_record_that_is_not_finite_is_the_only_problem_named(row):
    case = small()
    case.batch["x"][row] = torch.nan
    assert len(assert_fails(case, f"Row {row} of the batch .* not finite").problems) == 1


def test_padding_that_changes_a_result_is_found():
    """This model's cross-attention has no mask."""
    assert_fails(zoo.build("sequence_first"), "Padding changes")


def test_one_example_is_too_few():
    with pytest.raises(ValueError, match="at least two"):
        truetune.check(*first_rows(small(), 1))
