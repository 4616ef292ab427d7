"""Argument objects with Hugging Face's and TRL's fields, which change nothing in the process."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from transformers.training_args import ParallelMode

from truetune.distributed.launch import launched_ranks
from truetune.distributed.process_group import device_for, join
from truetune.errors import InputError
from truetune.settings.arguments import CHOSEN_IF_UNSET, OURS

# transformers would act on these at once: patch every later model, or refuse a CPU.
_HIDDEN_FROM_TRANSFORMERS = ("deepspeed", "fsdp", "tf32", "bf16", "torch_compile")
_LIBRARIES = ("transformers.", "trl.", "truetune.")
_THEIRS = {each.name: each for each in fields(transformers.TrainingArguments)}


class _Unset:
    """Marks a default that the script has not replaced.

    `HfArgumentParser` and `dataclasses.replace` pass every field to the constructor. So the mark is
    on the value, which otherwise acts as the number or name that transformers has there.
    """


class _UnsetInt(_Unset, int):
    pass


class _UnsetFloat(_Unset, float):
    pass


class _UnsetName(_Unset, str):
    @property
    def value(self) -> str:
        """transformers would hold an enum here, and reads this attribute."""
        return str(self)


def _unset_field(name: str, default: float | None = None) -> Any:
    """Gives transformers' numeric field of this name, with a marked default."""
    usual: Any = _THEIRS[name].default if default is None else default
    marked = _UnsetInt(usual) if isinstance(usual, int) else _UnsetFloat(usual)
    return field(default=marked, metadata=_THEIRS[name].metadata)


def _without_mark(value: Any) -> Any:
    kind = {_UnsetInt: int, _UnsetFloat: float, _UnsetName: str}.get(type(value))
    return kind(value) if kind else value


class _Resolved(int):
    """A truth value that `__post_init__` wrote, as opposed to one that the script gave.

    transformers fills in both names of checkpointing, and lets the new one win. Without this mark,
    `dataclasses.replace(args, gradient_checkpointing=False)` would lose to the copied new name.
    """

    def __repr__(self) -> str:
        return repr(bool(self))


@dataclass(repr=False)
class TrainingArguments(transformers.Seq2SeqTrainingArguments):
    """The fields of `TrainingArguments` and `Seq2SeqTrainingArguments`, and ours.

    The constructor also takes those of `SFTConfig`, and `load_in_4bit`. They are not fields of
    this class, because scripts have flags of the same names, which `HfArgumentParser` would refuse.
    """

    # A private run chooses these, unless the script gives them.
    per_device_train_batch_size: int = _unset_field("per_device_train_batch_size")
    gradient_accumulation_steps: int = _unset_field("gradient_accumulation_steps")
    num_train_epochs: float = _unset_field("num_train_epochs")
    learning_rate: float = _unset_field("learning_rate")
    adam_beta1: float = _unset_field("adam_beta1")
    max_grad_norm: float = _unset_field("max_grad_norm")
    # argparse would take the mark off a default that is text.
    lr_scheduler_type: str | None = None  # type: ignore[assignment]

    target_epsilon: float | None = None
    noise_multiplier: float | None = None
    target_delta: float | None = None
    per_example_max_grad_norm: float | None = None
    clipping: str | None = None
    average_weights: bool = False
    privacy_ledger: str | None = None
    privacy_budget: float | None = None
    clipping_memory: float | None = None
    insecure_privacy_seed: int | None = None
    global_batch_size: int | None = None
    gradient_method: str = "auto"
    base_model_data: str | None = None
    user_column: str | None = None
    max_records_per_user: int | None = None
    num_records: int | None = None
    run_dir: str | None = None
    class_weights: list[str] | None = None  # A script may give "balanced", or numbers.

    # transformers' earlier releases had these fields.
    evaluation_strategy: str | None = None
    warmup_ratio: float | None = None
    overwrite_output_dir: bool | None = None
    logging_dir: str | None = None
    group_by_length: bool = False
    no_cuda: bool = False
    save_safetensors: bool = True
    fsdp_transformer_layer_cls_to_wrap: str | None = None

    def __new__(cls, *_: Any, **given: Any) -> Self:
        wider: Any = _WITH_EVERY_FIELD.get(cls)
        needs_more = wider and given.keys() - cls.__dataclass_fields__.keys()
        return super().__new__(wider if needs_more else cls)

    def __post_init__(self) -> None:
        self._take_old_spelling("evaluation_strategy", "eval_strategy", unless="no")
        if isinstance(self.activation_checkpointing, _Resolved | None):
            self.activation_checkpointing = self.gradient_checkpointing
        self.use_cpu |= self.no_cuda
        if _has_our_class_weights(self):  # Reporters write the fields as JSON.
            self.class_weights = _plain(self.class_weights)
        self.distributed_state = None
        hidden = {name: getattr(self, name) for name in _HIDDEN_FROM_TRANSFORMERS}
        vars(self).update(dict.fromkeys(hidden))
        if isinstance(self.lr_scheduler_type, _Unset | None):
            self.lr_scheduler_type = hidden["lr_scheduler_type"] = _UnsetName("linear")
        try:
            super().__post_init__()
        finally:
            vars(self).update(hidden)
        vars(self).update(activation_checkpointing=_Resolved(bool(self.gradient_checkpointing)))

    def to_dict(self) -> dict[str, Any]:
        values = {name: _without_mark(value) for name, value in super().to_dict().items()}
        return values | {"activation_checkpointing": bool(self.activation_checkpointing)}

    def _take_old_spelling(self, old: str, new: str, unless: object) -> None:
        if (value := getattr(self, old)) is None:
            return
        if getattr(self, new) not in (unless, value):
            raise InputError(f"{old} is the old name of {new}, and they differ. Give one.")
        setattr(self, new, value)

    @property
    def _setup_devices(self) -> torch.device:
        return device_for(self.use_cpu)

    @property
    def n_gpu(self) -> int:
        return int(self.device.type == "cuda")

    @property
    def world_size(self) -> int:
        return launched_ranks() or 1

    @property
    def parallel_mode(self) -> ParallelMode:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def process_index(self) -> int:
        return int(os.environ.get("RANK", 0)) if launched_ranks() else 0

    @property
    def local_process_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0)) if launched_ranks() else 0

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        if self.world_size == 1:
            yield
            return
        ranks = join(self.use_cpu)
        goes_first = (self.local_process_index if local else self.process_index) == 0
        if not goes_first:
            ranks.barrier()
        try:
            yield
        finally:
            if goes_first:
                ranks.barrier()


