"""What training writes loads without truetune, and is the model that was trained."""

import io
import json
import shutil

import peft
import pytest
import torch
import transformers as tf

from tests.models.tiny import LABELS, STOP, records_for
from tests.training.by_hand import batch_of
from truetune.cli import main
from truetune.models.for_inference import LoadedModel
from truetune.training.terminal import Terminal
from truetune.training.train import train

HEADS = {
    "gpt2": "CausalLM",
    "t5": "Seq2SeqLM",
    "bert": "SequenceClassification",
    "roberta": "SequenceClassification",
    "llama_classifier": "SequenceClassification",
}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_the_output_loads_in_plain_transformers_or_peft(prepared, name, lora):
    run = prepared(name, f"--max_steps 2 --learning_rate 0.01 --use_peft {lora}")
    train(run, Terminal())
    if lora:
        classes = {"num_labels": len(LABELS)} if run.task_info.labels else {}
        plain = getattr(peft, f"AutoPeftModelFor{HEADS[name]}").from_pretrained(
            run.folder, **classes
        )
    else:
        plain = getattr(tf, f"AutoModelFor{HEADS[name]}").from_pretrained(run.folder)
    batch = batch_of(name, [0])
    expected = run.losses_of.logits(run.model.eval(), batch)
    torch.testing.assert_close(plain(**batch).logits, expected)
    ours = LoadedModel.read(str(run.folder)).model
    torch.testing.assert_close(run.losses_of.logits(ours, batch), expected)
    assert tf.AutoTokenizer.from_pretrained(run.folder).pad_token_id is not None


def test_the_saved_config_has_the_cache_on_and_no_frozen_stop_token(prepared):
    run = prepared("gpt2", "--max_steps 1 --gradient_checkpointing")
    train(run, Terminal())
    config = tf.AutoConfig.from_pretrained(run.folder)
    assert config.use_cache
    assert config.pad_token_id is None
    assert tf.GenerationConfig.from_pretrained(run.folder).pad_token_id == STOP


def test_a_classifier_keeps_its_labels_and_their_order_when_trained_again(prepared, tmp_path):
    train(prepared("bert", "--max_steps 1 --labels red blue green"), Terminal())
    first = (tmp_path / "out").rename(tmp_path / "first")
    assert tf.AutoConfig.from_pretrained(first).id2label == {0: "red", 1: "blue", 2: "green"}
    assert prepared("bert", f"--model_name {first}").task_info.labels == ("red", "blue", "green")
    wider = prepared("bert", f"--model_name {first} --labels red blue green pink")
    assert wider.model.classifier.out_features == 4


def test_a_generation_config_that_transformers_will_not_save_does_not_lose_the_run(
    prepared, workshop, tmp_path
):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    run = prepared("gpt2", f"--model_name {folder} --max_steps 1")
    train(run, Terminal())
    assert tf.GenerationConfig.from_pretrained(run.folder).eos_token_id == STOP


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")  # lm_head is untied on purpose
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2", ""),
        ("t5", "--use_peft --lora_modules_to_save lm_head"),
        ("bert", "--use_peft"),
        ("llama_classifier", ""),
    ],
)
def test_generate_gives_back_what_was_learnt_by_heart(
    flags_for, tmp_path, capsys, monkeypatch, name, flags
):
    learn = "--max_steps 60 --learning_rate 0.02 --logging_steps 100"
    records, data = records_for(name)[:3], tmp_path / "three.jsonl"
    data.write_text("\n".join(map(json.dumps, records)))
    assert main(["train", *flags_for(name, f"{learn} {flags} --data_path {data}")]) == 0
    prompts, answers = zip(*(record.values() for record in records), strict=True)
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(prompts).encode())))
    assert main(["generate", str(tmp_path / "out")]) == 0
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == list(answers)


def test_sampling_is_repeatable_only_with_a_seed(workshop, capsys):
    def sample(*flags):
        model = str(workshop.model("gpt2"))
        assert main(["generate", model, "--prompt", "w1", "--do_sample", *flags]) == 0
        return capsys.readouterr().out

    assert sample("--seed", "1") == sample("--seed", "1")
    assert len({sample() for _ in range(5)}) > 1
