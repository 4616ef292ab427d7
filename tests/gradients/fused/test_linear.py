"""Linear layers and adapters run as one step, against their own code and the reference."""

import copy
import functools
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.pytorch_utils import Conv1D

from tests.gradients.measuring import TOLERANCE, by_truetune, plain_loop, prepared, trainable
from truetune import backward_clipped
from truetune.backend import torch_private
from truetune.gradients.fused import cpu_matmul, linear
from truetune.gradients.fused.forward_override import override_forwards
from truetune.gradients.fused.linear import LINEAR_LAYERS

EXAMPLES, POSITIONS, WIDTH = 4, 5, 24
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`lora_bias=True`")


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.transposed = nn.Linear(WIDTH, 40), Conv1D(WIDTH, 40)
        self.last = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, rows):
        hidden = self.transposed(self.first(rows).relu_())
        return self.last(self.last(hidden).tanh())


def stack(lora=None, all_trained=False):
    torch.manual_seed(0)
    model = Stack()
    if lora is not None:
        targets = ["first", "transposed", "last"]
        config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets, **lora)
        model = peft.inject_adapter_in_model(config, model)
    return prepared(model.requires_grad_() if all_trained else model, lora=False)


MODELS = {
    "full": stack,
    "LoRA": lambda: stack({}),
    "LoRA and its base": lambda: stack({}, all_trained=True),
    "rsLoRA": lambda: stack({"use_rslora": True}),
    "LoRA with a bias": lambda: stack({"lora_bias": True}),
}


@pytest.fixture
def batch():
    torch.manual_seed(1)
    real = torch.arange(POSITIONS) < torch.tensor([5, 1, 3, 2])[:, None]
    return {"rows": torch.randn(EXAMPLES, POSITIONS, WIDTH), "labels": real.float()}


def scored(outputs, batch):
    return (outputs.float().square().sum(2) * batch["labels"]).sum(1)


def by_rows(model, batch):
    return scored(model(batch["rows"]), batch)


def time_first(model, batch):
    return scored(model(batch["rows"].transpose(0, 1)).transpose(0, 1), batch)


def flattened(model, batch):
    return scored(model(batch["rows"].flatten(0, 1)).view_as(batch["rows"]), batch)


def checkpointed(model, batch):
    return scored(checkpoint(model, batch["rows"], use_reentrant=False), batch)


def checkpointed_time_first(model, batch):
    return time_first(lambda rows: checkpoint(model, rows, use_reentrant=False), batch)


def selectively_checkpointed(model, batch):
    kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    return scored(checkpoint(model, batch["rows"], use_reentrant=False, context_fn=contexts), batch)


def beside_shared_rows(model, batch):
    return scored(model(batch["rows"]) + model(torch.ones(POSITIONS, WIDTH)), batch)


def with_a_gradient_penalty(model, batch):
    rows = batch["rows"].clone().requires_grad_()
    scores = scored(model(rows), batch)
    (slope,) = torch.autograd.grad(scores, rows, torch.ones_like(scores), create_graph=True)
    return scored(slope, batch)


WAYS = [by_rows, time_first, flattened, checkpointed, checkpointed_time_first, beside_shared_rows]


def gradients(model, losses_of, batch):
    torch.manual_seed(2)
    losses = losses_of(model, batch)
    return losses, torch.autograd.grad(losses.sum(), trainable(model))


def assert_as_its_own_code(model, losses_of, batch, tolerance=1e-5):
    expected = gradients(model, losses_of, batch)
    with override_forwards(model, LINEAR_LAYERS):
        found = gradients(model, losses_of, batch)
    for ours, theirs in zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("losses_of", [*WAYS, with_a_gradient_penalty])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_clipped_sums_are_those_of_the_layers_own_code(name, losses_of, batch):
    model = MODELS[name]()
    assert_as_its_own_code(model, losses_of, batch)
    ours = by_truetune(model, losses_of, batch, plain_loop(model, losses_of, batch))
    assert (ours.method, ours.reason) == ("trace", None)
    assert ours.error < TOLERANCE


