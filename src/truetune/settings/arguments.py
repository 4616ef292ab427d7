"""Translates the fields of Trainer's and TRL's argument objects into our options."""

from collections.abc import Mapping
from typing import Any

from truetune.errors import InputError
from truetune.settings.foreign import (
    KeyPolicy,
    Mapped,
    NoEffect,
    Read,
    Refused,
    each_of,
    no_effect_clauses,
)
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.train import GROUPS, RunSettings, with_files, without_effect

# What truetune adds. They may also be given to `Trainer` itself.
OURS = (
    "target_epsilon",
    "noise_multiplier",
    "target_delta",
    "per_example_max_grad_norm",
    "clipping",
    "average_weights",
    "privacy_ledger",
    "privacy_budget",
    "base_model_data",
    "user_column",
    "max_records_per_user",
    "num_records",
    "run_dir",
    "clipping_memory",
    "insecure_privacy_seed",
    "global_batch_size",
    "gradient_method",
    "class_weights",
    "load_in_4bit",
)
_AS_THE_FLAG = """output_dir overwrite_output_dir per_device_train_batch_size num_train_epochs
    gradient_accumulation_steps learning_rate warmup_steps warmup_ratio weight_decay adam_beta1
    adam_beta2 adam_epsilon max_grad_norm bf16 fp16 tf32 gradient_checkpointing seed data_seed
    dataloader_drop_last use_cpu disable_tqdm save_total_limit fsdp fsdp_config deepspeed
    fsdp_transformer_layer_cls_to_wrap router_aux_loss_coef max_steps trust_remote_code"""
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
# Left unset, these have Hugging Face's defaults in an ordinary run, and ours in a private one.
CHOSEN_IF_UNSET = (
    *_BATCH,
    *("num_train_epochs", "learning_rate", "lr_scheduler_type", "adam_beta1", "max_grad_norm"),
)
_PLAIN_ADAMW = ("paged_adamw_32bit", "paged_adamw_8bit", "adamw_8bit", "adamw_bnb_8bit")
_OTHER_SCHEDULES = ("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay")
_GROUPED = ("group_by_length", "batch_rebalance")

_PADDING = NoEffect("each step's records are sorted by length and padded no more than needed")
_TRAFFIC = NoEffect("truetune adds up gradients itself")

FIELDS: dict[str, KeyPolicy] = {
    **{name: Mapped(name) for name in (*OURS, *_AS_THE_FLAG.split())},
    "activation_checkpointing": Mapped("gradient_checkpointing"),
    "no_cuda": Mapped("use_cpu"),
    "optim": Read("takes AdamW, SGD or Adafactor. A paged or 8-bit AdamW becomes plain AdamW"),
    "lr_scheduler_type": Read("takes any schedule that depends only on the step"),
    "train_sampling_strategy": Read("takes `random`, or `sequential` in a run without privacy"),
    **each_of(
        """lr_scheduler_kwargs label_smoothing_factor logging_strategy logging_steps
        logging_first_step report_to run_name project trackio_space_id trackio_bucket_id
        trackio_static_space_id eval_strategy evaluation_strategy eval_steps eval_delay
        eval_on_start per_device_eval_batch_size prediction_loss_only include_for_metrics
        save_strategy save_steps load_best_model_at_end metric_for_best_model greater_is_better
        restore_callback_states_from_checkpoint resume_from_checkpoint remove_unused_columns
        label_names predict_with_generate generation_max_length generation_num_beams
        generation_config""",
        Read("as in transformers"),
    ),
    "logging_dir": Read("sets TensorBoard's folder, by default `tensorboard` in the run folder"),
    **each_of("do_train do_eval do_predict", Read("your script reads these, as in transformers")),
    **each_of(
        """dataset_text_field max_length max_seq_length truncation_mode completion_only_loss
        assistant_only_loss eos_token pad_token""",
        Read("as in TRL"),
    ),
    "dataset_kwargs": Read("takes `skip_prepare_dataset`, as in TRL"),
    "chat_template_path": Read("names a file that holds a chat template"),
    "model_init_kwargs": Read(
        "takes `attn_implementation`, `revision`, `trust_remote_code`, `num_labels`, `id2label` "
        "and a 4-bit `quantization_config`"
    ),
    **each_of(
        """group_by_length sortish_sampler length_column_name packing packing_strategy eval_packing
        padding_free pad_to_multiple_of""",
        _PADDING,
    ),
    **each_of(
        "gradient_checkpointing_kwargs activation_checkpointing_kwargs",
        NoEffect("checkpointing always covers whole blocks, and is not reentrant"),
    ),
    **each_of(
        """dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        dataset_num_proc""",
        NoEffect("records are read in the training process"),
    ),
    **each_of(
        """ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ddp_backend ddp_timeout local_rank accelerator_config""",
        _TRAFFIC,
    ),
    "average_tokens_across_devices": NoEffect("the loss is always averaged over all processes"),
    **each_of(
        """torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
        liger_kernel_config torch_empty_cache_steps activation_offloading""",
        NoEffect("truetune does not compile the model, swap its kernels or manage its memory"),
    ),
    "use_cache": NoEffect("the key-value cache is off in training"),
    "auto_find_batch_size": NoEffect("the size of a step never changes by itself"),
    **each_of(
        "bf16_full_eval fp16_full_eval", NoEffect("evaluation uses the precision of training")
    ),
    **each_of(
        "eval_accumulation_steps eval_use_gather_object",
        NoEffect("predictions always go to the CPU at once"),
    ),
    **each_of(
        """log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
        log_level_replica skip_memory_metrics debug""",
        NoEffect("the first rank writes one log"),
    ),
    **each_of(
        "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint",
        NoEffect("all processes always write one complete checkpoint, and SIGTERM saves one"),
    ),
    "ignore_data_skip": NoEffect("a resumed run goes straight to its place in the data"),
    "shuffle_dataset": NoEffect("train_sampling_strategy decides the order"),
    "push_to_hub": Read("uploads the model after `train` and `save_model`"),
    **each_of("hub_token hub_private_repo hub_model_id hub_revision", Read("as in transformers")),
    **each_of("hub_strategy hub_always_push", NoEffect("checkpoints are never uploaded")),
    **each_of("optim_args optim_target_modules", Refused("pass optimizer_cls_and_kwargs")),
    "neftune_noise_alpha": Refused("add the noise in a hook on the embeddings"),
    "full_determinism": Refused("call transformers.enable_full_determinism yourself"),
    "parallelism_config": Refused("only data parallelism is offered; use fsdp"),
    **each_of(
        "batch_eval_metrics eval_do_concat_batches",
        Refused("compute_metrics always gets all predictions at once"),
    ),
    "loss_type": Refused("pass compute_loss_func; DPOTrainer has only the sigmoid loss"),
    "beta": Mapped("beta"),
    "disable_dropout": Read("as in TRL"),
    **each_of(
        "precompute_ref_log_probs precompute_ref_batch_size",
        NoEffect("the reference model always scores the pairs before the first step"),
    ),
    **each_of(
        """loss_weights label_smoothing ld_alpha f_divergence_type f_alpha_divergence_coef
        use_weighting discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps""",
        Refused("DPOTrainer has only the sigmoid loss, with a fixed reference model"),
    ),
}


