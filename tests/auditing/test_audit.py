"""The audit stays under the claim on the real pipeline, and goes over it for each planted fault."""

import json
import re

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant

from tests.distributed.crew import run
from truetune.auditing.canaries import Canary, CanaryDataset, PlantedLosses
from truetune.auditing.lower_bound import bound_from, lower_bound
from truetune.cli import main
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.gradients.api import backward_clipped
from truetune.gradients.clipping import core
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.randomness import SecretKey
from truetune.tasks.registry import task_named
from truetune.training.batching.source import TokenDataset

FLAGS = "--target_epsilon 1 --canaries 150 --global_batch_size 311 --max_steps 1 --batch_size 311 "
FLAGS += "--confidence 0.999 --compare_without_privacy False"


def audit_in(folder):
    return json.loads((folder / "out" / "audit.json").read_text())


@pytest.mark.parametrize(
    ("ranks", "mesh"),
    [(1, ""), (2, "--fsdp"), (2, "--privacy_engine"), (2, "--privacy_engine --fsdp")],
)
def test_the_real_pipeline_stays_under_its_claim(flags_for, tmp_path, ranks, mesh):
    said = run(["audit", *flags_for("gpt2", f"{FLAGS} {mesh}")], ranks)
    assert "one example at a time" not in said
    found = audit_in(tmp_path)
    assert found["claimed_epsilon"] == pytest.approx(1, abs=0.01)
    assert found["gradient_canaries"]["epsilon"] < 1 < found["gradient_canaries"]["most"]
    assert not list(tmp_path.glob("out*/**/*.safetensors"))


# A noised count would leave some canaries undrawn. At this confidence, guessing the top and bottom
# quarters right is enough to refute, however the canaries' coins fall.
REFUTING = f"{FLAGS} --num_records 10 --confidence 0.99"
FAULTS = {
    "no clipping": (core, "clip_factors", lambda norms, _: torch.ones_like(norms)),
    "noise divided twice": (
        Mechanism,
        "noise_std",
        property(
            lambda self: self.noise_multiplier * self.max_grad_norm / self.expected_batch_size
        ),
    ),
    "a known seed": (SecretKey, "shared", lambda _: SecretKey.insecure(42)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_refutes_the_claim(flags_for, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    assert main(["audit", *flags_for("gpt2", REFUTING)]) == 1
    assert audit_in(tmp_path)["gradient_canaries"]["epsilon"] > 1


@pytest.mark.filterwarnings("error:optimizer.step.. now takes")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows_through_the_engine(flags_for, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    monkeypatch.delattr("truetune.auditing.audit.train")
    assert main(["audit", *flags_for("gpt2", f"{REFUTING} --privacy_engine")]) == 1
    assert audit_in(tmp_path)["gradient_canaries"]["epsilon"] > 1


def test_the_claim_is_the_engines_own_for_the_steps_asked_for(flags_for, tmp_path, capsys):
    flags = "--privacy_engine --noise_multiplier 2 --canaries 50 --global_batch_size 28 "
    flags += "--batch_size 40 --max_steps 5 --target_delta 1e-5 --compare_without_privacy False"
    assert main(["audit", *flags_for("gpt2", f"{flags} --confidence 0.9999")]) == 0
    opacus = PRVAccountant()
    opacus.history = [(2, 1 / int(re.search(r"drawing 1 in (\d+)", capsys.readouterr().out)[1]), 5)]
    assert audit_in(tmp_path)["claimed_epsilon"] == pytest.approx(
        opacus.get_epsilon(1e-5), abs=0.02
    )


@pytest.mark.parametrize(
    "option", ["--user_column who", "--clipping_memory 0", "--insecure_privacy_seed 0"]
)
def test_what_the_engine_lacks_is_refused(flags_for, capsys, option):
    assert main(["audit", *flags_for("gpt2", f"{FLAGS} --privacy_engine {option}")]) == 2
    assert f"PrivacyEngine has nothing like {option.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("llama", "--clipping by_layer"),
        ("llama", "--clipping by_layer --privacy_engine"),
        ("gpt2", "--bias_only --canaries 50"),
    ],
)
def test_too_little_noise_shows_under_other_options(flags_for, monkeypatch, capsys, name, option):
    monkeypatch.setattr(
        Mechanism, "noise_std", property(lambda it: it.noise_multiplier * it.max_grad_norm / 40)
    )
    flags = f"{FLAGS.replace('epsilon 1', 'epsilon 0.5')} {option} --confidence 0.9"
    assert main(["audit", *flags_for(name, flags)]) == 1
    assert "one example at a time" not in capsys.readouterr().out


def test_text_canaries_and_the_secret_show_when_there_is_no_noise(flags_for, tmp_path):
    flags = "--noise_multiplier 0 --insecure_privacy_seed 1 --canaries 50 --secret_copies 10 "
    flags += "--global_batch_size 120 --batch_size 120 --max_steps 25 --learning_rate 0.03"
    assert main(["audit", *flags_for("gpt2", flags)]) == 0
    found = audit_in(tmp_path)
    assert found["text_canaries"]["epsilon"] > 0.5
    assert found["secret_without_privacy"] == {"rank": 1, "is_written": True}


def test_all_right_out_of_a_hundred_gives_the_bound_of_randomised_response():
    chance = 0.05 ** (1 / 100)
    assert lower_bound(100, 100, 100, 0, 0.05) == pytest.approx(np.log(chance / (1 - chance)), 1e-3)
    assert lower_bound(100, 100, 100, 1e-3, 0.05) < lower_bound(100, 100, 100, 0, 0.05)


def test_randomised_response_is_seldom_bounded_above_its_epsilon_and_often_near_it():
    draw, bounds = np.random.default_rng(0), []
    for _ in range(12):
        are_in = draw.random(1000) < 0.5
        answers = are_in ^ (draw.random(1000) < 1 / (1 + np.e**2))
        bounds.append(bound_from(answers + draw.random(1000) / 9, are_in, 0, 0.05).epsilon)
    assert np.mean(np.array(bounds) > 2) < 0.1
    assert np.median(bounds) > 1.6


def test_users_stay_themselves_among_the_canaries():
    real = TokenStore.of(
        TokenizedExample({"input_ids": [5, 6], "labels": [5, 6]}, 1, user=user)
        for user in (70, 80, 70)
    )
    planted = CanaryDataset.among(
        TokenDataset(real, task_named("causal_lm"), 0, real[0]), [Canary(real[0])] * 2
    )
    assert planted.items.users.tolist() == [70, 80, 70, 1, 2]


def test_a_batch_of_nothing_but_gradient_canaries_takes_the_trace():
    model, yes = torch.nn.Linear(4, 4), torch.ones(3, dtype=torch.bool)
    losses_of = PlantedLosses(lambda model, batch: model(batch["x"]).sum(1), ("weight",), 10.0)
    batch = {"x": torch.ones(3, 4), "counts": ~yes, "pushes": yes}
    result = backward_clipped(model, losses_of, batch | {"coordinate": torch.tensor([9, 2, 7])})
    assert result.method == "trace"
    expected = torch.zeros(16).index_fill(0, torch.tensor([9, 2, 7]), 1)
    torch.testing.assert_close(model.weight.grad.flatten(), expected)
