"""The options of a training run, by concern. None means that a value is chosen for the run."""

# ruff: noqa: RUF009  # `option` returns a dataclass field

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from truetune.errors import InputError
from truetune.settings.options import (
    AUTO,
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    POSITIVE_OR_AUTO,
    PROBABILITY,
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
GradientMethod = Literal["auto", "reference"]

REVISION_HELP = (
    "The branch, tag or commit of a model on the Hub; by default main. Adapters load the commit "
    "of their base model that they were trained on."
)
TRUST_HELP = "Run the Python code that comes with the model. Read that code first."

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
class ModelSettings(Group):
    """Model."""

    model_name_or_path: str = option(
        "A model's name on the Hugging Face Hub, or its folder.", aliases=("model_name",)
    )
    revision: str | None = option(REVISION_HELP, None, aliases=("model_revision",))
    trust_remote_code: bool = option(TRUST_HELP, False)
    bf16: bool = option("Compute in bfloat16. Weights, norms and noise stay in fp32.", False)
    fp16: bool = option("Compute in float16, with loss scaling. Weights stay in fp32.", False)
    tf32: bool = option("Let a GPU round fp32 products to TF32. Clipping never does.", False)
    load_in_4bit: bool = option(
        "Hold frozen linear layers and experts as bitsandbytes NF4. Needs --use_peft.", False
    )
    bias_only: bool = option("Train only the biases, and a classifier's head.", False)
    router_aux_loss_coef: float | None = option(
        "The weight of a mixture of experts' balancing loss. By default the model's own, if its "
        "config sets output_router_logits, and otherwise 0.",
        None,
        limit=NOT_NEGATIVE,
    )
    gradient_checkpointing: bool = option(
        "Recompute activations in the backward pass, to save memory.",
        False,
        aliases=("activation_checkpointing",),
    )
    disable_dropout: bool = option("Set every dropout rate in the model's config to 0.", False)
    attn_implementation: Literal["eager", "sdpa"] | None = option(
        "The attention back end; by default the one that transformers picks.", None
    )
    use_cpu: bool = option("Stay on the CPU even if there is a GPU.", False, aliases=("no_cuda",))

    @property
    def precision(self) -> Precision:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "fp32"

    def check_together(self) -> None:
        if self.bf16 and self.fp16:
            raise InputError("Give --bf16 or --fp16, not both.")


def revision_without_effect(model: str, revision: str | None) -> list[str]:
    """For a folder of adapters, the revision is that of their base model."""
    is_whole = Path(model).is_dir() and not Path(model, "adapter_config.json").is_file()
    return ["--revision has no effect on a folder."] if is_whole and revision else []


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
        "Weights that get adapters though they are no layer, such as experts.gate_up_proj.", None
    )
    lora_modules_to_save: tuple[str, ...] | None = option(
        "Layers trained in full beside the adapters. A classifier's head always is.", None
    )


