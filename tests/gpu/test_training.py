"""`truetune train` moves the weights on the device as it does on the CPU."""

import pytest
import torch
from safetensors.torch import load_file

from tests.gradients.zoo import relative_error
from truetune.cli import main

STEPS = "--optim sgd --global_batch_size 6 --per_device_train_batch_size 3 --max_steps 2"
# Little noise, or it would hide a wrong gradient.
PRIVATE = "--noise_multiplier 0.001 --insecure_privacy_seed 1 --per_example_max_grad_norm 0.5"


@pytest.mark.parametrize(
    ("name", "flags", "tolerance"),
    [
        ("gpt2", "", 1e-3),
        ("gpt2", PRIVATE, 1e-3),
        ("t5", f"{PRIVATE} --gradient_checkpointing", 1e-3),
        ("bert", f"{PRIVATE} --use_peft --lora_dropout 0", 1e-3),
        ("llama", f"{PRIVATE} --bf16", 0.1),
        ("llama", f"{PRIVATE} --use_peft --lora_dropout 0 --load_in_4bit", 1e-2),
        ("llama", f"{PRIVATE} --fsdp", 1e-3),
    ],
    ids=["ordinary", "private", "checkpointing", "lora", "bf16", "4-bit", "sharded"],
)
def test_the_update_equals_the_cpus(device, workshop, tmp_path, capsys, name, flags, tolerance):
    def weights_after(folder, more):
        given = ["--model_name_or_path", workshop.model(name), "--output_dir", folder]
        given += ["--data_path", workshop.data_for(name), *f"{STEPS} {flags} {more}".split()]
        assert main(["train", *map(str, given)]) == 0
        (path,) = folder.glob("*.safetensors")
        return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])

    start = weights_after(tmp_path / "start", "--use_cpu --learning_rate 1e-30")
    expected = weights_after(tmp_path / "cpu", "--use_cpu --learning_rate 0.1") - start
    capsys.readouterr()
    where = "--use_cpu" if device.type == "cpu" else ""
    allocations = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    found = weights_after(tmp_path / "device", f"{where} --learning_rate 0.1") - start

    assert where or torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    assert "one example at a time" not in "".join(capsys.readouterr()).lower()
    assert expected.norm() > 1e-3
    assert relative_error(found, expected) < tolerance
