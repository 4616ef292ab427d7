"""Translates the file of `--deepspeed` into our options."""

from typing import Any

from truetune.errors import InputError
from truetune.settings.distributed import fsdp_words, strategy_in
from truetune.settings.foreign import (
    ForeignFile,
    KeyPolicy,
    Mapped,
    NoEffect,
    Read,
    Refused,
    choice_of,
    each_of,
    switch,
)
from truetune.settings.parser import ParsedArgs, Parser

_ZERO, _OPTIMIZER, _SCHEDULE = "zero_optimization.", "optimizer.params.", "scheduler.params."
_OFFLOADS = (f"{_ZERO}offload_optimizer.device", f"{_ZERO}offload_param.device")
_OLD_OFFLOADS = (f"{_ZERO}cpu_offload", f"{_ZERO}cpu_offload_params")

_STAGES = choice_of({0: "no_shard", 1: "shard_grad_op", 2: "shard_grad_op", 3: "full_shard"})
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OPTIMIZERS = {**dict.fromkeys(("AdamW", "Adam", "FusedAdam"), "adamw_torch"), "SGD": "sgd"}
_TRAFFIC = NoEffect("FSDP2 manages its own buffers and traffic")
_FROM_ZERO = Refused("the warm-up always starts from 0")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _pair(value: Any) -> list[Any]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("give two numbers")
    return value


KEYS: dict[str, KeyPolicy] = {
    f"{_ZERO}stage": Read("sets `--fsdp`: 0 is no_shard, 1 and 2 shard_grad_op, 3 full_shard"),
    **dict.fromkeys(_OFFLOADS + _OLD_OFFLOADS, Read("offloads weights and optimizer state")),
    "train_batch_size": Mapped("global_batch_size", _whole),
    "train_micro_batch_size_per_gpu": Mapped("per_device_train_batch_size", _whole),
    "gradient_accumulation_steps": Mapped("gradient_accumulation_steps", _whole),
    "gradient_clipping": Mapped("max_grad_norm"),
    "fp16.enabled": Mapped("fp16"),
    **each_of("bf16.enabled bfloat16.enabled", Mapped("bf16")),
    "optimizer.type": Mapped("optim", choice_of(_OPTIMIZERS)),
    f"{_OPTIMIZER}lr": Mapped("learning_rate"),
    f"{_OPTIMIZER}betas": Read("sets `--adam_beta1` and `--adam_beta2`"),
    f"{_OPTIMIZER}eps": Mapped("adam_epsilon"),
    f"{_OPTIMIZER}weight_decay": Mapped("weight_decay"),
    f"{_OPTIMIZER}adam_w_mode": Read("must be true: weight decay is decoupled"),
    f"{_OPTIMIZER}momentum": Refused("SGD has no momentum here; use AdamW"),
    "scheduler.type": Mapped("lr_scheduler_type", choice_of(_SCHEDULES)),
    f"{_SCHEDULE}warmup_max_lr": Mapped("learning_rate"),
    f"{_SCHEDULE}warmup_num_steps": Mapped("warmup_steps"),
    f"{_SCHEDULE}total_num_steps": Mapped("max_steps", _whole),
    f"{_SCHEDULE}warmup_type": Read('must be "linear"'),
    **each_of("warmup_min_lr warmup_min_ratio", _FROM_ZERO, _SCHEDULE),
    f"{_SCHEDULE}cos_min_ratio": Refused("the cosine schedule always ends at 0"),
    **each_of(
        """overlap_comm contiguous_gradients sub_group_size reduce_bucket_size reduce_scatter
        allgather_partitions allgather_bucket_size round_robin_gradients memory_efficient_linear
        ignore_unused_parameters stage3_prefetch_bucket_size stage3_param_persistence_threshold
        stage3_max_live_parameters stage3_max_reuse_distance offload_optimizer.pin_memory
        offload_optimizer.buffer_count offload_optimizer.fast_init offload_optimizer.nvme_path
        offload_param.pin_memory offload_param.buffer_count offload_param.buffer_size
        offload_param.max_in_cpu offload_param.nvme_path""",
        _TRAFFIC,
        _ZERO,
    ),
    **each_of("aio prescale_gradients gradient_predivide_factor", _TRAFFIC),
    **each_of(
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save",
        NoEffect("the model is always saved whole, in fp32"),
        _ZERO,
    ),
    **each_of(
        """loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis
        min_loss_scale auto_cast""",
        NoEffect("the loss scale is found automatically"),
        "fp16.",
    ),
    **each_of(
        "communication_data_type data_types", NoEffect("gradients are always added up in fp32")
    ),
    **each_of(
        f"{_OPTIMIZER}torch_adam zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
        NoEffect("the optimizer is always torch's"),
    ),
    **each_of(
        """steps_per_print wall_clock_breakdown dump_state memory_breakdown flops_profiler
        comms_logger tensorboard wandb csv_monitor""",
        NoEffect("the log is log.jsonl in the run's folder, as often as --logging_steps says"),
    ),
    "activation_checkpointing": NoEffect("--gradient_checkpointing decides that"),
    **each_of(
        """amp sparse_attention sparse_gradients pipeline tensor_parallel curriculum_learning
        compression_training progressive_layer_drop data_efficiency autotuning elasticity""",
        Refused("remove this block"),
    ),
    **each_of(
        "zero_quantized_weights zero_quantized_gradients", Refused("remove it"), within=_ZERO
    ),
}


def with_deepspeed(parsed: ParsedArgs, parser: Parser) -> ParsedArgs:
    file = ForeignFile("deepspeed", KEYS, parsed, parser)
    _set_fsdp(file)
    betas = file.converted(f"{_OPTIMIZER}betas", _pair, ())
    for name, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=False):
        if beta != "auto":
            file.set(name, beta, f"{_OPTIMIZER}betas")
    file.converted(f"{_OPTIMIZER}adam_w_mode", choice_of({True: True}))
    is_linear = file.converted(f"{_SCHEDULE}warmup_type", choice_of({"linear": True}))
    if "scheduler.type" in file.keys and not is_linear:
        file.remark("any warm-up is linear, where DeepSpeed's default is logarithmic.")
    return file.translated()


def _set_fsdp(file: ForeignFile) -> None:
    stage = f"{_ZERO}stage"
    strategy = file.converted(stage, _STAGES, "no_shard")
    to_cpu = choice_of({"cpu": True, "none": False})
    offloaded = [key for key in _OFFLOADS if file.converted(key, to_cpu)]
    offloaded += [key for key in _OLD_OFFLOADS if file.converted(key, switch)]
    if offloaded and strategy == "no_shard":
        raise InputError(f"{file.path}: {offloaded[0]} needs {stage} 1, 2 or 3.")
    if len(offloaded) == 1:
        file.remark(f"{offloaded[0]} offloads both the weights and the optimizer's state.")
    words = [strategy, *(["offload"] if offloaded else [])]
    flagged = fsdp_words(file.values.get("fsdp"))
    if flagged and {strategy_in(flagged) or "full_shard", *flagged} - {"auto_wrap"} == set(words):
        return
    file.set("fsdp", words, stage)
