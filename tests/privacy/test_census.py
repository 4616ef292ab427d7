"""The count and the labels are noised, charged, and all that a run knows of its records."""

import json
import math

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value
from opacus.accountants import PRVAccountant
from scipy import stats

import truetune
from truetune.cli import main
from truetune.errors import InputError
from truetune.privacy.accounting import noise_for
from truetune.privacy.accounting.epsilon import default_delta
from truetune.privacy.census import Census, noise_for_budget, take_census, with_length
from truetune.privacy.ledger import Ledger
from truetune.privacy.randomness import SecretKey
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.setup import defaults, recipe

DIAGNOSES = ["flu", "cold"] * 20 + ["rare disease"]


def second_opinion(statement):
    accountant = PRVAccountant()
    accountant.history = [tuple(phase.values()) for phase in statement["phases"]]
    delta = (statement["delta"] - statement["threshold_delta"]) / statement["delta_margin"]
    return pytest.approx(accountant.get_epsilon(delta, eps_error=0.005) - 0.005, abs=0.005)


@pytest.fixture
def train(flags_for, tmp_path, capsys):
    def run(labels, flags, status=0, command="train"):
        rows = (json.dumps({"text": "w1 w2", "label": label}) for label in labels)
        (data := tmp_path / "data.jsonl").write_text("\n".join(rows))
        assert main([command, *flags_for("bert", f"--data_path {data} {flags}")]) == status
        return "".join(capsys.readouterr())

    return run


def stored(folder, name="privacy.json"):
    return json.loads((folder / name).read_text())


def test_the_noise_is_what_the_accountant_is_told():
    taken = [
        take_census(1000, ["a"] * 600 + ["b"] * 400, None, 8, None, SecretKey.insecure(seed))
        for seed in range(1000)
    ]
    figures = np.array([[each.count, *each.histogram.values()] for each in taken])
    assert figures.mean(0) == pytest.approx([1000, 600, 400], abs=2)
    assert np.abs(np.corrcoef(figures.T) - np.eye(3)).max() < 0.1
    # A unit moves the count and one bin by 1, which is this many deviations.
    shift = math.hypot(*1 / figures.std(0)[:2])
    assert 1 / taken[0].charge.noise_multiplier == pytest.approx(shift, rel=0.06)


def test_the_length_gets_the_noise_that_is_charged_and_no_unit_passes_its_bound():
    lengths = [2**5.5] * 999 + [1e9]  # The others lie halfway between two answers.
    taken = [
        with_length(Census(1000, True), lengths, 512, 0.3, SecretKey.insecure(seed))
        for seed in range(2000)
    ]
    assert {each.length for each in taken} == {32, 64}
    shift = (1 - 2**5.5 / 512) / taken[0].length_charge.noise_multiplier
    longer = sum(each.length == 64 for each in taken)
    assert stats.binomtest(longer, len(taken), stats.norm.cdf(shift)).pvalue > 1e-3


def test_a_label_that_one_unit_holds_is_released_less_often_than_delta():
    labels, delta = [str(number) for number in range(10_000)], 0.2
    census = take_census(len(labels), labels, None, 3, delta, SecretKey.insecure(0))
    assert census.charge.threshold_delta < delta
    chance = stats.binomtest(len(census.histogram), len(labels), census.charge.threshold_delta)
    assert chance.pvalue > 1e-3
    for epsilon in (1, 3, 8):
        census = take_census(
            42_061, ["a"], None, std := noise_for_budget(epsilon, None), None, None
        )
        assert stats.norm.sf(census.threshold, 1, std) < default_delta(42_061) / 10


@pytest.mark.parametrize("epsilon", [1, 3, 8])
def test_the_census_raises_the_training_noise_by_at_most_a_twentieth(epsilon):
    count, size = 42_061, 1024
    plan = size / count, math.ceil(defaults.epochs(count, size, True) * count / size), 2e-6
    census = take_census(count, ["a"], None, noise_for_budget(epsilon, None), None, None)
    noise = Ledger(censuses=(census.charge,)).noise_for(epsilon, *plan)
    assert 1 < noise / noise_for(epsilon, *plan) <= 1.05


def test_a_rare_label_is_left_out_and_the_census_is_charged(train, tmp_path):
    said = train(DIAGNOSES * 2, "--target_epsilon 8 --max_steps 3 --global_batch_size 16")
    assert 'labelled "rare disease" count as zero' in said
    assert "--labels" in said
    out = tmp_path / "out"
    assert list(stored(out, "config.json")["label2id"]) == ["cold", "flu"]
    assert not any(b"rare" in path.read_bytes() for path in out.glob("*.[jm]*"))
    statement = stored(out)
    assert [phase["steps"] for phase in statement["phases"]] == [1, 1, 3]  # with the head
    assert statement["sample_rate"] == 16 / statement["records"]
    assert 7.99 < statement["epsilon"] <= 8
    assert statement["epsilon"] == second_opinion(statement)
    assert not any("number" in line or "classes" in line for line in statement["treated_as_public"])


def test_a_column_of_measurements_is_refused(train, tmp_path):
    said = train([f"{n / 10:.1f}" for n in range(63)], "--target_epsilon 8", status=2)
    assert "--task regression" in said
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


def test_what_is_declared_is_public_and_free(train, tmp_path):
    train(["b", "a", "a"], "--noise_multiplier 1 --max_steps 1 --num_records 4 --labels b a c")
    statement = stored(tmp_path / "out")
    assert (statement["records"], len(statement["phases"])) == (4, 1)
    assert stored(tmp_path / "out", "truetune.json")["labels"] == ["b", "a", "c"]
    assert {"the names of the classes"} < set(statement["treated_as_public"])