Seq2SeqTrainingArguments = TrainingArguments


@dataclass(repr=False)
class _WithTrlFields(TrainingArguments):
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [  # type: ignore[misc]
        *TrainingArguments._VALID_DICT_FIELDS,
        "model_init_kwargs",
        "dataset_kwargs",
    ]

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    chat_template_path: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | str | None = None
    dataset_num_proc: int | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    shuffle_dataset: bool = False
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = False
    pad_to_multiple_of: int | str | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    loss_type: str = "nll"
    activation_offloading: bool = False
    max_seq_length: int | None = None  # This is max_length in TRL's earlier releases.

    def __post_init__(self) -> None:
        self._take_old_spelling("max_seq_length", "max_length", unless=1024)
        super().__post_init__()


@dataclass(repr=False)
class _WithTrlDefaults(_WithTrlFields):
    logging_steps: float = 10
    bf16: bool | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.bf16 = not self.fp16 if self.bf16 is None else self.bf16
        if self.gradient_checkpointing is None and self.activation_checkpointing is None:
            self.activation_checkpointing = True
        super().__post_init__()


@dataclass(repr=False)
class SFTConfig(_WithTrlDefaults):
    """It has TRL's fields and defaults. The constructor also takes `load_in_4bit`."""

    learning_rate: float = _unset_field("learning_rate", 2e-5)


@dataclass(repr=False)
class DPOConfig(_WithTrlDefaults):
    """It has TRL's fields and defaults. The constructor also takes `load_in_4bit`."""

    learning_rate: float = _unset_field("learning_rate", 1e-6)
    beta: float = 0.1
    disable_dropout: bool = True
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])  # type: ignore[assignment]
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    use_weighting: bool = False
    discopop_tau: float = 0.05
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512

    def __post_init__(self) -> None:
        if isinstance(self.loss_type, str):
            self.loss_type = [self.loss_type]
        super().__post_init__()


@dataclass(repr=False)
class FullTrainingArguments(_WithTrlFields):
    """What `TrainingArguments(...)` gives when it is passed more than its own fields."""

    load_in_4bit: bool = False


@dataclass(repr=False)
class FullSFTConfig(SFTConfig):
    """What `SFTConfig(...)` gives when it is passed `load_in_4bit`."""

    load_in_4bit: bool = False


