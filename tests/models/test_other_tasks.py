"""The commands on `Trainer` runs whose script built the model."""

import re

import peft
import pytest
import torch
import transformers as tf
from PIL import Image

import truetune
from truetune.cli import main

IDS = [5, 9, 7, 11]
PRIVATE = {"noise_multiplier": 1.0, "num_records": 4}


def tagger(workshop):
    names = {"id2label": dict(enumerate(["O", "B", "I"]))}
    model = tf.AutoModelForTokenClassification.from_pretrained(workshop.model("gpt2"), **names)
    return model, {"input_ids": IDS, "labels": [0, 1, 2, 0]}, "TOKEN_CLS", "w1/[OBI] w2/[OBI]"


def regressor(workshop):
    auto = tf.AutoModelForSequenceClassification
    model = auto.from_pretrained(workshop.model("roberta"), num_labels=1)
    return model, {"input_ids": IDS, "labels": 0.7}, "SEQ_CLS", r"-?\d+\.\d+"


def multi_labeller(workshop):
    auto = tf.AutoModelForSequenceClassification
    model = auto.from_pretrained(workshop.model("roberta"), num_labels=3)
    return (
        model,
        {"input_ids": IDS, "labels": [1.0, 0.0, 1.0]},
        "SEQ_CLS",
        r"(LABEL_\d\t[\d.]+\t?)*",
    )


def image_classifier(workshop):
    if not (folder := workshop.folder / "vit").exists():
        size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        config = tf.ViTConfig(**size, num_attention_heads=2, image_size=4, patch_size=2)
        tf.ViTModel(config).save_pretrained(folder)
    model = tf.ViTForImageClassification.from_pretrained(folder, num_labels=3)
    return model, {"pixel_values": torch.rand(3, 4, 4), "labels": 2}, None, r"LABEL_\d\t[\d.]+"


@pytest.mark.parametrize("has_adapters", [False, True])
@pytest.mark.parametrize("case", [tagger, regressor, multi_labeller, image_classifier])
def test_export_gives_the_trained_model_and_generate_finds_its_task(
    workshop, tmp_path, capsys, case, has_adapters
):
    model, record, peft_task, answer = case(workshop)
    kind, labels = type(model), model.config.id2label
    if has_adapters:
        saved = None if peft_task else ["classifier"]
        layers = ["c_attn", "query", "q_proj"]
        lora = peft.LoraConfig(task_type=peft_task, target_modules=layers, modules_to_save=saved)
        model = peft.get_peft_model(model, lora)
    out, whole = tmp_path / "out", tmp_path / "whole"
    fields = PRIVATE if case is tagger else {}
    arguments = truetune.TrainingArguments(
        str(out), max_steps=2, learning_rate=0.05, use_cpu=True, **fields
    )
    tokenizer = tf.AutoTokenizer.from_pretrained(workshop.model("bert"))
    if case is image_classifier:
        tokenizer = tf.ViTImageProcessorPil(size={"height": 4, "width": 4})
    rows, collate = [record] * 4, tf.default_data_collator
    truetune.Trainer(model, arguments, collate, rows, processing_class=tokenizer).train()

    assert main(["export", str(out), "--output_dir", str(whole)]) == 0
    exported, inputs = kind.from_pretrained(whole), collate([record])
    del inputs["labels"]
    torch.testing.assert_close(exported(**inputs).logits, model.eval()(**inputs).logits)
    assert exported.config.id2label == labels
    if fields:
        assert main(["epsilon", str(whole)]) == 0
    prompt = "w1 w2"
    if case is image_classifier:
        Image.new("RGB", (9, 7), "red").save(prompt := tmp_path / "red.png")
    answers = []
    for folder in (out, whole):
        capsys.readouterr()
        assert main(["generate", str(folder), "--use_cpu", "--prompt", str(prompt)]) == 0
        answers.append(re.sub(r"(\.\d\d)\d+", r"\1", capsys.readouterr().out))
    assert answers[0] == answers[1]
    assert re.fullmatch(answer, answers[0].strip())


@pytest.mark.parametrize(
    ("name", "saved", "is_upcast", "fields"),
    [
        ("llama", ["lm_head"], False, {"bf16": False}),
        ("llama", ["lm_head"], False, {"bf16": True, **PRIVATE}),
        ("llama", ["lm_head"], True, {"bf16": False, **PRIVATE}),
        ("gpt2", ["lm_head", "wte"], False, {"bf16": True, **PRIVATE}),
    ],
)
def test_a_bf16_model_trains_with_whole_layers_beside_its_adapters(
    workshop, tmp_path, name, saved, is_upcast, fields
):
    model = tf.AutoModelForCausalLM.from_pretrained(workshop.model(name), dtype=torch.bfloat16)
    before = model.lm_head.weight.detach().float().clone()
    lora = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=saved)
    adapted = peft.get_peft_model(model, lora)
    head = model.lm_head.modules_to_save["default"]
    if is_upcast:
        head.float()
    arguments = truetune.SFTConfig(
        str(tmp_path / "out"), max_steps=1, learning_rate=0.01, use_cpu=True, **fields
    )
    rows = [{"text": text} for text in ("w1 w2 w3", "w4 w5", "w6", "w7 w8 w9 w1")]
    truetune.SFTTrainer(adapted, arguments, train_dataset=rows).train()
    assert head.weight.dtype == torch.float32
    # Adam's first step has the length of the learning rate.
    assert (head.weight - before).abs().max().item() == pytest.approx(0.01, rel=0.1)
    assert main(["export", str(tmp_path / "out"), "--output_dir", str(tmp_path / "whole")]) == 0