@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="torch has no oneDNN")
@pytest.mark.parametrize("name", ["full", "LoRA and its base"])
def test_onednn_gives_the_same(name, batch, monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(cpu_matmul, "_onednn_is_much_quicker", lambda: True)
    model = MODELS[name]()
    expected = plain_loop(model, by_rows, batch)
    assert by_truetune(model, by_rows, batch, expected).error < TOLERANCE
    with cpu_matmul.QuickProducts():
        assert_as_its_own_code(model, by_rows, batch)


@pytest.mark.parametrize(
    ("losses_of", "is_traced"), [(by_rows, False), (checkpointed, False), (time_first, True)]
)
def test_only_plainly_owned_rows_pass_the_trace_by(losses_of, is_traced, batch, monkeypatch):
    calls = []
    for name in ("_forward_fused", "_backward_fused", "_forward_traced", "_backward_traced"):
        real = getattr(linear, name)
        monkeypatch.setattr(linear, name, lambda *a, n=name, r=real: calls.append(n) or r(*a))
    backward_clipped(stack({}), losses_of, batch)
    traced, unseen = {"_forward_traced", "_backward_traced"}, {"_forward_fused", "_backward_fused"}
    assert set(calls) == (traced if is_traced else unseen)


@pytest.mark.parametrize("losses_of", [by_rows, time_first, checkpointed])
def test_an_adapters_dropout_spares_the_base_layer(losses_of, batch):
    model = stack({"lora_dropout": 0.4})
    assert_as_its_own_code(model, losses_of, batch)
    _, expected = gradients(model, losses_of, batch)
    torch.manual_seed(2)
    assert backward_clipped(model, losses_of, batch, 1e9).method == "trace"
    torch.testing.assert_close([weight.grad for weight in trainable(model)], list(expected))


def test_dropout_in_place_spares_it_too(batch):
    layer = stack({}).last
    layer.lora_dropout["default"] = nn.Dropout(0.5, inplace=True)
    assert_as_its_own_code(layer, lambda m, b: scored(m(b["rows"].clone()), b), batch)


def test_products_that_selective_checkpointing_keeps_stay_unchanged(batch):
    model = stack({})
    assert_as_its_own_code(model, selectively_checkpointed, batch)
    ours = by_truetune(model, selectively_checkpointed, batch, plain_loop(model, by_rows, batch))
    assert ours.method == "trace"
    assert ours.error < TOLERANCE


@pytest.mark.parametrize("name", ["full", "LoRA"])
def test_autocast_computes_in_half_precision(name, batch):
    def in_bf16(model, batch):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            outputs = model(batch["rows"])
        assert outputs.dtype is torch.bfloat16
        return scored(outputs, batch)

    model = MODELS[name]()
    assert_as_its_own_code(model, in_bf16, batch, 3e-2)
    ours = by_truetune(model, in_bf16, batch, plain_loop(model, in_bf16, batch))
    assert ours.method == "trace"
    assert ours.error < 3e-2


def second_adapter(model):
    config = peft.LoraConfig(r=2, target_modules=["first"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, model, "second")
    for layer in (model.first, model.transposed, model.last):
        layer.set_adapter(["default", "second"])


def own_forward(layer):
    layer.forward = lambda rows: 2 * type(layer).forward(layer, rows)


CHANGES = {
    "hook on the base": lambda m: m.first.base_layer.register_forward_hook(lambda *a: 2 * a[2]),
    "hook before a half": lambda m: m.last.lora_B.default.register_forward_pre_hook(
        lambda _, given: given[0].tanh()
    ),
    "backward hook": lambda m: m.last.lora_B.default.register_full_backward_pre_hook(
        lambda _, given: (2 * given[0],)
    ),
    "own forward": lambda m: own_forward(m.last),
    "own forward of the base": lambda m: own_forward(m.last.base_layer),
    "switched off": lambda m: m.first.enable_adapters(False),
    "merged": lambda m: m.first.merge() or m.first.requires_grad_(False),
    "second adapter": second_adapter,
}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_else_a_layer_does_is_still_done(change, batch):
    model = stack({})
    CHANGES[change](model)
    before = [dict(vars(module)) for module in model.modules()]
    assert_as_its_own_code(model, by_rows, batch)
    assert [dict(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    ("owner", "name"),
    [(nn.Linear, "forward"), (peft.tuners.lora.Linear, "forward"), (F, "linear"), (torch, "addmm")],
)
def test_a_library_that_was_patched_keeps_the_patch(owner, name, batch, monkeypatch):
    usual = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *given: usual(*given) * 1.002))
    model = stack({})
    assert_as_its_own_code(model, by_rows, batch)
    ours = by_truetune(model, by_rows, batch, plain_loop(model, by_rows, batch))
    assert ours.method == "trace"
    assert ours.error < TOLERANCE


class Stretching(torch.overrides.TorchFunctionMode):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result * self.factor if func is F.linear and self.factor else result


@pytest.mark.parametrize(("factor", "inner"), [(1.002, by_rows), (None, checkpointed)])
def test_a_function_mode_sees_the_layers_even_if_it_has_gone_by_the_backward_pass(
    factor, inner, batch
):
    def losses_of(model, batch):
        with Stretching(factor):
            return inner(model, batch)

    assert_as_its_own_code(stack({}), losses_of, batch)


def saved_bytes(model, use):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        use(model)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("name", ["full", "LoRA", "frozen lora_A"])
def test_little_more_is_saved_for_the_backward_pass(name, casts):
    model, rows = (
        stack(None if name == "full" else {}),
        torch.randn(1 if name == "full" else 500, WIDTH),
    )
    for path, weight in model.named_parameters():
        weight.requires_grad &= not (name == "frozen lora_A" and "lora_A" in path)

    def use(model):
        with torch.autocast("cpu", torch.bfloat16, casts):
            model(model(model(rows)))

    usual = saved_bytes(model, use)
    with override_forwards(model, LINEAR_LAYERS):
        assert saved_bytes(model, use) <= 1.02 * usual


def test_a_copy_made_during_a_pass_has_its_own_code_and_weights(batch):
    model = stack({})
    with override_forwards(model, LINEAR_LAYERS):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(copy.deepcopy(model)))
    for twin in copies:
        assert twin.last.forward.__func__ is type(twin.last).forward
        assert twin.last.forward.__self__ is twin.last


