"""A step is the design's definition, however it is cut up."""

import pytest
import torch
from transformers.optimization import Adafactor

from tests.training.by_hand import (
    assert_same_update,
    batch_of,
    flat,
    gradient_alone,
    norm_of,
    trained_weights,
    twin_of,
    update_of,
)
from truetune.training.setup import auto_batch_size

TASKS = ["gpt2", "llama", "t5", "bert", "llama_classifier"]
WAYS = ["", "--gradient_checkpointing", "--use_peft", "--use_peft --gradient_checkpointing"]
CASES = [(name, way) for name in TASKS for way in WAYS] + [("mixtral", "--router_aux_loss_coef 0")]
SGD = "--optim sgd --learning_rate 0.1 --lr_scheduler_type constant"
SHORT_WINDOWS = "--per_device_train_batch_size 3 --gradient_accumulation_steps 2 --max_steps 3"


@pytest.mark.parametrize(("name", "way"), CASES)
def test_an_ordinary_run_equals_a_plain_pytorch_loop(prepared, name, way):
    run = prepared(name, f"{SGD} {SHORT_WINDOWS} --max_grad_norm 0 {way}")
    model, steps = twin_of(run), list(run.sampler.steps_from())
    assert [len(step.records) for step in steps] == [6, 4, 6]
    before, optimizer = flat(model), torch.optim.SGD(trained_weights(model), 0.1)
    for step in steps:
        model(**batch_of(name, step.records)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_update(update_of(run), flat(model) - before)


def adamw(groups):
    return torch.optim.AdamW(groups, 0.01, betas=(0.8, 0.9), eps=1e-3)


def adafactor(groups):
    return Adafactor(groups, 0.01, scale_parameter=False, relative_step=False)


@pytest.mark.parametrize(
    ("name", "build", "flags"),
    [
        ("gpt2", adamw, "--adam_beta1 0.8 --adam_beta2 0.9 --adam_epsilon 1e-3"),
        ("llama", adafactor, "--optim adafactor"),
    ],
)
def test_decay_clipping_and_the_schedule_act_as_in_trainer(prepared, name, build, flags):
    common = "--learning_rate 0.01 --weight_decay 0.5 --warmup_steps 2 --max_steps 5"
    run = prepared(name, f"{common} --global_batch_size 4 {flags}")
    model = twin_of(run)
    before, weights = flat(model), trained_weights(model)
    optimizer = build(
        [
            {"params": [w for w in weights if w.dim() > 1], "weight_decay": 0.5},
            {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0.0},
        ]
    )
    for step, share in zip(run.sampler.steps_from(), [0, 1 / 2, 1, 2 / 3, 1 / 3], strict=True):
        model(**batch_of(name, step.records)).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 1.0) > 1
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * share
        optimizer.step()
        optimizer.zero_grad()
    assert_same_update(update_of(run), flat(model) - before)


@pytest.mark.parametrize(("name", "way"), [*CASES, ("fnet", ""), ("llama_dynamic", "")])
def test_a_noiseless_private_run_equals_clipping_one_example_at_a_time(prepared, name, way):
    flags = f"{SGD} --global_batch_size 5 --per_device_train_batch_size 3 --max_steps 2 {way}"
    flags += " --noise_multiplier 0 --insecure_privacy_seed 1"
    model = twin_of(prepared(name, flags))
    # A bound that some examples exceed and others do not.
    bound = sorted(norm_of(gradient_alone(model, name, record)) for record in range(10))[4]
    run = prepared(name, f"{flags} --per_example_max_grad_norm {bound}")
    before, steps = flat(model), list(run.sampler.steps_from())
    assert any(len(step.records) != 5 for step in steps)  # or any divisor would do
    for step in steps:
        for gradient in [gradient_alone(model, name, record) for record in step.records]:
            for weight, part in zip(trained_weights(model), gradient, strict=True):
                weight.data -= 0.1 * part * min(1, bound / norm_of(gradient)) / 5
    assert_same_update(update_of(run), flat(model) - before)


@pytest.mark.parametrize("name", ["gpt2", "t5", "llama_classifier", "fnet"])
@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 0.02 --insecure_privacy_seed 3"])
def test_the_micro_batch_size_does_not_change_the_weights(prepared, name, privacy):
    flags = f"--optim sgd --learning_rate 0.5 --global_batch_size 7 --max_steps 2 {privacy}"
    alone, *others = (
        update_of(prepared(name, f"{flags} --batch_size {size} --overwrite_output_dir"))
        for size in (1, 3, 7)
    )
    for update in others:
        assert_same_update(update, alone)


def test_dropout_is_seeded_and_can_be_turned_off(prepared):
    flags = f"{SGD} --max_steps 2 --overwrite_output_dir"
    first, again, reseeded = (
        update_of(prepared("gpt2_dropout", f"{flags} --seed {seed}")) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert (first - reseeded).norm() > 0.1 * first.norm()
    without = update_of(prepared("gpt2_dropout", f"{flags} --disable_dropout"))
    assert_same_update(without, update_of(prepared("gpt2", flags)))


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 0 --insecure_privacy_seed 3"])
def test_bf16_rounds_the_computation_and_keeps_fp32_weights(prepared, privacy):
    flags = f"{SGD} --max_steps 1 --overwrite_output_dir {privacy}"
    exact, run = update_of(prepared("llama", flags)), prepared("llama", f"{flags} --bf16")
    assert 1e-4 < (update_of(run) - exact).norm() / exact.norm() < 0.1
    assert {weight.dtype for weight in run.model.parameters()} == {torch.float32}


def test_checkpointing_recomputes_each_layer(prepared):
    run, calls = prepared("llama", "--max_steps 1 --use_peft --gradient_checkpointing"), []
    attention = run.model.get_submodule("base_model.model.model.layers.0.self_attn")
    attention.register_forward_pre_hook(lambda *_: calls.append(attention.training))
    update_of(run)
    assert sum(calls) == 2


def test_a_run_leaves_the_callers_generator_alone(prepared):
    state = torch.get_rng_state()
    update_of(prepared("bert", "--max_steps 1"))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 0.01 --insecure_privacy_seed 1"])
@pytest.mark.parametrize(("free", "tokens"), [(10**9, 10 * 7), (10**4, 7)])
def test_auto_takes_what_fits_and_changes_no_weight(
    prepared, monkeypatch, capsys, privacy, free, tokens
):
    monkeypatch.setattr(auto_batch_size, "free_bytes", lambda *_: free)
    flags = f"--optim sgd --max_steps 2 --global_batch_size 10 {privacy} --overwrite_output_dir"
    found = update_of(prepared("llama", f"{flags} --per_device_train_batch_size auto"))
    assert f"holds up to {tokens} tokens" in capsys.readouterr().out
    assert_same_update(found, update_of(prepared("llama", flags)))
