"""A model's name may stand for adapters, for 4-bit weights, or for a model with its own code."""

import json
import shutil

import datasets
import peft
import pytest
import torch
import transformers

import truetune
from tests.compat.trainer.test_private import ONE_STEP, by_definition, models_own, statement_in
from tests.models.tiny import LABELS, records
from tests.training.by_hand import assert_same_update, flat
from truetune.errors import InputError

IDS = torch.tensor([[5, 6, 7]])
CODE = """
import transformers


class DoubledConfig(transformers.GPT2Config):
    model_type = "doubled"


class DoubledForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = DoubledConfig

    def __init__(self, config):
        super().__init__(config)
        self.transformer = transformers.GPT2Model(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, labels=None):
        hidden = self.transformer(input_ids, attention_mask=attention_mask, use_cache=False)[0]
        logits = 2 * hidden @ self.transformer.wte.weight.T
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1])
        return transformers.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)
"""


def logits_of(model):
    return model.eval()(IDS).logits


def test_adapters_go_on_from_where_they_were_and_epsilon_adds_up(
    workshop, arguments, tmp_path, capsys
):
    base, rows, fields = str(workshop.model("llama")), records("text"), {"target_epsilon": 3}
    fields |= {"max_steps": 1}
    args, lora = arguments(folder="first", **fields), peft.LoraConfig(r=2)
    first = truetune.Trainer(base, args, None, rows, peft_config=lora)
    first.train()
    second = truetune.Trainer(args.output_dir, arguments(**fields), None, rows, peft_config=lora)
    assert "own config: peft_config" in capsys.readouterr().out
    assert torch.equal(flat(second.model), flat(first.model))
    second.args.max_steps = 2
    second.train()
    assert not torch.equal(flat(second.model), flat(first.model))
    assert statement_in(tmp_path / "out")["epsilon"] > 3.5
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits_of(loaded), logits_of(second.model))


def test_a_classifiers_adapters_keep_their_head(parts, workshop, arguments):
    data = parts("bert")["train_dataset"].cast_column("label", datasets.ClassLabel(names=LABELS))
    args, lora = arguments(folder="first", max_steps=1), peft.LoraConfig(task_type="SEQ_CLS")
    first = truetune.Trainer(str(workshop.model("bert")), args, None, data, peft_config=lora)
    first.train()
    second = truetune.Trainer(args.output_dir, arguments(max_steps=1), None, data)
    torch.testing.assert_close(logits_of(second.model), logits_of(first.model))
    assert second.train().global_step == 1


@pytest.mark.parametrize("peft_config", [None, peft.LoraConfig(r=2)], ids=["usual", "given"])
def test_a_stored_4_bit_model_gets_adapters(workshop, arguments, tmp_path, peft_config):
    folder = shutil.copytree(workshop.model("llama"), tmp_path / "four")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        workshop.model("llama"), quantization_config=four_bits, device_map="cpu"
    )
    plain.save_pretrained(folder)
    rows = records("text")
    trainer = truetune.Trainer(str(folder), arguments(), None, rows, rows, peft_config=peft_config)
    torch.testing.assert_close(logits_of(trainer.model), logits_of(plain), atol=0.05, rtol=0)
    assert any(weight.dtype == torch.uint8 for weight in trainer.model.parameters())
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    stored = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert stored["r"] == (2 if peft_config else 16)


@pytest.fixture
def own_code(workshop, tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "doubled")
    (folder / "doubled.py").write_text(CODE)
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "DoubledConfig", "AutoModelForCausalLM": "DoubledForCausalLM"}
    config["auto_map"] = {auto: f"doubled.{name}" for auto, name in classes.items()}
    config |= {"model_type": "doubled", "architectures": ["DoubledForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    "trust", [{"trust_remote_code": True}, {"model_init_kwargs": {"trust_remote_code": True}}]
)
def test_a_models_own_code_runs_only_if_it_is_trusted(own_code, arguments, tmp_path, trust):
    rows = [{"input_ids": list(range(5, 8 + k))} for k in range(10)]
    with pytest.raises(InputError, match="trust_remote_code"):
        truetune.Trainer(own_code, arguments(), None, rows)
    trainer = truetune.Trainer(own_code, arguments(**ONE_STEP, **trust), None, rows)
    assert type(trainer.model).__name__ == "DoubledForCausalLM"
    ids = (torch.tensor([row["input_ids"]]) for row in rows)
    alone = [{"input_ids": each, "labels": each} for each in ids]
    expected, before = by_definition(trainer.model, models_own, alone), flat(trainer.model)
    trainer.train()
    assert_same_update(flat(trainer.model) - before, expected)
    assert "doubled.py" in statement_in(tmp_path / "out")["sha256"]
