"""`train` and `Trainer` replay by default, and their weights are the trace's to the bit."""

import pytest
import torch

import truetune
from tests.compat.trainer.conftest import arguments, parts  # noqa: F401
from tests.distributed.crew import saved_weights
from truetune.cli import main
from truetune.gradients.replay import cache
from truetune.gradients.traced_engine import TracedEngine

STEPS = "--max_steps 6 --global_batch_size 8 --batch_size 2 --bf16"
PRIVATE = "--noise_multiplier 0.005 --per_example_max_grad_norm 1 --insecure_privacy_seed 5"


@pytest.fixture
def beside_the_trace(monkeypatch):
    def compare(train):
        usual, results, problems = TracedEngine.add_clipped, [], set()

        def add_clipped(self, *given):
            results.append(usual(self, *given))
            problems.add(self.recordings.problem)
            return results[-1]

        monkeypatch.setattr(TracedEngine, "add_clipped", add_clipped)
        replayed = train("replayed")
        assert any(result.replayed for result in results), problems
        monkeypatch.setattr(cache, "_MOST_RECORDINGS", 0)
        assert torch.equal(replayed, train("traced"))

    return compare


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("t5", ""),
        ("llama", "--use_peft --gradient_checkpointing"),
        ("bert", "--labels blue green red --class_weights 1 2 3"),
    ],
)
def test_the_command_line(beside_the_trace, flags_for, tmp_path, model, options):
    def train(name):
        flags = flags_for(model, f"{STEPS} {PRIVATE} {options} --output_dir {tmp_path / name}")
        assert main(["train", *flags]) == 0
        return saved_weights(tmp_path / name)

    beside_the_trace(train)


@pytest.mark.parametrize("model", ["gpt2", "bert"])
def test_trainer(beside_the_trace, parts, arguments, model):  # noqa: F811
    def train(name):
        private = {"noise_multiplier": 0.005, "insecure_privacy_seed": 5, "bf16": True}
        steps = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
        trainer = truetune.Trainer(args=arguments(folder=name, **private, **steps), **parts(model))
        trainer.train()
        return torch.cat([weight.flatten() for weight in trainer.model.parameters()])

    beside_the_trace(train)
