"""Epsilon covers every run that the weights have been through, however the model was handed on."""

import json
import shutil

import peft
import pytest
import transformers

import truetune
from tests.models.tiny import records_for
from tests.privacy.test_census import second_opinion, stored
from truetune.cli import main

PRIVATE = "--noise_multiplier 2 --num_records 10"


@pytest.fixture
def train(flags_for, tmp_path, capsys):
    def run(folder, flags="", base=None, status=0):
        flags += f" --max_steps 2 --global_batch_size 5 --output_dir {tmp_path / folder}"
        if base:
            flags += f" --model_name_or_path {tmp_path / base}"
        assert main(["train", *flags_for("gpt2", flags)]) == status
        return "".join(capsys.readouterr())

    return run


def test_a_chain_of_three_runs_states_their_composition(train, tmp_path, capsys):
    for folder, base in (("a", None), ("b", "a"), ("c", "b")):
        said = train(folder, "--target_epsilon 3", base)
    statement = stored(tmp_path / "c")
    assert [phase["steps"] for phase in statement["phases"]] == [1, 1, 1, 2, 2, 2]
    assert 4 < statement["epsilon"] < 6  # The noised counts move it.
    assert statement["epsilon"] == second_opinion(statement)
    assert "with the earlier runs" in said
    assert (tmp_path / "c/README.md").read_text().count("| census |") == 3
    assert main(["epsilon", str(tmp_path / "c")]) == 0
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(
        statement["epsilon"], abs=1e-4
    )


@pytest.mark.parametrize(
    "flags", ["", "--noise_multiplier 0", f"{PRIVATE} --insecure_privacy_seed 1"]
)
def test_an_ancestor_with_no_guarantee_is_refused(train, tmp_path, flags):
    train("a", flags)
    assert "without privacy" in train("b", PRIVATE, "a", status=2)
    assert not list(tmp_path.glob("b*"))


def test_a_declaration_is_repeated_and_handed_on(train, tmp_path):
    train("private", PRIVATE)
    train("ordinary", base="private")
    assert not (tmp_path / "ordinary/privacy.json").exists()
    train("public", f"{PRIVATE} --base_model_data public", "ordinary")
    train("next", PRIVATE, "public")
    train("others", f"{PRIVATE} --base_model_data other_people", "next")
    charged = [len(stored(tmp_path / name)["phases"]) for name in ("public", "next", "others")]
    assert charged == [2, 3, 1]
    assert "that run was public" in (tmp_path / "next/README.md").read_text()
    assert "that run held other people" in stored(tmp_path / "others")["notes"][0]


def test_other_people_is_declared_by_each_run_and_spares_no_later_one(train, tmp_path):
    declared = f"{PRIVATE} --base_model_data other_people"
    train("a")
    train("b", declared, "a")
    assert "without privacy" in train("c", PRIVATE, "b", status=2)
    train("c", declared, "b")
    assert len(stored(tmp_path / "c")["phases"]) == 2


def test_runs_for_different_units_are_not_composed(train, tmp_path):
    train("a", PRIVATE)
    assert "cannot be composed" in train("b", f"{PRIVATE} --user_column prompt", "a", status=2)


def test_the_history_outlasts_export_and_a_copy_made_with_transformers(train, tmp_path):
    train("adapters", "--use_peft")
    assert (
        main(["export", str(tmp_path / "adapters"), "--output_dir", str(tmp_path / "whole")]) == 0
    )
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "copy")
    assert "without privacy" in train("b", PRIVATE, "copy", status=2)


def private_trainer(model, folder, **more):
    args = truetune.SFTConfig(
        str(folder), noise_multiplier=2, num_records=10, max_steps=1, bf16=False, use_cpu=True
    )
    return truetune.Trainer(model, args, train_dataset=records_for("gpt2"), **more)


def test_a_declaration_does_not_spare_the_trainers_own_earlier_run(workshop, tmp_path):
    model = str(workshop.model("gpt2"))
    trainer = private_trainer(model, tmp_path / "out", base_model_data="other_people")
    trainer.train()
    trainer.train()
    assert len(stored(tmp_path / "out")["phases"]) == 2


def test_fresh_models_that_share_their_configs_share_no_history(workshop, tmp_path):
    lora = peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"])
    config = transformers.AutoConfig.from_pretrained(workshop.model("llama"))
    for _ in range(2):
        model = transformers.AutoModelForCausalLM.from_config(config)
        private_trainer(model, tmp_path / "out", peft_config=lora).train()
        assert len(stored(tmp_path / "out")["history"]["runs"]) == 1


def test_trainer_knows_the_history_of_adapters_that_the_script_loaded(train, tmp_path):
    train("ordinary", "--use_peft")
    train("private", f"{PRIVATE} --use_peft")
    ordinary, private = (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name, is_trainable=True)
        for name in ("ordinary", "private")
    )
    with pytest.raises(truetune.PrivacyError, match="without privacy"):
        private_trainer(ordinary, tmp_path / "out").train()
    private_trainer(private, tmp_path / "out").train()
    assert [phase["steps"] for phase in stored(tmp_path / "out")["phases"]] == [2, 1]


def test_the_scripts_own_save_pretrained_keeps_the_history(workshop, train, tmp_path):
    trainer = private_trainer(str(workshop.model("gpt2")), tmp_path / "out")
    trainer.train()
    for part in (trainer.model, trainer.processing_class):
        part.save_pretrained(tmp_path / "copy")
    train("b", PRIVATE, "copy")
    assert [phase["steps"] for phase in stored(tmp_path / "b")["phases"]] == [1, 2]


def test_a_checkpoint_keeps_the_ancestors_that_its_model_path_has_lost(train, workshop, tmp_path):
    train("a", PRIVATE)
    train("b", f"{PRIVATE} --save_steps 1", "a")
    shutil.rmtree(tmp_path / "b")
    train("b", f"{PRIVATE} --resume_from_checkpoint")
    assert len(stored(tmp_path / "b")["history"]["runs"]) == 2


def test_the_statement_says_what_is_signed(train, workshop, tmp_path):
    train("a", "--target_epsilon 3 --user_column prompt")
    statement, card = stored(tmp_path / "a"), (tmp_path / "a/README.md").read_text()
    assert statement["unit_in_words"].startswith("one person")
    assert statement["base_model"]["name"] == "gpt2"
    assert statement["base_model"]["revision"].startswith("sha256:")
    for fact in (
        statement["unit_in_words"],
        statement["base_model"]["revision"],
        statement["date"],
    ):
        assert fact in card
    assert str(workshop.folder) not in json.dumps(statement) + card
