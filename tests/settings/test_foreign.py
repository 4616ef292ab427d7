"""DeepSpeed's and Trainer's files become our options; no key is dropped in silence."""

import json

import pytest

from truetune.cli.train import PARSER
from truetune.errors import InputError
from truetune.settings.distributed import Sharding
from truetune.settings.train import TrainSettings, with_files


@pytest.fixture
def read(tmp_path):
    def settings(flag, content, flags="", ranks=1, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (path := tmp_path / "c.json").write_text(text, encoding=encoding)
        typed = f"--model_name m --data_path d --{flag} {path} {flags}".split()
        given = with_files(PARSER.parse(typed), PARSER)
        return TrainSettings.of(given, ranks), given.remarks

    return settings


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


@pytest.mark.parametrize(
    ("content", "sharding"),
    [
        ({}, None),
        (zero(0), None),
        (zero(1), Sharding(False, False, False, ())),
        (zero(2, offload_optimizer={"device": "cpu"}), Sharding(False, False, True, ())),
        (zero(3, offload_param={"device": "none"}), Sharding(False, True, False, ())),
    ],
)
def test_each_stage_has_its_sharding(content, sharding, read):
    assert read("deepspeed", content)[0].distributed.sharding == sharding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_taken_from_the_file_and_auto_from_the_flags(encoding, read):
    content = zero(3, overlap_comm=True, sub_group_size=1e9) | {
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto", "hysteresis": 2},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, "auto"]}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_num_steps": 7, "warmup_min_lr": 0},
        },
        "train_batch_size": 64,
        "gradient_clipping": 0.5,
    }
    settings, remarks = read("deepspeed", content, "--learning_rate 3e-4", encoding=encoding)
    optimizer = settings.optimizer
    assert (settings.model.precision, settings.steps.global_batch_size) == ("bf16", 64)
    assert (optimizer.learning_rate, optimizer.adam_beta1, optimizer.adam_beta2) == (
        3e-4,
        0.8,
        0.999,
    )
    assert (optimizer.lr_scheduler_type, optimizer.warmup_steps, optimizer.max_grad_norm) == (
        "linear",
        7,
        0.5,
    )
    for key in ("overlap_comm", "sub_group_size", "fp16.hysteresis"):
        assert sum(key in remark and "no effect" in remark for remark in remarks) == 1


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (
            {"gradient_accumulation_steps": 8},
            "--gradient_accumulation_steps 4",
            "steps 8, but --gradient_accumulation_steps gives 4",
        ),
        ({"fp16": {"enabled": False}}, "--fp16", "fp16.enabled gives fp16 False, but --fp16"),
        (zero(3), "--fsdp shard_grad_op", "stage gives fsdp full_shard, but --fsdp gives shard"),
        (
            {"train_batch_size": 10},
            "--batch_size 2 --gradient_accumulation_steps 2",
            "train_batch_size is 10, but .* times 2 ranks is 8",
        ),
        (zero(3, offload_param={"device": "nvme"}), "", 'device cannot be "nvme"'),
        (zero(4), "", "stage cannot be 4"),
        (zero(3, overlap_com=True), "", "Did you mean zero_optimization.overlap_comm"),
        ({"optimizer": {"type": "Lamb"}}, "", 'type cannot be "Lamb"'),
        ({"sparse_attention": {"mode": "fixed"}}, "", "sparse_attention is not supported"),
        ({"train_batch_size": -1}, "", "train_batch_size: .* must be above 0"),
        ('{\n"a": 1,\n}', "", "line 3: not valid JSON"),
        ('{"fp16": {}, "fp16": {}}', "", "given twice"),
        ('{"fp16": {"enabled": true}, "fp16.enabled": false}', "", '"fp16.enabled" is given twice'),
        ("[]", "", "one JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_both_sides(content, flags, message, read):
    with pytest.raises(InputError, match=f"c.json.*{message}"):
        read("deepspeed", content, flags, ranks=2)


def test_an_fsdp_file_adds_to_the_flag(read):
    content = {
        "fsdp_transformer_layer_cls_to_wrap": ["A", "B"],
        "activation_checkpointing": True,
        "reshard_after_forward": False,
        "cpu_offload": True,
        "xla": False,
    }
    settings, _ = read("fsdp_config", content, "--fsdp")
    assert settings.distributed.sharding == Sharding(False, False, True, ("A", "B"))
    assert settings.model.gradient_checkpointing
    with pytest.raises(InputError, match="reshard_after_forward is False, but --fsdp says full"):
        read("fsdp_config", content, "--fsdp full_shard")
