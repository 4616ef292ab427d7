"""Translates the file of `--fsdp_config` into our options."""

from truetune.errors import InputError
from truetune.settings.distributed import STRATEGIES, fsdp_words, strategy_in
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

_STRATEGY = choice_of(
    {True: "full_shard", False: "shard_grad_op"} | {name: name for name in STRATEGIES}
)
_WITHIN_NODES = {"full_shard": "hybrid_shard", "shard_grad_op": "hybrid_shard_zero2"}

KEYS: dict[str, KeyPolicy] = {
    "transformer_layer_cls_to_wrap": Mapped("fsdp_transformer_layer_cls_to_wrap"),
    "activation_checkpointing": Mapped("gradient_checkpointing", lambda on: switch(on) or None),
    **each_of("reshard_after_forward sharding_strategy", Read("sets the strategy of `--fsdp`")),
    **each_of("cpu_offload offload_params", Read("offloads weights and optimizer state")),
    **each_of(
        "backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers",
        NoEffect("FSDP2 manages its own buffers and traffic"),
    ),
    **each_of("version use_orig_params", NoEffect("FSDP2 is always used")),
    **each_of(
        "cpu_ram_efficient_loading sync_module_states",
        NoEffect("each rank always reads its own shard"),
    ),
    **each_of("auto_wrap_policy min_num_params", NoEffect("FSDP always wraps the model's blocks")),
    "state_dict_type": NoEffect("checkpoints are always sharded, and the final model whole"),
    **each_of("xla xla_fsdp_v2 xla_fsdp_grad_ckpt xla_fsdp_settings", Refused("XLA is not used")),
}


def with_fsdp_config(parsed: ParsedArgs, parser: Parser) -> ParsedArgs:
    file = ForeignFile("fsdp_config", KEYS, parsed, parser)
    file.keys = {key.removeprefix("fsdp_"): value for key, value in file.keys.items()}
    words = fsdp_words(file.values.get("fsdp")) or {"auto_wrap"}
    for key in ("reshard_after_forward", "sharding_strategy"):
        wanted, chosen = file.converted(key, _STRATEGY), strategy_in(words)
        if wanted and chosen and chosen not in (wanted, _WITHIN_NODES.get(wanted)):
            _conflict(file, key, chosen)
        if wanted and not chosen:
            words.add(wanted)
    for key in ("cpu_offload", "offload_params"):
        offloads = file.converted(key, switch)
        if offloads is False and "offload" in words:
            _conflict(file, key, "offload")
        if offloads:
            words.add("offload")
    file.values["fsdp"] = tuple(sorted(words))
    return file.translated()


def _conflict(file: ForeignFile, key: str, word: str) -> None:
    raise InputError(
        f"{file.path}: {key} is {file.keys[key]}, but --fsdp says {word}. "
        "Make them agree, or remove one."
    )
