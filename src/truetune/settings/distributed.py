"""The options for several processes, and for sharding the model over them."""

from dataclasses import dataclass
from pathlib import Path

from truetune.errors import InputError
from truetune.settings.options import POSITIVE, Group, option

# name: (shards within a node only, frees gathered weights after the forward pass)
STRATEGIES = {
    "full_shard": (False, True),
    "shard_grad_op": (False, False),
    "hybrid_shard": (True, True),
    "hybrid_shard_zero2": (True, False),
    "no_shard": None,
}
_SWITCHES = {"true": "auto_wrap", "false": "no_shard"}
_WORDS = (*STRATEGIES, "offload", "auto_wrap")


@dataclass(frozen=True)
class Sharding:
    within_nodes: bool
    frees_after_forward: bool
    offloads: bool
    unit_classes: tuple[str, ...]  # empty: the blocks that the model itself names


@dataclass(frozen=True)
class DistributedSettings(Group):
    """Several processes."""

    num_processes: int | None = option(
        "Start this many processes on this machine. Not needed under torchrun or accelerate.",
        limit=POSITIVE,
    )
    fsdp: tuple[str, ...] | None = option(
        f"Shard the model with FSDP2: any of {', '.join(_WORDS)}. With no value, it means "
        "full_shard. Without the flag, each process holds a whole copy.",
        bare="True",
    )
    fsdp_transformer_layer_cls_to_wrap: tuple[str, ...] | None = option(
        "The module classes that FSDP wraps; by default the model's transformer blocks."
    )
    fsdp_config: Path | None = option("A JSON file of FSDP options, as Trainer takes it.")
    deepspeed: Path | None = option(
        "A DeepSpeed JSON file. It is translated into flags; DeepSpeed itself is not run."
    )

    def check_together(self) -> None:
        words = fsdp_words(self.fsdp)
        if unknown := [word for word in words if word not in _WORDS]:
            raise InputError(f'--fsdp cannot be "{unknown[0]}". Choose from: {", ".join(_WORDS)}.')
        if len(chosen := words & STRATEGIES.keys()) > 1:
            raise InputError(f"--fsdp takes one of {' and '.join(sorted(chosen))}, not both.")
        if {"no_shard", "offload"} <= words:
            raise InputError("--fsdp offload needs sharded weights. Give it with full_shard.")

    @property
    def sharding(self) -> Sharding | None:
        words = fsdp_words(self.fsdp)
        strategy = STRATEGIES[strategy_in(words) or ("full_shard" if words else "no_shard")]
        classes = self.fsdp_transformer_layer_cls_to_wrap or ()
        return Sharding(*strategy, "offload" in words, classes) if strategy else None


def fsdp_words(words: tuple[str, ...] | None) -> set[str]:
    return {_SWITCHES.get(word, word) for word in " ".join(words or ()).lower().split()}


def strategy_in(words: set[str]) -> str | None:
    return next((word for word in words if word in STRATEGIES), None)
