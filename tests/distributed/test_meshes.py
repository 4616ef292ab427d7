"""What the matrix does not vary: hybrid sharding, secret noise, evaluation and precision."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed import faults
from tests.distributed.crew import assert_same_weights, run
from tests.models.tiny import RECORDS, records
from truetune.cli import main

STEPS = "--max_steps 2 --global_batch_size 5 --optim sgd --learning_rate 0.3"
SEEDED = "--noise_multiplier 0.005 --insecure_privacy_seed 1 --per_example_max_grad_norm 1"
EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"


@pytest.fixture
def beside_one_process(flags_for, tmp_path):
    def compare(model, flags, spread, count, tolerance=1e-5, **options):
        command = ["train", *flags_for(model, flags)]
        said = run([*command, *spread.split()], count, **options)
        assert main([*command, "--output_dir", str(tmp_path / "plain")]) == 0
        assert_same_weights(tmp_path / "out", tmp_path / "plain", tolerance)
        return said

    return compare


def log_in(folder):
    return [json.loads(line) for line in Path(f"{folder}.run/log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("privacy", ["", SEEDED], ids=["ordinary", "private"])
def test_shards_within_a_node_and_copies_across_nodes(beside_one_process, privacy):
    flags = f"{STEPS} {privacy} --save_steps 2"
    said = beside_one_process("gpt2", flags, "--fsdp hybrid_shard", 4, local_world_size=2)
    assert "4, with the model sharded over 2" in said


@pytest.mark.parametrize(("model", "count"), [("mixtral", 2), ("gpt2_unused", 3)])
def test_a_second_pass_reaches_the_shards_though_ranks_need_it_unequally(
    model, count, beside_one_process
):
    spread = "--fsdp --gradient_checkpointing --clipping_memory 1e-5 --batch_size 2"
    said = beside_one_process(model, f"{STEPS} {SEEDED}", spread, count, before=faults.recomputes)
    assert "one example at a time" not in said


@pytest.mark.parametrize(
    ("model", "options", "spread"),
    [
        ("t5", "--clipping by_layer", "--fsdp shard_grad_op"),
        ("gpt2", "--bias_only", "--fsdp"),
    ],
)
def test_the_options_for_quality_are_the_same_when_sharded(
    model, options, spread, beside_one_process, workshop, tmp_path
):
    flags = f"{SEEDED} {options} --max_steps 3 --global_batch_size 5 --learning_rate 0.01 "
    flags += "--adam_epsilon 1e-4 --average_weights --save_steps 2 "
    flags += f"--eval_data_path {workshop.data_for(model)} --eval_steps 2"
    beside_one_process(model, flags, spread, 2)
    ours, plain = (log_in(tmp_path / name)[-1]["eval_loss"] for name in ("out", "plain"))
    assert ours == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("model", ["switch", "gpt2_unused"])
def test_weights_may_be_used_on_some_ranks_or_on_none(model, beside_one_process):
    beside_one_process(model, f"{STEPS} --weight_decay 0.1", "--fsdp", 2)


def test_a_classifier_gets_the_same_new_head_and_is_saved_in_several_files(
    beside_one_process, tmp_path
):
    spread = "--fsdp shard_grad_op"
    beside_one_process("llama_classifier", STEPS, spread, 2, before=faults.writes_small_files)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1


@pytest.mark.parametrize("mesh", ["", "--fsdp"], ids=["replicated", "sharded"])
def test_secret_noise_is_added_once_and_ranks_split_one_draw(mesh, flags_for, workshop, tmp_path):
    flags = (
        "--max_steps 1 --global_batch_size 10 --optim sgd --learning_rate 1 --noise_multiplier 3"
        " --num_records 10"
    )
    run(["train", *flags_for("gpt2_unused", f"{flags} {mesh}")], 2)
    before, after = (
        load_file(f / "model.safetensors")
        for f in (workshop.model("gpt2_unused"), tmp_path / "out")
    )
    noise = torch.cat([(after[k] - before[k]).flatten() for k in after if "crossattention" in k])
    assert noise.std().item() == pytest.approx(3 * 0.1 / 10, rel=0.1)
    assert len(noise.unique()) > 0.99 * len(noise)


@pytest.mark.parametrize("model", ["t5", "gpt2"])
def test_sharded_evaluation_counts_and_answers_each_record_once(
    model, beside_one_process, workshop, tmp_path
):
    held_out = f"--eval_data_path {workshop.data_for(model)} --per_device_eval_batch_size 3"
    flags = f"{STEPS} {held_out} --predict_with_generate --generation_max_length 12"
    flags += " --logging_steps 2"
    beside_one_process(model, flags, "--fsdp", 3)
    ours, plain = tmp_path / "out", tmp_path / "plain"
    for found, expected in zip(log_in(ours), log_in(plain), strict=True):
        assert found["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)
    answers = [
        Path(f"{folder}.run/predictions.jsonl").read_text().splitlines() for folder in (ours, plain)
    ]
    assert answers[0] == answers[1]
    assert len(answers[0]) == RECORDS


@pytest.mark.parametrize("flags", ["--fp16", f"--bf16 {SEEDED}"])
def test_half_precision_is_the_same_when_sharded(flags, beside_one_process):
    beside_one_process("llama", f"{STEPS} {flags} --batch_size 1", "--fsdp", 2, tolerance=2e-3)


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 0.005 --insecure_privacy_seed 1"])
def test_flan_t5_runs_a_zero3_file_with_a_second_model_in_its_metric(workshop, tmp_path, privacy):
    rows = [",".join(record.values()) for record in records("pairs")]
    (data := tmp_path / "pairs.csv").write_text("\n".join(["mr,ref", *rows]))
    flags = f"--model {workshop.model('t5')} --judge {workshop.model('bert')} --train {data} "
    flags += f"--dev {data} --max_steps 2 --optim sgd --learning_rate 0.3 --global_batch_size 5 "
    flags += f"--generation_max_length 6 --per_device_eval_batch_size 4 --use_cpu {privacy}"
    zero3 = ["--deepspeed", EXAMPLES / "zero3_offload.json", "--output_dir", tmp_path / "out"]
    said = run([*flags.split(), *zero3], 2, before=faults.runs_the_flan_example)
    assert "sharded over 2, offloaded" in said
    faults.runs_the_flan_example(0)([*flags.split(), "--output_dir", str(tmp_path / "plain")])
    assert_same_weights(tmp_path / "out", tmp_path / "plain")
    ours, plain = (
        json.loads((tmp_path / f"{name}.run" / "eval_results.json").read_text())
        for name in ("out", "plain")
    )
    for name in ("eval_loss", "eval_rouge1", "eval_likeness"):
        assert ours[name] == pytest.approx(plain[name], abs=1e-5)
