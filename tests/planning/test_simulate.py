"""`plan --world_size`: the simulated step, beside real ones and beside arithmetic."""

import json
import re

import pytest
import torch
from transformers import LlamaConfig

from truetune.cli import main
from truetune.planning.fake_tensors import Fake, FakeDeviceMode
from truetune.training.setup.auto_batch_size import peak_bytes

PRIVATE = "--noise_multiplier 5"
WIDE = LlamaConfig(num_hidden_layers=1)
WIDE_BYTES = 4 * (2 * 32000 * 4096 + 4 * 4096**2 + 3 * 4096 * 11008 + 3 * 4096)


def figures_in(said):
    rows = re.findall(r"^  (\w[a-z ]*?) +([\d,.]+) ([MG])iB", said, re.MULTILINE)
    return {name: float(n.replace(",", "")) * 2 ** (20 + 10 * (u == "G")) for name, n, u in rows}


@pytest.fixture
def planned(tmp_path, capsys):
    """From a config alone."""

    def plan(flags, config=WIDE, status=0):
        config.save_pretrained(tmp_path / "model")
        (data := tmp_path / "records.jsonl").write_text('{"text": "a b"}\n' * 64)
        files = f"--model_name {tmp_path / 'model'} --data_path {data} --output_dir {tmp_path}/out"
        assert main(["plan", *f"{files} --max_length 64 {flags}".split()]) == status
        assert not (tmp_path / "out").exists()
        return "".join(capsys.readouterr())

    return plan


@pytest.mark.parametrize(
    ("name", "flags"),
    [("llama", ""), ("gpt2", PRIVATE), ("t5", f"{PRIVATE} --use_peft --gradient_checkpointing")],
)
def test_the_peak_is_that_of_a_real_run(flags_for, tmp_path, capsys, name, flags):
    words = " ".join(f"w{k % 9}" for k in range(30))
    (data := tmp_path / "long.jsonl").write_text(
        (json.dumps({"prompt": words, "completion": words}) + "\n") * 64
    )
    if PRIVATE in flags:  # A noised count would change the size of the batch from run to run.
        flags += " --num_records 64"
    given = flags_for(name, f"{flags} --data_path {data} --use_cpu --max_steps 2 --batch_size 64")
    assert main(["plan", *given, "--world_size", "1"]) == 0
    simulated = figures_in(capsys.readouterr().out)["peak"]
    real = peak_bytes(lambda _: main(["train", *given]), 0, torch.device("cpu"))
    assert simulated == pytest.approx(real, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "held", "sent"),
    [
        ("", 1, 2 * 15 / 16),  # one all-reduce, however many passes
        (PRIVATE, 1, 2 * 15 / 16),
        ("--fsdp shard_grad_op", 1 / 16, 2 * 2 * 15 / 16),  # each pass gathers and scatters
        ("--fsdp hybrid_shard_zero2", 1 / 8, 2 * 2 * 7 / 8 + 2 / 8 / 2),
    ],
)
def test_what_a_rank_holds_and_sends_follows_from_the_mesh(planned, flags, held, sent):
    found = figures_in(planned(f"--world_size 16 --batch_size 1 --global_batch_size 32 {flags}"))
    assert found["weights"] == pytest.approx(held * WIDE_BYTES, rel=0.03)
    assert found["optimizer state"] == pytest.approx(2 * held * WIDE_BYTES, rel=0.03)
    assert found["traffic"] == pytest.approx(sent * WIDE_BYTES, rel=0.03)
    assert ("gathered weights" in found) == (held < 1)


def test_the_change_that_is_proposed_fits(planned):
    flags = "--world_size 8 --device_memory 6GiB --batch_size 1"
    said = planned(flags)
    assert "It does not fit in 5.4 GiB" in said
    assert said.endswith("with --fsdp full_shard\n")
    assert "It fits" in planned(f"{flags} --fsdp full_shard")


def test_the_pass_that_is_proposed_is_the_largest_that_fits(planned):
    flags = "--max_length 2048 --device_memory 15GiB --global_batch_size 16 --batch_size"
    size = int(re.search(r"with --per_device_train_batch_size (\d+)", planned(f"{flags} 16"))[1])
    assert size > 1
    assert "It fits" in planned(f"{flags} {size}")
    assert "It does not fit" in planned(f"{flags} {size + 1}")


def test_when_nothing_fits_it_says_so(planned):
    assert "No change that was tried fits" in planned("--device_memory 100MiB")


def test_offloaded_shards_are_not_counted_on_the_device(planned):
    found = figures_in(planned("--world_size 4 --fsdp full_shard offload"))
    assert "weights" not in found
    assert found["offloaded"] == pytest.approx(4 * WIDE_BYTES / 4, rel=0.05)


def test_quantised_experts_take_the_trace(flags_for, capsys):
    flags = f"{PRIVATE} --use_peft --load_in_4bit --gradient_checkpointing --fsdp --world_size 2"
    assert main(["plan", *flags_for("mixtral", flags)]) == 0
    said = capsys.readouterr().out
    assert "peak" in said
    assert "one example at a time" not in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device_memory 80", "a size such as 80GiB"),
        ("--world_size 6 --num_processes 4", "no whole number of nodes"),
        ("--world_size 2 --fsdp --fsdp_transformer_layer_cls_to_wrap Layer", "LlamaDecoderLayer"),
    ],
)
def test_a_fault_in_the_set_up_shows_here(planned, flags, message):
    assert message in planned(flags, status=2)


def test_a_fault_in_the_shapes_shows_here(planned):
    config = LlamaConfig(num_hidden_layers=1, num_key_value_heads=5)
    assert "The simulated step failed" in planned("--world_size 1", config, status=1)


def test_fakes_have_the_shapes_strides_and_shared_storage_of_real_tensors():
    def forms():
        whole = torch.zeros(4, 6)
        part = whole[1:].T
        made = [
            part,
            part @ whole[:3],
            part.contiguous().unsqueeze_(0),
            *whole.topk(2),
            whole.sum(),
        ]
        return made, [
            (t.shape, t.stride(), t.dtype, t.untyped_storage() is whole.untyped_storage())
            for t in made
        ]

    with FakeDeviceMode():
        made, found = forms()
        assert made[-1].item() == 0
    assert found == forms()[1]
    assert [isinstance(each, Fake) for each in made] == [True, True, True, True, False, True]
