"""With --user_column, a person is sampled, averaged and clipped as one."""

import json

import pytest
import torch

from tests.distributed.crew import assert_same_weights, run
from tests.models.tiny import records_for
from tests.training.by_hand import assert_same_update, batch_of, trained_weights, twin_of, update_of
from truetune.cli import main
from truetune.errors import InputError, PrivacyError

NAMES = ["ann", "ann ", "bo", 7, " ann", "7.0", "cy", "bo", "di", "ed"]
PEOPLE = [[0, 1, 4], [2, 7], [3, 5], [6], [8], [9]]
ONE_STEP = "--optim sgd --learning_rate 1 --max_steps 1 --global_batch_size 6 --noise_multiplier 0"


@pytest.fixture
def by_user(tmp_path):
    def flags(model):
        rows = [row | {"Who": who} for row, who in zip(records_for(model), NAMES, strict=True)]
        (path := tmp_path / "people.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return f"--data_path {path} --user_column who"

    return flags


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "mixtral"])
def test_each_persons_mean_gradient_is_clipped_once(prepared, by_user, capsys, name):
    run = prepared(name, f"{by_user(name)} {ONE_STEP} --router_aux_loss_coef 0")
    model, expected = twin_of(run), 0
    for records in PEOPLE:
        loss = sum(model(**batch_of(name, [record])).loss for record in records) / len(records)
        parts = torch.autograd.grad(loss, trained_weights(model), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        expected -= gradient * min(1, 0.1 / gradient.norm()) / len(PEOPLE)
    assert_same_update(update_of(run), expected)
    assert "one example at a time" not in capsys.readouterr().out
    statement = json.loads((run.folder / "privacy.json").read_text())
    assert (statement["unit"], statement["users"]) == ("user", 6)


def test_a_step_takes_a_bounded_number_of_a_persons_records_and_in_time_all(prepared, by_user):
    loader = prepared("llama", f"{by_user('llama')} {ONE_STEP} --max_records_per_user 2").train
    seen = set()
    for seed in range(8):
        batches = [batch.tensors for batch in loader.micro_batches(range(6), seed)]
        counts = [len(user) for batch in batches for user in batch["input_ids"]]
        assert sorted(counts) == [1, 1, 1, 2, 2, 2]
        rows = (row for batch in batches for row in batch["labels"].flatten(0, 1))
        seen |= {tuple(row[row >= 0].tolist()) for row in rows}
    assert len(seen) == len({row["text"] for row in records_for("llama")})


def test_sharded_ranks_give_the_weights_of_one_process(flags_for, by_user, tmp_path):
    flags = f"{by_user('t5')} --max_records_per_user 2 --global_batch_size 4 --max_steps 3 "
    flags += "--optim sgd --noise_multiplier 0.005 --insecure_privacy_seed 3"
    said = run(["train", *flags_for("t5", flags), "--fsdp"], 2)
    assert "one example at a time" not in said
    assert main(["train", *flags_for("t5", f"{flags} --output_dir {tmp_path}/plain")]) == 0
    assert_same_weights(tmp_path / "out", tmp_path / "plain")


def test_people_are_held_out_whole(prepared, by_user):
    run = prepared("gpt2", f"{by_user('gpt2')} --eval_fraction 0.75")
    ours, theirs = (set(loader.source.items.users.tolist()) for loader in (run.train, run.held_out))
    assert ours.isdisjoint(theirs)
    assert len(ours) + len(theirs) == len(PEOPLE)


def test_a_record_without_a_person_and_a_model_that_feels_padding_are_refused(prepared, by_user):
    with pytest.raises(InputError, match='no column "who"'):
        prepared("gpt2", f"--user_column who {ONE_STEP}")
    with pytest.raises(PrivacyError, match="may change with padding"):
        prepared("llama_dynamic", f"{by_user('llama')} {ONE_STEP}")


def test_copies_are_pointed_out_when_the_unit_is_the_record(prepared, tmp_path, capsys):
    (path := tmp_path / "copies.csv").write_text("text\nw1\nw2\nw1\nw1\nw3\nw3\nw4")
    prepared("gpt2", f"--data_path {path} --noise_multiplier 1")
    assert "5 records are copies of others, up to 3 of one" in capsys.readouterr().out
