"""All the settings of a training run, and the rules that span their groups."""

from collections.abc import Iterator
from dataclasses import dataclass

from truetune.errors import InputError
from truetune.settings.groups import (
    DataSettings,
    LoraSettings,
    ModelSettings,
    OptimizerSettings,
    OutputSettings,
    PrivacySettings,
    StepSettings,
)
from truetune.settings.options import Group, options_of
from truetune.settings.parser import Given

GROUPS: tuple[type[Group], ...] = (
    ModelSettings,
    DataSettings,
    OutputSettings,
    PrivacySettings,
    StepSettings,
    OptimizerSettings,
    LoraSettings,
)

# Flags that Hugging Face users bring, where "did you mean" would mislead.
REFUSED = {
    name: reason
    for names, reason in {
        ("fp16",): "use --bf16, or leave it out for fp32",
        ("load_in_4bit", "load_in_8bit"): "weights are held in fp32",
        ("fsdp", "fsdp_config", "deepspeed", "num_processes"): "a run uses one process",
        ("save_strategy", "save_steps", "save_total_limit", "resume_from_checkpoint"): (
            "the model is saved once, at the end of the run"
        ),
        ("dataset_name",): "save the records to a file and pass --data_path",
        ("trust_remote_code",): "only architectures that transformers ships are loaded",
        ("report_to",): "the log is written to run/log.jsonl in the output folder",
    }.items()
    for name in names
}


@dataclass(frozen=True)
class TrainSettings:
    model: ModelSettings
    data: DataSettings
    output: OutputSettings
    privacy: PrivacySettings
    steps: StepSettings
    optimizer: OptimizerSettings
    lora: LoraSettings

    def __post_init__(self) -> None:
        if self.output.evaluates != "no" and self.data.eval_data_path is None:
            flag = "--eval_strategy" if self.output.eval_strategy else "--eval_steps"
            raise InputError(f"{flag} needs records to evaluate on. Add --eval_data_path.")

    @classmethod
    def of(cls, given: Given) -> "TrainSettings":
        return cls(
            model=given.build(ModelSettings),
            data=given.build(DataSettings),
            output=given.build(OutputSettings),
            privacy=given.build(PrivacySettings),
            steps=given.build(StepSettings),
            optimizer=given.build(OptimizerSettings),
            lora=given.build(LoraSettings),
        )


def without_effect(settings: TrainSettings, given: Given) -> list[str]:
    """One sentence for each option that the user gave and this run will not read."""
    return [
        f"--{name} has no effect {reason}."
        for names, reason in _unread(settings)
        for name in names
        if name in given.values
    ]


def _unread(settings: TrainSettings) -> Iterator[tuple[list[str], str]]:
    if not settings.lora.use_peft:
        names = [option.name for option in options_of(LoraSettings) if option.name != "use_peft"]
        yield names, "without --use_peft"
    if not settings.optimizer.optim.startswith("adamw"):
        yield ["adam_beta1", "adam_beta2", "adam_epsilon"], f"on {settings.optimizer.optim}"
    if settings.steps.fixed_steps:
        yield ["num_train_epochs"], "beside --max_steps"
    if settings.data.eval_data_path is None:
        yield ["per_device_eval_batch_size", "max_eval_samples"], "without --eval_data_path"
    if settings.output.evaluates != "steps":
        yield ["eval_steps"], f"with --eval_strategy {settings.output.evaluates}"
