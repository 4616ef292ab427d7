"""The ways to more quality for a budget, each against its definition written out."""

import json
import math

import pytest
import torch

from tests.distributed.crew import assert_same_weights
from tests.training.by_hand import (
    assert_same_update,
    gradient_alone,
    log_of,
    twin_of,
    update_of,
)
from truetune.cli import main
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.training.setup.engine import memory_limit

SEEDED = "--insecure_privacy_seed 1 --overwrite_output_dir"
ONE_STEP = f"{SEEDED} --noise_multiplier 0 --optim sgd --learning_rate 1 --max_steps 1"


def cut_by_tensor(gradient, bound):
    each = bound / math.sqrt(len(gradient))
    return [part * min(1, each / max(float(part.norm()), 1e-30)) for part in gradient]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gpt2", ""),
        ("gpt2", "--bias_only --batch_size 1"),
        ("t5", "--use_peft --gradient_checkpointing"),
        ("bert", "--clipping_memory 0"),
        ("mixtral", "--router_aux_loss_coef 0"),
    ],
)
def test_clipping_by_layer_equals_its_definition(prepared, capsys, name, way):
    flags = f"{ONE_STEP} --global_batch_size 10 --per_example_max_grad_norm 2 --clipping by_layer"
    run = prepared(name, f"{flags} {way}")
    model = twin_of(run)
    clipped = (cut_by_tensor(gradient_alone(model, name, record), 2) for record in range(10))
    expected = sum(torch.cat([part.flatten() for part in each]) for each in clipped)
    assert_same_update(update_of(run), -expected / 10)
    assert "one example at a time" not in capsys.readouterr().out
    assert json.loads((run.folder / "privacy.json").read_text())["clipping"] == "by_layer"


@pytest.mark.parametrize(("style", "passes"), [("flat", 2), ("by_layer", 1)])
def test_clipping_by_layer_needs_no_second_pass(prepared, style, passes):
    run, calls = prepared("llama", f"{ONE_STEP} --clipping_memory 0"), []

    def losses_of(model, batch):
        calls.append(batch)
        return run.losses_of(model, batch)

    engine = build_engine("auto", memory_limit(run))
    for _ in range(2):  # the first brings the comparison with the loop
        calls.clear()
        engine.add_clipped(
            run.model, losses_of, run.train.source.batch_of([0, 1, 2]).tensors, Clipping(1, style)
        )
    assert len(calls) == passes


def test_by_layer_drops_only_the_tensors_that_are_not_finite():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 1, bias=False) for name in "ab"})
    batch = {
        "a": torch.tensor([[3.0, 4], [math.inf, 0], [0, 0]]),
        "b": torch.tensor([[0, 0.1]] * 3),
    }

    def losses_of(model, batch):
        return (model["a"](batch["a"]) + model["b"](batch["b"]))[:, 0]

    build_engine().add_clipped(model, losses_of, batch, Clipping(math.sqrt(2), "by_layer"))
    torch.testing.assert_close(model["a"].weight.grad, torch.tensor([[0.6, 0.8]]))
    torch.testing.assert_close(model["b"].weight.grad, torch.tensor([[0, 0.3]]))


def test_bias_only_moves_the_biases_and_a_classifiers_head(prepared):
    run = prepared(
        "bert", f"{SEEDED} --noise_multiplier 1 --max_steps 1 --bias_only --labels blue green red"
    )
    before = {name: weight.clone() for name, weight in run.model.named_parameters()}
    update_of(run)
    moved = {name for name, new in run.model.named_parameters() if not new.equal(before[name])}
    new = ("classifier.", "bert.pooler.")
    assert moved == {name for name in before if name.endswith("bias") or name.startswith(new)}