@dataclass(frozen=True)
class StepSettings(Group):
    """Batches and steps."""

    global_batch_size: int | None = option(
        "Examples in a step, over all ranks (their expected number, in a private run).",
        None,
        limit=POSITIVE,
    )
    per_device_train_batch_size: int | None = option(
        "The most examples in a forward pass. Lower it to save memory; `auto` measures what fits.",
        None,
        aliases=("batch_size",),
        limit=POSITIVE_OR_AUTO,
    )
    gradient_accumulation_steps: int | None = option(
        "Forward passes in a step, on each rank.", None, limit=POSITIVE
    )
    num_train_epochs: float | None = option("Passes over the data.", None, limit=POSITIVE)
    max_steps: int | None = option("Steps to take, in place of epochs.", None, limit=_STEPS)
    seed: int = option(
        "Seeds new weights and, in an ordinary run, the order of records and dropout.",
        42,
        limit=SEED,
    )
    data_seed: int | None = option("Seeds the order of records instead.", None, limit=SEED)
    train_sampling_strategy: Literal["random", "sequential"] = option(
        "The order of records in an ordinary run.", "random"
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

    def check_together(self) -> None:
        if self.per_device_train_batch_size is AUTO and self.gradient_accumulation_steps:
            raise InputError(
                "With --per_device_train_batch_size auto, --gradient_accumulation_steps would let "
                "the machine decide the size of a step. Give --global_batch_size instead."
            )

    def check_on(self, ranks: int, sources: Mapping[str, str]) -> None:
        """`sources` tells where the values came from that no flag gave."""
        total, size = self.global_batch_size, self.per_device_train_batch_size
        passes = self.gradient_accumulation_steps
        if total and size and passes and total != size * passes * ranks:
            names = (
                "global_batch_size",
                "per_device_train_batch_size",
                "gradient_accumulation_steps",
            )
            of_total, of_size, of_passes = (sources.get(name, f"--{name}") for name in names)
            times = f" times {ranks} ranks" if ranks > 1 else ""
            raise InputError(
                f"{of_total} is {total}, but {of_size} {size} times {of_passes} {passes}{times} "
                f"is {size * passes * ranks}. Give two of the three."
            )


@dataclass(frozen=True)
class OptimizerSettings(Group):
    """Optimizer and schedule."""

    optim: OptimizerName = option("The optimizer; the adamw names mean the same.", "adamw_torch")
    learning_rate: float | None = option("The peak learning rate.", None, limit=POSITIVE)
    lr_scheduler_type: ScheduleName | None = option(
        "The schedule; by default linear, or constant in a private run.", None
    )
    warmup_steps: float = option(
        "Steps of linear warm-up; below 1, a share of the run.", 0, limit=_COUNT_OR_SHARE
    )
    warmup_ratio: float = option("The share of the run that is warm-up.", 0, limit=UP_TO_ONE)
    weight_decay: float = option(
        "Weight decay, on all but biases and norm layers.", 0.0, limit=NOT_NEGATIVE
    )
    adam_beta1: float = option("AdamW's first decay rate.", 0.9, limit=BELOW_ONE)
    adam_beta2: float = option("AdamW's second decay rate.", 0.999, limit=BELOW_ONE)
    adam_epsilon: float = option("AdamW's term against division by 0.", 1e-8, limit=POSITIVE)
    max_grad_norm: float | None = option(
        "Clip the whole step's gradient to this norm; 0 turns it off. By default 1, or off in a "
        "private run, where it acts after the noise.",
        None,
        limit=NOT_NEGATIVE,
    )
    average_weights: bool = option(
        "Evaluate and save a running mean of the weights, which leans to the last steps.", False
    )

    def check_together(self) -> None:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("Give --warmup_steps or --warmup_ratio, not both.")


@dataclass(frozen=True)
class PrivacySettings(Group):
    """Privacy."""

    target_epsilon: float | None = option(
        "Train privately, with the least noise that keeps epsilon within this.",
        None,
        limit=POSITIVE,
    )
    noise_multiplier: float | None = option(
        "Train privately, with noise of this many clipping norms.", None, limit=NOT_NEGATIVE
    )
    target_delta: float | None = option(
        "The delta of the guarantee; by default well below 1 / records.", None, limit=PROBABILITY
    )
    per_example_max_grad_norm: float | None = option(
        "Clip each example's gradient to this norm; by default 0.1.", None, limit=POSITIVE
    )
    clipping: Literal["flat", "automatic", "by_layer"] | None = option(
        "How a gradient is kept within that norm: cut if it is longer (the default), always scaled "
        "to it, or cut tensor by tensor.",
        None,
    )
    noise_corrected_adam: bool | None = option(
        "Take the noise's variance out of AdamW's second moment.", None
    )
    privacy_ledger: Path | None = option(
        "A file that adds up the runs on this data, and refuses one that would pass its budget.",
        None,
    )
    privacy_budget: float | None = option(
        "The epsilon that all runs in a new --privacy_ledger may spend.", None, limit=POSITIVE
    )
    base_model_data: Literal["public", "other_people"] | None = option(
        "Declares what truetune trained the base model on. `public`: its runs without privacy saw "
        "only public data. `other_people`: none of its runs saw anyone in this data.",
        None,
    )
    clipping_memory: float | None = option(
        "GiB that a rank may spend on keeping examples' gradients; beyond it, a second pass is "
        "taken. By default unlimited, or with --gradient_checkpointing a tenth of what the weights "
        "and the optimizer take.",
        None,
        limit=NOT_NEGATIVE,
    )
    gradient_method: GradientMethod = option(
        "How each example's gradient is computed. `reference` is plain autograd on one example at "
        "a time, which is slow; `auto` falls back to it where the fast way cannot follow a model.",
        "auto",
    )
    insecure_privacy_seed: int | None = option(
        "For tests only: fixes sampling and noise, which voids the guarantee.", None, limit=SEED
    )

    @property
    def enabled(self) -> bool:
        return self.target_epsilon is not None or self.noise_multiplier is not None

    def check_together(self) -> None:
        if self.target_epsilon is not None and self.noise_multiplier is not None:
            raise InputError(
                "Give --target_epsilon or --noise_multiplier, not both: each decides the other."
            )
        if self.privacy_budget and not self.privacy_ledger:
            raise InputError("--privacy_budget needs a --privacy_ledger to keep it in.")
        if self.privacy_ledger and self.insecure_privacy_seed is not None:
            raise InputError("A run with --insecure_privacy_seed has no epsilon for the ledger.")
        for name, value in vars(self).items():
            is_set = value is not None and value is not False and name != "gradient_method"
            if is_set and not self.enabled:
                raise InputError(
                    f"--{name} is for private runs, and this run would not be private. "
                    "Add --target_epsilon or --noise_multiplier, or remove it."
                )


@dataclass(frozen=True)
class OutputSettings(Group):
    """Output, evaluation and logging."""

    output_dir: Path = option("The folder for the trained model.", Path("trainer_output"))
    run_dir: Path | None = option(
        "The folder for the log, the report and checkpoints, which are not for release; by default "
        "the output folder's name with .run added.",
        None,
    )
    overwrite_output_dir: bool = option(
        "Replace the model in a folder that is not empty. Other files are kept.", False
    )
    eval_strategy: Literal["no", "steps", "epoch"] | None = option(
        "When to evaluate between the start and the end; by default steps if --eval_steps or "
        "--load_best_model_at_end is given, and otherwise no.",
        None,
        aliases=("evaluation_strategy",),
    )
    eval_steps: float | None = option(
        "Steps between evaluations; below 1, a share of the run. By default --logging_steps if "
        "that is given, and otherwise 0.1.",
        None,
        limit=_INTERVAL,
    )
    per_device_eval_batch_size: int | None = option(
        "Examples in a forward pass of evaluation; by default as in training.", None, limit=POSITIVE
    )
    predict_with_generate: bool = option(
        "At each evaluation, also write the model's answers to the run folder.", False
    )
    generation_max_length: int = option("The most tokens in such an answer.", 128, limit=POSITIVE)
    generation_num_beams: int = option("Beams for those answers.", 1, limit=POSITIVE)
    logging_steps: float | None = option(
        "Steps between lines of the log; below 1, a share of the run. By default 0.02.",
        None,
        limit=_INTERVAL,
    )
    disable_tqdm: bool = option("Print plain lines in place of the progress bar.", False)
    report_to: tuple[str, ...] = option(
        "Also send the log's figures to tensorboard, wandb, mlflow or another of transformers' "
        "integrations; `all` means every one that is installed. Epsilon does not cover them.",
        ("none",),
    )
    run_name: str | None = option("The run's name there; by default the output folder's.", None)
    logging_dir: Path | None = option(
        "TensorBoard's folder; by default `tensorboard` in the run folder.", None
    )
    load_best_model_at_end: bool = option(
        "Save the weights that scored best on the held-out records, in place of the last ones.",
        False,
    )
    metric_for_best_model: str | None = option(
        "That score: loss (the default), perplexity, or a classifier's accuracy.", None
    )
    greater_is_better: bool | None = option(
        "Whether the highest score is the best; by default only for accuracy.", None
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
        """Its key in the log."""
        return "eval_" + (self.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def prefers_greater(self) -> bool:
        asked = self.greater_is_better
        return self.best_metric == "eval_accuracy" if asked is None else asked

    def check_together(self) -> None:
        if len(self.report_to) > 1 and {"all", "none"} & set(self.report_to):
            raise InputError("--report_to takes `all` or `none` alone, or a list of integrations.")
        if self.best_metric not in ("eval_loss", "eval_perplexity", "eval_accuracy"):
            raise InputError(
                f'--metric_for_best_model cannot be "{self.metric_for_best_model}". Choose from: '
                "loss, perplexity, accuracy. truetune.Trainer takes any metric of your own."
            )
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
        "When to save a checkpoint; by default steps if --save_steps is given, and otherwise no. "
        "SIGTERM and SIGHUP always save one.",
        None,
    )
    save_steps: float | None = option(
        "Steps between checkpoints; below 1, a share of the run. By default 500.",
        None,
        limit=_INTERVAL,
    )
    save_total_limit: int | None = option("Keep only this many checkpoints.", None, limit=POSITIVE)
    resume_from_checkpoint: str | None = option(
        "A checkpoint's folder. Alone, or as `latest`: the newest in the run folder, if any.",
        None,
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