def settings_of(
    changed: Mapping[str, Any],
    unset: Mapping[str, Any],
    implied: Mapping[str, Any],
    ranks: int,
    may_choose: bool = True,
) -> tuple[RunSettings, list[str]]:
    """Returns the settings, and remarks on them, for the fields that a script has `changed`.

    `unset` holds the script's defaults for the rest of `CHOSEN_IF_UNSET`. `implied` holds options
    that follow from Trainer's other arguments, such as the model's name. Unless it `may_choose`,
    a private run takes the script's defaults too.
    """
    parser, values = Parser("Trainer", "", GROUPS), dict(implied)
    for name, value in changed.items():
        policy = FIELDS.get(name, Refused("this version of truetune does not know it"))
        if isinstance(policy, Refused):
            raise InputError(f"{name}={value!r} is not supported: {policy.reason}.")
    remarks = [f"No effect, {clause}." for clause in no_effect_clauses(changed, FIELDS)]
    for name, value in _options(changed, remarks).items():
        is_block = isinstance(value, dict)  # a DeepSpeed or FSDP file, given in place
        values[name] = value if is_block else parser.value_of(name, value, name)
    parsed = with_files(ParsedArgs(values, sources={name: name for name in values}), parser)
    whole = _their_defaults(changed, unset, parsed, may_choose) | dict(parsed.values)
    settings = RunSettings.of(ParsedArgs(whole, sources=parsed.sources), ranks)
    unread = (line.replace("--", "") for line in without_effect(settings, parsed))
    return settings, [*remarks, *parsed.remarks, *unread]


def _their_defaults(
    changed: Mapping[str, Any], unset: Mapping[str, Any], parsed: ParsedArgs, may_choose: bool
) -> dict[str, Any]:
    # A schedule that only transformers can build is not ours to choose either.
    has_schedule = changed.keys() & {"lr_scheduler_type", "lr_scheduler_kwargs"}
    usual: dict[str, Any] = {"lr_scheduler_type": "linear"} if has_schedule else {}
    if may_choose and parsed.values.keys() & {"target_epsilon", "noise_multiplier"}:
        return usual
    left_out = _BATCH if "global_batch_size" in parsed.values else ()
    return usual | {name: value for name, value in unset.items() if name not in left_out}


def _options(changed: Mapping[str, Any], remarks: list[str]) -> dict[str, Any]:
    policies = ((FIELDS[name], value) for name, value in changed.items())
    options = {policy.name: value for policy, value in policies if isinstance(policy, Mapped)}
    if options.get("max_grad_norm", 0) is None:
        options["max_grad_norm"] = 0
    if (optim := changed.get("optim")) in _PLAIN_ADAMW:
        remarks.append(f"optim {optim} is taken as plain AdamW, with its state in fp32.")
    elif optim:
        options["optim"] = optim
    if (order := changed.get("train_sampling_strategy")) in _GROUPED:
        remarks.append(f"No effect, since {_PADDING.reason}: train_sampling_strategy.")
    elif order:
        options["train_sampling_strategy"] = order
    if (schedule := changed.get("lr_scheduler_type")) and schedule not in _OTHER_SCHEDULES:
        options["lr_scheduler_type"] = schedule
    return {name: value for name, value in options.items() if value is not None}