def test_without_noise_the_census_is_exact(train, tmp_path):
    train(DIAGNOSES, "--noise_multiplier 0 --max_steps 1")
    census = stored(tmp_path / "out")["census"]
    assert (census["count"], census["histogram"]) == (
        41,
        {"cold": 20, "flu": 20, "rare disease": 1},
    )


def test_a_plan_shows_what_the_census_will_leave_out(train):
    said = train(DIAGNOSES, "--target_epsilon 8", command="plan")
    assert '"rare disease" count as zero' in said
    assert "41, exactly; the run will use a noised count" in said


@pytest.mark.parametrize("first_save", [1, None])
def test_a_resumed_run_reuses_its_census(train, tmp_path, monkeypatch, first_save):
    def die(checkpointer, step):
        raise KeyboardInterrupt

    ledger = tmp_path / "ledger.json"
    flags = f"--noise_multiplier 0.5 --privacy_ledger {ledger} --privacy_budget 30 --max_steps 2 "
    flags += f"--resume_from_checkpoint {f'--save_steps {first_save}' if first_save else ''}"
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "stop_if_told", die)
        train(DIAGNOSES * 3, flags, status=130)
    census = stored(tmp_path / "out.run", "census.json")["census"]
    train(DIAGNOSES * 3, flags)
    statement = stored(tmp_path / "out")
    assert statement["census"] == census
    assert [phase["steps"] for phase in statement["phases"]] == [1, 2]
    assert statement["shared_ledger"]["epsilon"] == statement["epsilon"]


def test_on_a_cpu_longer_texts_get_fewer_steps_and_their_length_is_charged_once(
    flags_for, tmp_path, monkeypatch
):
    monkeypatch.setattr(recipe, "_affordable", lambda _, units, tokens: 2048 // tokens)

    def train(words, more=""):
        (data := tmp_path / "data.csv").write_text("text\n" + f"{'w1 ' * words}\n" * 600)
        flags = f"--data_path {data} --target_epsilon 8 --global_batch_size 32"
        assert main(["train", *flags_for("llama", f"{flags} --save_steps 1 {more}")]) == 0
        return stored(tmp_path / "out")

    short, long = train(6), train(30, "--overwrite_output_dir")
    assert [(each["census"]["length"], each["steps"]) for each in (short, long)] == [
        (8, 8),
        (32, 2),
    ]
    assert (
        long["phases"][1]["noise_multiplier"] == long["census"]["length_charge"]["noise_multiplier"]
    )
    assert second_opinion(long) == long["epsilon"] <= 8
    resumed = train(30, "--resume_from_checkpoint")
    assert (resumed["census"], resumed["phases"]) == (long["census"], long["phases"])
    for flag in ("--max_steps 1", "--num_records 600"):
        assert train(30, f"--overwrite_output_dir {flag}")["census"]["length_charge"] is None


def test_a_head_that_takes_the_whole_budget_needs_no_length(train, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "_affordable", lambda _, units, tokens: 2048 // tokens)
    train(DIAGNOSES * 2, "--target_epsilon 8")
    statement = stored(tmp_path / "out")
    assert (statement["steps"], statement["census"]["length_charge"]) == (0, None)


def test_a_length_that_noise_hides_is_not_taken_to_be_short():
    keys = map(SecretKey.insecure, range(50))
    assert (
        min(with_length(Census(500, True), [100] * 500, 4096, 6, key).length for key in keys) == 128
    )


@pytest.fixture
def trainer_of(workshop, tmp_path):
    def of(labels, **fields):
        rows = [{"input_ids": [3, 5, 1], "label": label} for label in labels]
        data = Dataset.from_list(rows).class_encode_column("label")
        args = truetune.TrainingArguments(
            str(tmp_path / "out"), max_steps=1, use_cpu=True, **fields
        )
        return truetune.Trainer(str(workshop.model("bert")), args, None, data, data)

    return of


def test_trainer_numbers_the_classes_that_its_census_kept(trainer_of, tmp_path):
    trainer = trainer_of(["a rare one", *["flu", "cold"] * 40], target_epsilon=8)
    trainer.train()
    assert stored(tmp_path / "out", "config.json")["id2label"] == {"0": "cold", "1": "flu"}
    assert trainer.predict(trainer.eval_dataset).label_ids[:3].tolist() == [-100, 1, 0]
    assert len(stored(tmp_path / "out")["phases"]) == 2


def test_the_order_in_which_records_hold_the_classes_is_not_released(trainer_of):
    features = Features({"input_ids": List(Value("int64")), "label": ClassLabel(names=["z", "a"])})
    rows = Dataset.from_dict({"input_ids": [[4, 5]] * 60, "label": [0, 1] * 30}, features)
    trainer = trainer_of(DIAGNOSES, target_epsilon=20)
    trainer = truetune.Trainer(trainer.model.name_or_path, trainer.args, train_dataset=rows)
    assert trainer.model.config.id2label == {0: "a", 1: "z"}


def test_trainer_takes_declared_classes_and_refuses_those_read_before_privacy_was_on(trainer_of):
    with pytest.raises(InputError, match="id2label"):
        trainer_of(["a", "b"], target_epsilon=8)
    declared = {"id2label": {0: "a", 1: "b"}}
    trainer_of(["a", "b"], target_epsilon=8, model_init_kwargs=declared).train()
    late = trainer_of(["a", "b"])
    late.args.target_epsilon = 8
    with pytest.raises(truetune.PrivacyError, match="with no census"):
        late.train()
