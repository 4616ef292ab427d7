"""Models as scripts hand them over: in eval mode, with adapters, quantised, or by name."""

import peft
import pytest
import torch
import transformers
from torch import nn

import truetune
from tests.compat.trainer.test_private import Regressor, point_sets
from tests.models.tiny import records
from tests.training.by_hand import flat
from truetune.errors import InputError


@pytest.mark.parametrize("fields", [{}, {"noise_multiplier": 0}])
def test_every_step_has_dropout_and_evaluate_turns_it_off(parts, arguments, fields):
    given, modes = parts("gpt2_dropout"), []

    class Watching(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            modes.append(all(module.training for module in model.modules()))
            model.eval()

    trainer = truetune.Trainer(args=arguments(max_steps=2, **fields), callbacks=[Watching], **given)
    trainer.train()
    trainer.model.train()
    trainer.evaluate()
    assert modes == [True, True]
    assert not trainer.model.training


def test_a_private_run_leaves_a_batch_norm_in_eval_mode(arguments):
    model, args = Regressor(nn.BatchNorm1d).eval(), arguments(noise_multiplier=0, max_steps=1)
    truetune.Trainer(model, args, None, point_sets([2] * 9)).train()
    assert model.training
    assert not model.layers[1].running_mean.any()


def test_a_learned_prompt_trains_on_text(workshop, arguments):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    trainer = truetune.SFTTrainer(
        str(workshop.model("llama")), arguments(max_steps=1), peft_config=prompt
    )
    trainer.train_dataset, before = records("text"), flat(trainer.model)
    trainer.train()
    assert (flat(trainer.model) != before).all()


@pytest.mark.parametrize(("name", "task"), [("bert", None), ("roberta", "SEQ_CLS")])
def test_a_regressor_by_name_loads_back_with_its_new_layers(workshop, arguments, name, task):
    path, ids = str(workshop.model(name)), torch.tensor([[5, 6, 7]])
    args = arguments(max_steps=1, model_init_kwargs={"num_labels": 1})
    data = [{"input_ids": [5, 6 + k], "label": k / 3} for k in range(4)]
    trainer = truetune.Trainer(path, args, None, data, peft_config=peft.LoraConfig(task_type=task))
    trainer.train()
    base = transformers.AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
    loaded = peft.PeftModel.from_pretrained(base, args.output_dir)
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits)


def test_a_model_that_bitsandbytes_quantised_needs_adapters(parts, arguments):
    given, four_bits = parts("llama"), transformers.BitsAndBytesConfig(load_in_4bit=True)
    given["model"] = transformers.AutoModelForCausalLM.from_pretrained(
        given["model"].name_or_path, quantization_config=four_bits, device_map="cpu"
    )
    with pytest.raises(InputError, match="Pass peft_config"):
        truetune.Trainer(args=arguments(), **given).train()
    trainer = truetune.Trainer(args=arguments(), peft_config=peft.LoraConfig(), **given)
    assert trainer.evaluate()["eval_loss"] > (trainer.train(), trainer.evaluate())[1]["eval_loss"]


def test_a_learned_prefixs_cache_is_not_a_prediction(parts, arguments):
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    trainer = truetune.Trainer(args=arguments(), peft_config=prefix, **parts("llama"))
    assert trainer.predict(trainer.eval_dataset).predictions.ndim == 3
