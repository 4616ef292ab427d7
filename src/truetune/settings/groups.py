"""The options of a training run, by concern. None means that truetune chooses the value."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.options import (
    AUTO,
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_OR_AUTO,
    REQUIRED,
    SEED,
    UP_TO_ONE,
    Group,
    Limit,
    option,
)

Precision = Literal["fp32", "bf16", "fp16"]
OptimizerName = Literal["adamw_torch", "adamw_torch_fused", "adamw", "adamw_hf", "sgd", "adafactor"]
ScheduleName = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
]

_ERRORS = ("loss", "perplexity", "mse", "mae")
_HEAVIEST = 1e6  # of class weights, so that a weighted gradient's squares stay within fp32
_OVERWRITE_HELP = "Replace the model in a folder that is not empty. Other files are kept."
# Hugging Face's scripts pass -1 for "not set".
_STEPS = Limit("above 0 (or -1, for not set)", lambda value: value > 0 or value == -1)
_COUNT_OR_SHARE = Limit(
    "a whole number of steps, or a share below 1",
    lambda value: 0 <= value < 1 or (value > 0 and value == int(value)),
)
_INTERVAL = Limit(
    "a whole number of steps above 0, or a share below 1",
    lambda value: value > 0 and _COUNT_OR_SHARE.allows(value),
)


@dataclass(frozen=True)
class PretrainedSettings(Group):
    """The model that a command loads."""

    model_name_or_path: str = option(
        "A model's folder, such as a run's output, or its name on the Hugging Face Hub.",
        REQUIRED,
        aliases=("model_name",),
    )
    _: KW_ONLY
    revision: str | None = option(
        "The branch, tag or commit of a model on the Hub. By default main, or for adapters the "
        "commit of the base model that they were trained on.",
        aliases=("model_revision",),
    )
    trust_remote_code: bool = option(
        "Run the Python code that comes with the model. Read that code first.", False
    )

    def revision_without_effect(self) -> list[str]:
        """A folder has no revision, unless it holds adapters, whose base model has one."""
        path = Path(self.model_name_or_path)
        is_whole = path.is_dir() and not (path / "adapter_config.json").is_file()
        return ["--revision has no effect on a folder."] if is_whole and self.revision else []


@dataclass(frozen=True)
class ModelSettings(PretrainedSettings):
    """Model."""

    bf16: bool = option("Compute in bfloat16. Weights, norms and noise stay in fp32.", False)
    fp16: bool = option("Compute in float16, with loss scaling. Weights stay in fp32.", False)
    tf32: bool = option("Allow TF32 matrix products on a GPU, except in clipping.", False)
    load_in_4bit: bool = option(
        "Store frozen linear layers and experts in 4 bits (NF4). Needs --use_peft.", False
    )
    bias_only: bool = option("Train only the biases, and a classifier's head.", False)
    router_aux_loss_coef: float | None = option(
        "The weight of a mixture of experts' balancing loss. By default the model's own, if its "
        "config sets output_router_logits, and otherwise 0.",
        limit=NOT_NEGATIVE,
    )
    gradient_checkpointing: bool = option(
        "Recompute activations in the backward pass, to save memory.",
        False,
        aliases=("activation_checkpointing",),
    )
    disable_dropout: bool | None = option(
        "Set every dropout rate in the model's config to 0; by default only with a private head, "
        "or for a model that writes text if truetune chooses the rate from --target_epsilon."
    )
    attn_implementation: Literal["eager", "sdpa"] | None = option(
        "The attention back end; by default the one that transformers picks."
    )
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False, aliases=("no_cuda",))

    @property
    def precision(self) -> Precision:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "fp32"

    def check_together(self) -> None:
        if self.bf16 and self.fp16:
            raise InputError("Give --bf16 or --fp16, not both.")


@dataclass(frozen=True)
class ExportSettings(PretrainedSettings):
    """Export."""

    output_dir: Path = option("The folder for the merged model.", REQUIRED)
    overwrite_output_dir: bool = option(_OVERWRITE_HELP, False)


@dataclass(frozen=True)
class LoraSettings(Group):
    """LoRA."""

    use_peft: bool = option(
        "Train LoRA adapters and leave the model's weights frozen.", False, aliases=("use_lora",)
    )
    lora_r: int = option("The adapters' rank.", 16, aliases=("peft_lora_r",), limit=POSITIVE)
    lora_alpha: int = option(
        "Adapters are scaled by alpha / rank.", 32, aliases=("peft_lora_alpha",), limit=POSITIVE
    )
    lora_dropout: float = option("Dropout on the adapters' input.", 0.0, limit=BELOW_ONE)
    lora_target_modules: tuple[str, ...] = option(
        "The layers that get adapters.", ("all-linear",), aliases=("target_modules",)
    )
    lora_target_parameters: tuple[str, ...] | None = option(
        "Parameters outside any layer that get adapters, such as experts.gate_up_proj."
    )
    lora_modules_to_save: tuple[str, ...] | None = option(
        "Layers to train in full beside the adapters. A classifier's head is always one."
    )


@dataclass(frozen=True)
class RecipeSettings(Group):
    """The recipe."""

    private_head: bool | None = option(
        "First fit the output layer on frozen features, with a share of --target_epsilon. By "
        "default a model that needs a new head gets one, unless you choose the learning rate."
    )
    freeze_embeddings: bool | None = option(
        "Leave the embedding tables untrained; by default only with a private head."
    )
    class_weights: tuple[str, ...] | None = option(
        "`balanced`, or a weight for each class in the order of --labels. A private run applies "
        "them after clipping, as shares of the largest."
    )
    beta: float | None = option(
        "How closely preference tuning keeps to the model that it starts from; by default 0.1.",
        limit=POSITIVE,
    )

    @property
    def balances_classes(self) -> bool:
        return [word.lower() for word in self.class_weights or ()] == ["balanced"]

    @property
    def given_class_weights(self) -> tuple[float, ...] | None:
        if self.class_weights is None or self.balances_classes:
            return None
        return tuple(map(_class_weight, self.class_weights))

    @property
    def weighting(self) -> str | None:
        """--class_weights in one spelling."""
        if weights := self.given_class_weights:
            return " ".join(repr(weight).removesuffix(".0") for weight in weights)
        return "balanced" if self.balances_classes else None

    def check_together(self) -> None:
        if self.given_class_weights == ():
            raise InputError("--class_weights is empty. Give `balanced`, or a weight a class.")


def _class_weight(word: str) -> float:
    with suppress(ValueError):
        if 1 / _HEAVIEST <= float(word) <= _HEAVIEST:
            return float(word)
    raise InputError(
        f"--class_weights needs `balanced` alone, or numbers from {1 / _HEAVIEST:g} to "
        f'{_HEAVIEST:g}, not "{word}".'
    )


@dataclass(frozen=True)
class StepSettings(Group):
    """Batches and steps."""

    global_batch_size: int | None = option(
        "Examples in a step, over all processes. In a private run it is their expected number.",
        limit=POSITIVE,
    )
    per_device_train_batch_size: int | None = option(
        "The most examples in a forward pass. Lower it to save memory; `auto` measures what fits.",
        aliases=("batch_size",),
        limit=POSITIVE_OR_AUTO,
    )
    gradient_accumulation_steps: int | None = option(
        "Micro-batches in a step, on each process.", limit=POSITIVE
    )
    num_train_epochs: float | None = option("Passes over the data.", limit=POSITIVE)
    max_steps: int | None = option("Steps to take, in place of epochs.", limit=_STEPS)
    seed: int = option(
        "Seeds new weights. Without privacy, it also seeds the order of records and dropout.",
        42,
        limit=SEED,
    )
    data_seed: int | None = option("A separate seed for the order of records.", limit=SEED)
    train_sampling_strategy: Literal["random", "sequential"] = option(
        "The order of records in a run without privacy.", "random"
    )
    dataloader_drop_last: bool = option("Leave out an epoch's last step if it is short.", False)

    @property
    def order_seed(self) -> int | None:
        if self.train_sampling_strategy == "sequential":
            return None
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def fixed_steps(self) -> int | None:
        return None if self.max_steps == -1 else self.max_steps

    @property
    def has_length(self) -> bool:
        return bool(self.fixed_steps or self.num_train_epochs)

    def check_together(self) -> None:
        if self.per_device_train_batch_size is AUTO and self.gradient_accumulation_steps:
            raise InputError(
                "With --per_device_train_batch_size auto, --gradient_accumulation_steps would let "
                "the machine decide the size of a step. Give --global_batch_size instead."
            )

    def check_batch_size(self, world_size: int, sources: Mapping[str, str]) -> None:
        """Refuses three sizes that disagree. `sources` names the files that set any of them."""
        total, size = self.global_batch_size, self.per_device_train_batch_size
        passes = self.gradient_accumulation_steps
        if total and size and passes and total != size * passes * world_size:
            names = (
                "global_batch_size",
                "per_device_train_batch_size",
                "gradient_accumulation_steps",
            )
            of_total, of_size, of_passes = (sources.get(name, f"--{name}") for name in names)
            times = f" times {world_size} ranks" if world_size > 1 else ""
            raise InputError(
                f"{of_total} is {total}, but {of_size} {size} times {of_passes} {passes}{times} "
                f"is {size * passes * world_size}. Give two of the three."
            )


@dataclass(frozen=True)
class OptimizerSettings(Group):
    """Optimizer and schedule."""

    optim: OptimizerName = option("The optimizer. Every adamw name means AdamW.", "adamw_torch")
    learning_rate: float | None = option("The peak learning rate.", limit=POSITIVE)
    lr_scheduler_type: ScheduleName | None = option(
        "The schedule; by default linear, or constant in a private run with no private head."
    )
    warmup_steps: float = option(
        "Steps of linear warm-up; below 1, a share of the run.", 0, limit=_COUNT_OR_SHARE
    )
    warmup_ratio: float = option("The share of the run that is warm-up.", 0, limit=UP_TO_ONE)
    weight_decay: float = option(
        "Weight decay, on all but biases and norm layers.", 0.0, limit=NOT_NEGATIVE
    )
    adam_beta1: float | None = option(
        "AdamW's beta1; by default 0.9, or less in a short private run.", limit=BELOW_ONE
    )
    adam_beta2: float = option("AdamW's beta2.", 0.999, limit=BELOW_ONE)
    adam_epsilon: float = option("AdamW's epsilon, unrelated to privacy.", 1e-8, limit=POSITIVE)
    max_grad_norm: float | None = option(
        "Clip the whole step's gradient to this norm; 0 turns it off. By default 1, or off in a "
        "private run, where it acts after the noise.",
        limit=NOT_NEGATIVE,
    )
    average_weights: bool = option(
        "Evaluate and save a moving average of the weights, in which later steps count more.", False
    )

    @property
    def is_adamw(self) -> bool:
        return self.optim.startswith("adamw")

    def check_together(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("Give --warmup_steps or --warmup_ratio, not both.")


@dataclass(frozen=True)
class OutputSettings(Group):
    """Output, evaluation and logging."""

    output_dir: Path = option("The folder for the trained model.", Path("trainer_output"))
    run_dir: Path | None = option(
        "The folder for the log, the report and checkpoints, which are not for release; by default "
        "the output folder's name with .run added."
    )
    overwrite_output_dir: bool = option(_OVERWRITE_HELP, False)
    eval_strategy: Literal["no", "steps", "epoch"] | None = option(
        "When to evaluate during training. By default `steps` if --eval_steps or "
        "--load_best_model_at_end is given, and otherwise `no`.",
        aliases=("evaluation_strategy",),
    )
    eval_steps: float | None = option(
        "Steps between evaluations; below 1, a share of the run. By default --logging_steps if "
        "that is given, and otherwise 0.1.",
        limit=_INTERVAL,
    )
    per_device_eval_batch_size: int | None = option(
        "Examples in a forward pass of evaluation; by default as in training.", limit=POSITIVE
    )
    predict_with_generate: bool = option(
        "At each evaluation, also write the model's answers to the run folder.", False
    )
    generation_max_length: int = option(
        "The most tokens in a generated answer.", 128, limit=POSITIVE
    )
    generation_num_beams: int = option("Beams for generating answers.", 1, limit=POSITIVE)
    logging_steps: float | None = option(
        "Steps between lines of the log; below 1, a share of the run. By default 0.02.",
        limit=_INTERVAL,
    )
    disable_tqdm: bool = option("Print plain lines in place of the progress bar.", False)
    report_to: tuple[str, ...] = option(
        "Also log to tensorboard, wandb, mlflow or another of transformers' "
        "integrations; `all` means every one that is installed. Epsilon does not cover them.",
        ("none",),
    )
    run_name: str | None = option("The name for --report_to; by default the output folder's.")
    logging_dir: Path | None = option(
        "TensorBoard's folder; by default `tensorboard` in the run folder."
    )
    load_best_model_at_end: bool = option(
        "Save the weights that scored best on the held-out records, in place of the last ones.",
        False,
    )
    metric_for_best_model: str | None = option(
        "The metric that picks the best weights: loss (the default), or another of the task's "
        "held-out scores, such as perplexity, accuracy, f1 or mae."
    )
    greater_is_better: bool | None = option(
        "Whether the highest score is the best; by default yes, except for a loss or an error."
    )

    @property
    def run_folder(self) -> Path:
        return self.run_dir or run_folder_beside(self.output_dir)

    @property
    def evaluates(self) -> str:
        is_wanted = self.eval_steps or self.load_best_model_at_end
        return self.eval_strategy or ("steps" if is_wanted else "no")

    @property
    def reporters(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in self.report_to if name != "none"))

    @property
    def best_metric(self) -> str:
        """The metric's key in the log."""
        return "eval_" + (self.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def prefers_greater(self) -> bool:
        asked = self.greater_is_better
        return self.best_metric.removeprefix("eval_") not in _ERRORS if asked is None else asked

    def check_together(self) -> None:
        if len(self.report_to) > 1 and {"all", "none"} & set(self.report_to):
            raise InputError("--report_to takes `all` or `none` alone, or a list of integrations.")
        if self.load_best_model_at_end and self.eval_strategy == "no":
            raise InputError(
                "--load_best_model_at_end needs scores to choose by. Set --eval_strategy to steps "
                "or epoch."
            )


def run_folder_beside(output_dir: Path) -> Path:
    """Every name of one output folder leads to the same run folder."""
    if output_dir.name in ("", "..") or output_dir.is_symlink():
        output_dir = output_dir.resolve()
    return output_dir.parent / f"{output_dir.name}.run"


@dataclass(frozen=True)
class CheckpointSettings(Group):
    """Checkpoints."""

    save_strategy: Literal["no", "steps", "epoch"] | None = option(
        "When to checkpoint; by default `steps` if --save_steps is given, and otherwise `no`. "
        "SIGTERM and SIGHUP always save one."
    )
    save_steps: float | None = option(
        "Steps between checkpoints; below 1, a share of the run. By default 500.", limit=_INTERVAL
    )
    save_total_limit: int | None = option("Keep only this many checkpoints.", limit=POSITIVE)
    resume_from_checkpoint: str | None = option(
        "A checkpoint's folder. With no value or `latest`, the newest checkpoint, if there is one.",
        bare="latest",
    )

    @property
    def saves(self) -> str:
        return self.save_strategy or ("steps" if self.save_steps else "no")

    @property
    def resumes(self) -> bool:
        return self.resumes_latest or self.named_checkpoint is not None

    @property
    def resumes_latest(self) -> bool:
        return str(self.resume_from_checkpoint).lower() in ("latest", "true")

    @property
    def named_checkpoint(self) -> Path | None:
        name = self.resume_from_checkpoint
        is_switch = self.resumes_latest or str(name).lower() == "false"
        return None if name is None or is_switch else Path(name).expanduser()