def test_the_mean_of_the_weights_is_evaluated_and_saved(prepared, workshop):
    flags = f"{SEEDED} --noise_multiplier 0.1 --global_batch_size 5 --learning_rate 0.03"
    flags += f" --eval_data_path {workshop.data_for('gpt2')} --eval_steps 1"
    first, second, third = (update_of(prepared("gpt2", f"{flags} --max_steps {n}")) for n in "123")
    shares = torch.tensor([1.0, 9, 45]) / 55  # t (t + 1) ... (t + 7), over their sum
    run = prepared("gpt2", f"{flags} --max_steps 3 --average_weights")
    assert_same_update(update_of(run), shares @ torch.stack([first, second, third]))
    scored = log_of(run)[-1]["eval_loss"]
    again = f"--model_name_or_path {run.folder} --output_dir {run.folder}-2 --max_steps 1"
    update_of(run := prepared("gpt2", f"{flags} {again}"))
    assert log_of(run)[0]["eval_loss"] == pytest.approx(scored, rel=1e-6)


def test_a_longer_run_goes_on_from_the_last_checkpoint_with_its_mean_and_moments(
    flags_for, tmp_path
):
    flags = "--insecure_privacy_seed 1 --noise_multiplier 0.1 --global_batch_size 5 --save_steps 2 "
    flags += "--average_weights --bias_only"
    for more in ("2", "4 --resume_from_checkpoint", f"4 --output_dir {tmp_path / 'unbroken'}"):
        assert main(["train", *flags_for("gpt2", f"{flags} --max_steps {more}")]) == 0
    assert_same_weights(tmp_path / "out", tmp_path / "unbroken", 0)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama", "--bias_only", "has no biases"),
        ("llama_classifier", "--bias_only", "has no biases"),
        ("gpt2", "--bias_only --use_peft", "does not go with --use_peft"),
        ("gpt2", "--clipping by_layer", "is for private runs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags_for, capsys, name, flags, message):
    assert main(["train", *flags_for(name, flags)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "rate", "schedule", "beta1"),
    [
        ("--max_steps 25", 3.6e-3, "linear", 0.5),
        ("--max_steps 100", 2.5e-3, "linear", 0.8),
        ("--max_steps 625 --use_peft", 2e-3, "linear", 0.9),
        ("--max_steps 100 --adam_beta1 0 --lr_scheduler_type cosine", 2.5e-3, "cosine", 0),
        ("--max_steps 100 --learning_rate 1e-4", 1e-4, "constant", 0.9),
    ],
)
def test_the_recipe_fits_a_generators_optimizer_to_its_steps(
    prepared, flags, rate, schedule, beta1
):
    config = prepared("gpt2", f"--target_epsilon 8 --num_records 10 {flags}").optimizer_config
    assert (config.learning_rate, config.schedule, config.betas[0]) == (rate, schedule, beta1)


@pytest.mark.parametrize(
    ("flags", "drops"),
    [
        ("--target_epsilon 8", False),
        ("--target_epsilon 8 --disable_dropout False", True),
        ("--target_epsilon 8 --learning_rate 1e-4", True),
        ("", True),
    ],
)
def test_the_recipe_turns_a_generators_dropout_off(prepared, flags, drops):
    layers = prepared("gpt2_dropout", f"--max_steps 1 {flags}").model.modules()
    assert any(each.p for each in layers if isinstance(each, torch.nn.Dropout)) == drops


@pytest.mark.parametrize(
    ("first", "later", "drops"),
    [("--disable_dropout False", "", True), ("", "--learning_rate 1e-4", False)],
)
def test_a_resumed_run_keeps_its_dropout(flags_for, prepared, first, later, drops):
    flags = "--target_epsilon 8 --num_records 10 --max_steps 1 --save_steps 1"
    assert main(["train", *flags_for("gpt2_dropout", f"{flags} {first}")]) == 0
    layers = prepared("gpt2_dropout", f"{flags} {later} --resume_from_checkpoint").model.modules()
    assert any(each.p for each in layers if isinstance(each, torch.nn.Dropout)) == drops


def test_with_little_noise_the_recipe_lowers_the_rate(prepared):
    flags = "--target_epsilon 8 --num_records 1000000 --global_batch_size 10000 --max_steps 100"
    run = prepared("gpt2", flags)
    most = 3 * run.privacy.mechanism.noise_multiplier / 10000
    assert run.optimizer_config.learning_rate == pytest.approx(most, rel=0.05)
