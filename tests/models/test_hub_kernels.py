"""transformers is told that the device is CUDA, and a stand-in takes the Hub's place."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from torch import nn

import truetune
from truetune.cli import main
from truetune.gradients.preconditions import disable_hub_kernels
from truetune.models.from_pretrained import load_config, load_model
from truetune.models.objectives.task_loss import evaluating
from truetune.models.source import ModelSource
from truetune.opacus import PrivacyEngine
from truetune.tasks.registry import task_named

IDS = torch.tensor([[5, 6, 7], [8, 9, 10]])


class StandIn(nn.Module):
    def forward(self, *args, **kwargs):
        raise AssertionError("a Hub kernel ran")


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that were asked of the Hub."""
    repositories = []

    def fetch(repository, _):
        repositories.append(repository)
        return StandIn

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_device_type", lambda _: "cuda")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_, **__: (9, 0))
    monkeypatch.setattr("kernels._internals.layer.layer._get_layer_memoize", fetch)
    return repositories


@pytest.fixture
def own_model(workshop, fetched):
    """As a user loads it, with the kernels already in."""
    model = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
    with pytest.raises(AssertionError, match="a Hub kernel ran"):
        model(IDS)
    fetched.clear()
    return model


def losses_of(model, batch):
    return model(batch["input_ids"]).logits.square().mean((1, 2))


def test_no_command_fetches_a_kernel(flags_for, workshop, tmp_path, fetched):
    out, data = str(tmp_path / "out"), str(workshop.data_for("llama"))
    flags = flags_for("llama", f"--max_steps 1 --use_peft --eval_data_path {data}")
    assert main(["train", *flags]) == 0
    assert main(["generate", out, "--prompt", "w1", "--max_new_tokens", "1", "--use_cpu"]) == 0
    assert main(["evaluate", out, "--data_path", data, "--use_cpu"]) == 0
    assert not fetched


def test_trainer_runs_a_users_model_as_it_is_written(own_model, fetched, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    arguments = truetune.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True)
    trainer = truetune.Trainer(own_model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    trainer.evaluate()
    assert not fetched


def test_evaluating_leaves_no_kernel_in(own_model, fetched):
    own_model.train()
    fetched.clear()
    with evaluating(own_model):
        own_model(IDS)
    own_model(IDS)
    assert not fetched


def test_a_wrapped_model_keeps_its_users_patch_and_loses_the_kernels(own_model, workshop, fetched):
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        workshop.model("llama"), use_kernels=False
    )
    for model in (own_model, plain):
        model.model.layers[0].mlp.forward = torch.tanh
    wrapped = peft.get_peft_model(own_model, peft.LoraConfig(target_modules=["q_proj"]))
    disable_hub_kernels(nn.Sequential(wrapped))
    assert torch.equal(wrapped.train().eval()(IDS).logits, plain(IDS).logits)
    assert not fetched


def test_a_patch_on_a_layer_that_has_kernels_is_kept(workshop):
    model = transformers.AutoModelForCausalLM.from_pretrained(workshop.model("llama"))
    model.model.norm.forward = torch.zeros_like
    disable_hub_kernels(model)
    assert not model.train()(IDS).logits.any()


@pytest.mark.parametrize(
    "asked",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_config_file_cannot_ask_for_a_kernel(workshop, tmp_path, asked):
    folder = shutil.copytree(workshop.model("mixtral"), tmp_path / "model")
    source = ModelSource(str(folder))
    usual = load_model(source, load_config(source), task_named("causal_lm")).model
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | asked))
    model = load_model(source, load_config(source), task_named("causal_lm")).model
    assert torch.equal(model(IDS).logits, usual(IDS).logits)


def test_backward_clipped_runs_a_users_model_as_it_is_written(own_model, fetched):
    truetune.backward_clipped(own_model, losses_of, {"input_ids": IDS})
    own_model.train()(IDS)
    assert not fetched


def test_check_runs_a_users_model_as_it_is_written(own_model, fetched):
    assert truetune.check(own_model, losses_of, {"input_ids": IDS}).ok
    assert not fetched


def test_privacy_engine_runs_a_users_model_as_it_is_written(own_model, fetched):
    model, optimizer, loader = PrivacyEngine().make_private(
        module=own_model,
        optimizer=torch.optim.SGD(own_model.parameters()),
        data_loader=torch.utils.data.DataLoader([{"input_ids": ids} for ids in IDS], 2),
        noise_multiplier=1,
        max_grad_norm=1,
    )
    for batch in loader:
        losses_of(model.train(), batch).mean().backward()
        optimizer.step()
    assert not fetched
