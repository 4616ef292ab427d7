"""What the example scripts of transformers and TRL ask of a Trainer, and of its arguments."""

import dataclasses
import json
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import trl
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

import truetune
from tests.compat.trainer.test_private import (
    ONE_STEP,
    Regressor,
    assert_follows_the_definition,
    by_definition,
    models_own,
    point_sets,
    statement_in,
)
from tests.models.tiny import records
from tests.training.by_hand import assert_same_update, flat
from truetune.errors import InputError
from truetune.privacy.release import verified_statement

PRIVATE = {"noise_multiplier": 1, "max_steps": 1}


def test_a_scripts_own_flags_do_not_collide_with_ours():
    names = ("trust_remote_code", "max_seq_length", "max_length", "pad_token", "load_in_4bit")
    own = dataclasses.make_dataclass("Own", [(name, str, "") for name in names])
    parser = transformers.HfArgumentParser((own, truetune.Seq2SeqTrainingArguments))
    theirs, ours = parser.parse_args_into_dataclasses(["--max_length=7", "--target_epsilon=3"])
    assert (theirs.max_length, ours.target_epsilon) == ("7", 3)
    assert ours.parallel_mode.value == "not_parallel"


def test_the_constructors_take_the_fields_that_parsers_do_not_see():
    args = truetune.TrainingArguments("out", max_seq_length=7, load_in_4bit=True)
    assert dataclasses.replace(args, seed=1).max_length == 7
    assert truetune.SFTConfig("out", load_in_4bit=True).to_dict()["load_in_4bit"] is True
    with pytest.raises(TypeError, match="target_epsilom"):
        truetune.TrainingArguments("out", target_epsilom=1)


@pytest.mark.parametrize("more", ["", "--use_peft --load_in_4bit --noise_multiplier 1"])
def test_trls_parser_and_model_options(workshop, tmp_path, capsys, more):
    parser = trl.TrlParser((trl.ScriptArguments, truetune.SFTConfig, trl.ModelConfig))
    flags = f"--output_dir {tmp_path}/out --max_steps 1 --use_cpu --dataset_kwargs {{}} {more}"
    _, args, options = parser.parse_args_and_config(flags.split())
    args.model_init_kwargs = {
        "revision": options.model_revision,
        "dtype": options.dtype,
        "attn_implementation": options.attn_implementation,
        "trust_remote_code": args.trust_remote_code,
    }
    trainer = truetune.SFTTrainer(
        str(workshop.model("llama")),
        args,
        train_dataset=records("text"),
        quantization_config=trl.get_quantization_config(options),
        peft_config=trl.get_peft_config(options),
    )
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.print("done")
    trainer.end()
    out = capsys.readouterr().out
    assert out.endswith("done\n")
    assert "No effect" not in out
    assert ("in 4 bits" in out) == (tmp_path / "out/privacy.json").exists() == bool(more)
    assert trainer.accelerator.unwrap_model(trainer.model) is trainer.model
    with pytest.raises(AttributeError, match="accelerator has no prepare"):
        trainer.accelerator.prepare(trainer.model)


def test_an_ordinary_card_has_metrics_and_goes_with_its_model(parts, arguments, tmp_path):
    trainer = truetune.Trainer(args=arguments(max_steps=1), **parts("bert"))
    trainer.train()
    loss = f"Loss: {trainer.evaluate()['eval_loss']:.4f}"
    trainer.create_model_card(language="en")
    trainer.save_model()
    assert loss in ModelCard.load(tmp_path / "out/README.md").text
    truetune.Trainer(args=arguments(**PRIVATE), **parts("bert")).train()
    assert not any(loss in path.read_text() for path in (tmp_path / "out").glob("*.md"))


def test_a_private_card_gains_only_metadata(parts, arguments, tmp_path, capsys):
    trainer, card = truetune.Trainer(args=arguments(**PRIVATE), **parts("bert")), "out/README.md"
    trainer.train()
    before = ModelCard.load(tmp_path / card)
    trainer.evaluate()
    trainer.predict(trainer.eval_dataset)
    assert "does not cover predictions" in capsys.readouterr().out
    (tmp_path / "out/predictions.txt").write_text("red")
    trainer.create_model_card(license="mit", tags="vision", dataset_tags=[str(tmp_path), "a/b"])
    after = ModelCard.load(tmp_path / card)
    assert after.text == before.text
    tags = ["differential-privacy", "vision"]
    assert after.data.to_dict() == {"license": "mit", "tags": tags, "datasets": ["a/b"]}
    assert "predictions.txt, which epsilon does not cover" in capsys.readouterr().out
    assert verified_statement(tmp_path / "out")["private"]

    scorer = truetune.Trainer(args=arguments(), **parts("bert"))  # as with --do_eval alone
    scorer.evaluate()
    scorer.create_model_card()
    assert ModelCard.load(tmp_path / card).text == before.text


@pytest.fixture
def uploads(monkeypatch):
    """The names that each upload would have sent, with no Hub."""
    sent = []

    def upload_folder(_, *, repo_id, folder_path, allow_patterns, ignore_patterns, **options):
        assert repo_id == "me/out"
        assert "privacy.json" in options["delete_patterns"]
        names = [path.name for path in folder_path.iterdir()]
        how = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        sent.append(set(filter_repo_objects(names, **how)))

    def create_repo(_, name, **options):
        return SimpleNamespace(repo_id=f"me/{name}")

    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload_folder)
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", create_repo)
    return sent