def test_dora_and_a_hook_on_every_module_keep_their_effect(batch):
    assert_as_its_own_code(stack({"use_dora": True}), by_rows, batch)
    with nn.modules.module.register_module_forward_hook(lambda *given: given[2] * 1.1):
        assert_as_its_own_code(stack({}), by_rows, batch)


def test_torch_func_and_forward_differentiation_meet_the_layers_own_code(batch):
    model, rows = stack({}), batch["rows"]
    expected = torch.func.jvp(model, (rows,), (rows,))
    with override_forwards(model, LINEAR_LAYERS):
        torch.testing.assert_close(torch.vmap(model)(rows), expected[0])
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(rows, rows))
            torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual)[1], expected[1])


def through_mixed_rows(model, batch):
    return scored(model(batch["rows"] + 1e-12 * batch["rows"].mean(0)), batch)


def through_other_examples_rows(model, batch):
    outputs = model(batch["rows"])
    return scored(outputs + 1e-12 * outputs.roll(1, 0), batch)


def through_a_weight_of_data(model, batch):
    weight = model.last.weight + 1e-12 * batch["rows"].mean((0, 1))
    outputs = torch.func.functional_call(model, {"last.weight": weight}, batch["rows"])
    return scored(outputs, batch)


def through_a_mixed_gradient(model, batch):
    outputs = model(batch["rows"])
    outputs.register_hook(lambda gradient: gradient + 1e-12 * gradient.mean(0))
    return scored(outputs, batch)


@pytest.mark.parametrize(
    "losses_of",
    [
        through_mixed_rows,
        through_other_examples_rows,
        through_a_weight_of_data,
        through_a_mixed_gradient,
    ],
)
def test_the_taints_catch_mixing_too_faint_for_any_comparison(losses_of, batch):
    model = stack()
    ours = by_truetune(model, losses_of, batch, plain_loop(model, losses_of, batch))
    assert ours.method == "loop"
    assert ours.error < TOLERANCE


def test_an_error_leaves_the_model_its_own_code(batch):
    model = stack({})
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        backward_clipped(model, lambda m, b: m(b["rows"][..., 1:]).sum((1, 2)), batch)
    assert not any("forward" in vars(module) for module in model.modules())