@dataclass(repr=False)
class FullDPOConfig(DPOConfig):
    """What `DPOConfig(...)` gives when it is passed `load_in_4bit`."""

    load_in_4bit: bool = False


_WITH_EVERY_FIELD: dict[type, type] = {
    TrainingArguments: FullTrainingArguments,
    SFTConfig: FullSFTConfig,
    DPOConfig: FullDPOConfig,
}


def is_for_sft(arguments: Any) -> bool:
    return any(kind.__name__ == "SFTConfig" for kind in type(arguments).__mro__)


def is_for_dpo(arguments: Any) -> bool:
    return any(kind.__name__ == "DPOConfig" for kind in type(arguments).__mro__)


def field_of(arguments: Any, name: str) -> Any:
    """Reads a field that only some argument objects have."""
    return getattr(arguments, name, DEFAULTS[name])


def unset_fields(arguments: Any) -> dict[str, Any]:
    """Gives the fields of `CHOSEN_IF_UNSET` that the script did not give, with their defaults.

    Another library's object does not show that, so there a default is taken as not given.
    """
    values = {name: getattr(arguments, name) for name in CHOSEN_IF_UNSET}
    if isinstance(arguments, TrainingArguments):
        return {name: _plain(value) for name, value in values.items() if isinstance(value, _Unset)}
    usual = _library_defaults(type(arguments))
    return {name: usual[name] for name, value in values.items() if _plain(value) == usual[name]}


def changed_fields(arguments: Any, extra: dict[str, Any]) -> dict[str, Any]:
    """Gives the fields that the script is known to have given, except those of its own subclass."""
    if not isinstance(arguments, transformers.TrainingArguments):
        raise InputError(f"args must be a TrainingArguments, not a {type(arguments).__name__}.")
    if getattr(arguments, "hf_deepspeed_config", None):
        raise InputError(
            "transformers' TrainingArguments has handed this process to DeepSpeed. Import "
            "TrainingArguments from truetune, which reads the same file."
        )
    defaults = _library_defaults(type(arguments)) | DEFAULTS
    if is_for_dpo(arguments):
        defaults["loss_type"] = ["sigmoid"]
    values = {name: _plain(getattr(arguments, name, usual)) for name, usual in defaults.items()}
    if not _has_our_class_weights(arguments):
        del values["class_weights"]
    if arguments.use_cpu:  # transformers has switched it off.
        del values["dataloader_pin_memory"]
    if isinstance(arguments, TrainingArguments):  # The script may have set either name since.
        is_untouched = isinstance(arguments.activation_checkpointing, _Resolved)
        del values["activation_checkpointing" if is_untouched else "gradient_checkpointing"]
    changed = {name: value for name, value in values.items() if _differs(name, value, defaults)}
    changed |= {name: values[name] for name in CHOSEN_IF_UNSET}
    for name in unset_fields(arguments):
        del changed[name]
    for name, given in extra.items():
        value = _plain(given)
        if name not in OURS:
            raise TypeError(f"Trainer() got an unexpected keyword argument {name!r}")
        if value is not None and changed.setdefault(name, value) != value:
            raise InputError(f"{name} is {value} here and {changed[name]} in args. Give it once.")
    return changed


def _has_our_class_weights(arguments: Any) -> bool:
    """Many scripts add a field of this name, for a loss of their own."""
    kinds = type(arguments).__mro__
    declaring = (kind for kind in kinds if "class_weights" in inspect.get_annotations(kind))
    return next(declaring, None) is TrainingArguments


def _differs(name: str, value: Any, defaults: dict[str, Any]) -> bool:
    usual = _plain(defaults[name])
    if value == usual or (name == "pad_to_multiple_of" and value == "auto"):
        return False
    is_a_number = type(value) in (int, float)  # A noise multiplier of 0 is given, not unset.
    return bool(value or usual or is_a_number)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, list):
        return [_plain(each) for each in value]
    is_untouched = is_dataclass(value) and type(value).__name__ == "AcceleratorConfig"
    return None if is_untouched and value == type(value)() else _without_mark(value)


def _library_defaults(kind: type) -> dict[str, Any]:
    library = next(base for base in kind.__mro__ if base.__module__.startswith(_LIBRARIES))
    return {each.name: _default_of(each) for each in fields(library) if each.init}


def _default_of(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


DEFAULTS = _library_defaults(FullTrainingArguments)


@contextmanager
def matmul_precision(tf32: bool | None) -> Iterator[None]:
    """Applies the field `tf32` for a block. transformers would set it for the whole process."""
    if tf32 is None:
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
