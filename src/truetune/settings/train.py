"""All the settings of a training run, and the rules that span their groups."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, get_type_hints

from truetune.errors import InputError, PrivacyError
from truetune.settings.data import DataSettings
from truetune.settings.deepspeed import with_deepspeed
from truetune.settings.distributed import DistributedSettings
from truetune.settings.fsdp_config import with_fsdp_config
from truetune.settings.groups import (
    CheckpointSettings,
    LoraSettings,
    ModelSettings,
    OptimizerSettings,
    OutputSettings,
    RecipeSettings,
    StepSettings,
)
from truetune.settings.options import Group, options_of
from truetune.settings.parser import ParsedArgs, Parser
from truetune.settings.privacy import PrivacySettings, UnitSettings

GROUPS: tuple[type[Group], ...] = (
    ModelSettings,
    DataSettings,
    OutputSettings,
    PrivacySettings,
    UnitSettings,
    RecipeSettings,
    StepSettings,
    OptimizerSettings,
    LoraSettings,
    CheckpointSettings,
    DistributedSettings,
)

# Flags that Hugging Face users bring, where "did you mean" would mislead.
REFUSED = {
    "load_in_8bit": "use --load_in_4bit",
    **dict.fromkeys(
        ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "use_bnb_nested_quant"),
        "--load_in_4bit is always NF4, with fp32 scales",
    ),
    "local_rank": "start the ranks with --num_processes or torchrun",
}


@dataclass(frozen=True)
class RunSettings:
    """Every setting of a run but those of its data, which `Trainer` is handed directly."""

    model: ModelSettings
    output: OutputSettings
    privacy: PrivacySettings
    units: UnitSettings
    recipe: RecipeSettings
    steps: StepSettings
    optimizer: OptimizerSettings
    lora: LoraSettings
    checkpoints: CheckpointSettings
    distributed: DistributedSettings

    @property
    def protects_users(self) -> bool:
        return self.privacy.enabled and self.units.user_column is not None

    @property
    def leaves_clipping_open(self) -> bool:
        """Whether the clipping norm may be chosen once the run has begun."""
        privacy = self.privacy
        is_flat = privacy.clipping in (None, "flat")
        return is_flat and not (privacy.per_example_max_grad_norm or self.optimizer.optim == "sgd")

    @property
    def users(self) -> dict[str, Any]:
        """The options that say who a user is, if users are protected."""
        names = ("user_column", "max_records_per_user") if self.protects_users else ()
        return {name: getattr(self.units, name) for name in names}

    def __post_init__(self) -> None:
        if self.model.bias_only and (self.lora.use_peft or self.model.load_in_4bit):
            raise InputError("--bias_only does not go with --use_peft or --load_in_4bit.")
        if self.model.load_in_4bit and not self.lora.use_peft:
            raise InputError("4-bit weights cannot be trained. Add --use_peft to --load_in_4bit.")
        if self.privacy.enabled and self.steps.order_seed is None:
            raise PrivacyError(
                "Epsilon holds only if each step draws its records at random. "
                "Leave out --train_sampling_strategy sequential."
            )

    @classmethod
    def of(cls, parsed: ParsedArgs, world_size: int = 1) -> Self:
        parsed.build(StepSettings).check_batch_size(world_size, parsed.sources)
        return cls(**{name: parsed.build(group) for name, group in get_type_hints(cls).items()})


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    data: DataSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output.load_best_model_at_end:
            self._require_records_to_choose_by()
        if self.output.evaluates != "no" and not self.data.holds_out:
            flag = "--eval_strategy" if self.output.eval_strategy else "--eval_steps"
            raise InputError(
                f"{flag} needs records to evaluate on. Add --eval_data_path or --eval_fraction."
            )

    def _require_records_to_choose_by(self) -> None:
        if self.privacy.enabled and self.data.eval_fraction:
            raise PrivacyError(
                "--eval_fraction holds out private records, and --load_best_model_at_end would "
                "choose the released weights by their exact scores, so epsilon would not hold for "
                "them. Give --eval_data_path with records that need no protection, or keep the "
                "last weights; --average_weights also steadies them."
            )
        if not self.data.holds_out:
            other = "" if self.privacy.enabled else " or --eval_fraction"
            raise InputError(
                f"--load_best_model_at_end needs records to choose by. Add --eval_data_path{other}."
            )


def with_files(parsed: ParsedArgs, parser: Parser) -> ParsedArgs:
    """Adds the options that the files of `--fsdp_config` and `--deepspeed` set."""
    if "fsdp_config" in parsed.values:
        parsed = with_fsdp_config(parsed, parser)
    return with_deepspeed(parsed, parser) if "deepspeed" in parsed.values else parsed


def without_effect(settings: RunSettings, parsed: ParsedArgs) -> list[str]:
    """Returns a remark for each option that the user set and this run will not read."""
    remarks = settings.model.revision_without_effect()
    for names, reason in _unread(settings):
        remarks += parsed.without_effect(names, reason)
    return remarks


def _unread(settings: RunSettings) -> Iterator[tuple[list[str], str]]:
    if not settings.lora.use_peft:
        names = [option.name for option in options_of(LoraSettings) if option.name != "use_peft"]
        yield names, "without --use_peft"
    if not settings.optimizer.is_adamw:
        yield ["adam_beta1", "adam_beta2", "adam_epsilon"], f"on {settings.optimizer.optim}"
    if settings.privacy.clipping == "by_layer":
        yield ["clipping_memory"], "with --clipping by_layer, which sums gradients as they arrive"
    if settings.steps.fixed_steps:
        yield ["num_train_epochs"], "beside --max_steps"
    if settings.privacy.enabled:
        yield ["data_seed", "dataloader_drop_last"], "in a private run, which draws its own batches"
    elif settings.steps.order_seed is None:
        yield ["data_seed"], "on records in sequential order"
    if isinstance(settings, TrainSettings) and not settings.data.holds_out:
        names = ["per_device_eval_batch_size", "max_eval_samples", "predict_with_generate"]
        yield names, "without held-out records"
    if not settings.privacy.enabled:
        yield ["num_records", "gradient_method"], "in an ordinary run"
    if not settings.protects_users:
        yield ["max_records_per_user"], "unless the run is private and has a --user_column"
        if not (isinstance(settings, TrainSettings) and settings.data.eval_fraction):
            yield ["user_column"], "in an ordinary run without --eval_fraction"
    if not settings.output.predict_with_generate:
        yield ["generation_max_length", "generation_num_beams"], "without --predict_with_generate"
    if not settings.output.load_best_model_at_end:
        yield ["metric_for_best_model", "greater_is_better"], "without --load_best_model_at_end"
    if not settings.output.reporters:
        yield ["run_name"], "without --report_to"
    if {"tensorboard", "all"}.isdisjoint(settings.output.reporters):
        yield ["logging_dir"], "without --report_to tensorboard"
    if settings.checkpoints.saves != "steps":
        yield ["save_steps"], f"with --save_strategy {settings.checkpoints.saves}"
    if settings.distributed.sharding is None:
        yield ["fsdp_transformer_layer_cls_to_wrap"], "unless the model is sharded"
    if settings.output.evaluates != "steps":
        yield ["eval_steps"], f"with --eval_strategy {settings.output.evaluates}"