@pytest.mark.parametrize("fields", [{"max_steps": 1}, PRIVATE])
def test_only_the_release_of_a_private_run_is_uploaded(parts, arguments, tmp_path, uploads, fields):
    trainer = truetune.Trainer(args=arguments(push_to_hub=True, **fields), **parts("bert"))
    trainer.train()
    trainer.save_metrics("eval", trainer.evaluate())
    (tmp_path / "out/predictions.txt").write_text("red")
    trainer.push_to_hub(dataset_name="a/b")
    first, last = uploads
    assert {"model.safetensors", "config.json"} <= first
    assert last - first == (set() if fields is PRIVATE else {"predictions.txt", "README.md"})
    assert ("privacy.json" in last) == (fields is PRIVATE)


def test_a_private_trainer_uploads_nothing_before_it_has_trained(arguments, uploads):
    with pytest.raises(truetune.PrivacyError, match="Call train first"):
        truetune.Trainer(Regressor(), arguments(**PRIVATE)).push_to_hub()
    assert not uploads


def test_a_repository_that_cannot_be_made_stops_the_script_at_once(arguments, monkeypatch):
    def create_repo(*_, **__):
        raise OSError("401 Unauthorized")

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", create_repo)
    with pytest.raises(InputError, match=r"401 Unauthorized.*hf auth login"):
        truetune.Trainer(Regressor(), arguments(push_to_hub=True))


def _tagger(workshop):
    path = workshop.model("bert")
    model = transformers.AutoModelForTokenClassification.from_pretrained(path, num_labels=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    encoded = (tokenizer(row["text"]) for row in records("text"))
    rows = [{**e, "labels": [-100, *(k % 3 for k in e["input_ids"][1:])]} for e in encoded]
    return model, transformers.DataCollatorForTokenClassification(tokenizer), rows


def _image_classifier(_):
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    config = transformers.ViTConfig(**size, intermediate_size=8, patch_size=4, num_labels=3)
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": k % 3} for k in range(10)]
    return transformers.ViTForImageClassification(config), transformers.default_data_collator, rows


@pytest.mark.parametrize("make", [_tagger, _image_classifier])
def test_the_statement_says_that_a_scripts_classes_are_taken_as_public(
    workshop, arguments, tmp_path, capsys, make
):
    model, collator, rows = make(workshop)
    trainer = truetune.Trainer(model, arguments(**ONE_STEP), collator, rows)
    assert_follows_the_definition(trainer, models_own, capsys)
    (note,) = statement_in(tmp_path / "out")["notes"]
    assert "number and names are treated as public" in note


@pytest.mark.parametrize("is_tokenised", [False, True])
def test_the_statement_warns_of_texts_that_a_script_cut_into_blocks(
    parts, arguments, tmp_path, capsys, is_tokenised
):
    given = parts("gpt2")
    if not is_tokenised:
        given |= {"train_dataset": records("text"), "data_collator": None}
    truetune.Trainer(args=arguments(**PRIVATE), **given).train()
    for text in (json.dumps(statement_in(tmp_path / "out")), capsys.readouterr().out):
        assert ("does not hold for a text" in text) == is_tokenised


def test_user_column_clips_each_users_mean_gradient(workshop, arguments, tmp_path):
    model, collator, rows = _tagger(workshop)
    pairs = [{"rows": rows[k : k + 2]} for k in range(0, 10, 2)]

    def mean_loss(model, user):
        return sum(model(**collator([row])).loss for row in user["rows"]) / 2

    expected, before = by_definition(model, mean_loss, pairs), flat(model)
    data = [{**row, "who": f"u{k // 2}"} for k, row in enumerate(rows)]
    truetune.Trainer(model, arguments(**ONE_STEP, user_column="who"), collator, data).train()
    assert_same_update(flat(model) - before, expected)
    assert statement_in(tmp_path / "out")["users"] == 5


@pytest.mark.parametrize("is_a_field", [False, True])
def test_the_reference_method_gives_the_model_one_record_at_a_time(arguments, is_a_field):
    data, model, sizes = point_sets([2] * 10), Regressor(), set()
    method, collator = {"gradient_method": "reference"}, transformers.default_data_collator
    expected = by_definition(model, lambda m, b: m(**b)["loss"], [collator([row]) for row in data])

    class Watching(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.hook = model.layers.register_forward_hook(lambda _, x, y: sizes.add(len(y)))

    args, before = arguments(**ONE_STEP, **(method if is_a_field else {})), flat(model)
    given = {} if is_a_field else method
    truetune.Trainer(model, args, collator, data, callbacks=[Watching], **given).train()
    assert_same_update(flat(model) - before, expected)
    assert sizes == {1}


def test_a_quantised_model_is_refused_without_adapters(workshop, arguments):
    with pytest.raises(InputError, match="4-bit weights cannot be trained"):
        truetune.Trainer(str(workshop.model("llama")), arguments(load_in_4bit=True))
    trainer = truetune.Trainer(
        str(workshop.model("llama")), arguments(load_in_4bit=True), peft_config=peft.LoraConfig()
    )
    assert any(weight.dtype == torch.uint8 for weight in trainer.model.parameters())
