"""The example scripts as they are typed, through their real launchers, at tiny size."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.distributed.crew import PATIENCE, assert_same_weights, saved_weights
from tests.models.tiny import records
from truetune.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"


def started(script, folder, flags="", **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | {k: str(value) for k, value in variables.items()}
    command = ["sh", EXAMPLES / script, "--use_cpu", *flags.split()]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, **output)


def said_by(*jobs):
    said = [job.communicate(timeout=2 * PATIENCE)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [0] * len(jobs), "\n".join(said)
    return said[0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_llama_on_two_nodes_with_an_epoch_shorter_than_the_window(workshop, tmp_path):
    pairs = [{"instruction": r["prompt"], "output": r["completion"]} for r in records("pairs")]
    for name in ("train.json", "eval.json"):
        (tmp_path / name).write_text(json.dumps(pairs))
    cluster = {"NODES": 2, "GPUS": 2, "FIRST_NODE": "127.0.0.1", "PORT": free_port()}
    nodes = [
        started("llama_fsdp.sh", tmp_path, NODE=k, MODEL=workshop.model("llama"), **cluster)
        for k in (0, 1)
    ]
    said = said_by(*nodes)
    assert "The batch asked for (256) is larger than the data" in said
    log = [json.loads(line) for line in (tmp_path / "out.run/log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log] == [0, 10, 20, 30]
    assert log[-1]["learning_rate"] < 5e-8 < log[-2]["learning_rate"]
    assert (tmp_path / "out.run/checkpoint-30").is_dir()

    plain = f"--data_path {tmp_path / 'train.json'} --output_dir {tmp_path / 'plain'} --use_cpu "
    plain += "--max_steps 30 --learning_rate 5e-6 --warmup_ratio 0.03 --lr_scheduler_type cosine"
    assert (
        main(["train", "--model_name", str(workshop.model("llama")), "--bf16", *plain.split()]) == 0
    )
    moved = (saved_weights(tmp_path / "plain") - saved_weights(workshop.model("llama"))).norm()
    assert (
        saved_weights(tmp_path / "out") - saved_weights(tmp_path / "plain")
    ).norm() < 0.1 * moved


def test_mixtral_in_4_bits_from_accelerate_sharded_and_private(workshop, tmp_path):
    turns = [[("user", r["prompt"]), ("assistant", r["completion"])] for r in records("pairs")]
    chats = [
        {"messages": [{"role": who, "content": f" {text} "} for who, text in t]} for t in turns
    ]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    more = "--max_steps 3 --noise_multiplier 0.005 --insecure_privacy_seed 2 --adam_epsilon 1e-4"
    model = workshop.model("mixtral")
    said = said_by(
        started("mixtral_qlora.sh", tmp_path, f"--fsdp {more}", GPUS=2, MODEL=model, CHATS=path)
    )
    experts, attention, the_rest, adapters = 4 * 3 * 16 * 24, 4 * 16 * 16, 1040, 2048
    share = (experts + attention) / (experts + attention + the_rest + adapters)
    assert f"in 4 bits      {share:.1%} of the weights" in said

    plain = f"--model_name {model} --data_path {path} --output_dir {tmp_path / 'plain'} {more} "
    plain += "--global_batch_size 2 --learning_rate 2e-4 --use_peft --load_in_4bit --use_cpu "
    assert main(["train", *plain.split(), "--target_modules", "q_proj,k_proj,v_proj,o_proj"]) == 0
    assert_same_weights(tmp_path / "trainer_output", tmp_path / "plain", 1e-6)
