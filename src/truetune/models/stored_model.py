"""Finds what a model's name stands for: whole weights, 4-bit weights, or adapters and a base."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, IMAGE_PROCESSOR_NAME

from truetune.errors import InputError
from truetune.models.from_pretrained import (
    load_config,
    load_image_encoder,
    load_tokenizer,
    refusing,
)
from truetune.models.lazy_weights import lazy_state_dict, materialize
from truetune.models.quantised import dequantised_state_dict, stored_4bit_type
from truetune.models.save_pretrained import HEAD_KEY, TaskInfo, read_task_info
from truetune.models.source import ModelSource, is_commit, record_sources
from truetune.privacy.history import CONFIG_KEY, HISTORY_FILE, History
from truetune.privacy.model_folder import recover
from truetune.privacy.release_files import USAGE_FILE
from truetune.settings.groups import LoraSettings, ModelSettings
from truetune.settings.train import RunSettings
from truetune.tasks.base import Task
from truetune.tasks.registry import implied_label_kind, saved_task


@dataclass(frozen=True)
class StoredAdapters:
    source: ModelSource
    config: Any  # It is a `peft.PeftConfig`.

    @classmethod
    def read(cls, source: ModelSource) -> "StoredAdapters | None":
        if (file := source.file(ADAPTER_CONFIG_NAME)) is None:
            return None
        with refusing(f"The adapters in {source.name}"):
            config: Any = peft.PeftConfig.from_pretrained(str(file.parent))
        if not config.base_model_name_or_path:
            raise InputError(f"{file} names no base model. Fill in base_model_name_or_path.")
        if config.is_prompt_learning:
            raise InputError(
                f"{source.name} holds a learned prompt ({config.peft_type.value}), which truetune "
                "can neither merge nor load by name. Load it with peft."
            )
        return cls(source, config)

    @property
    def head(self) -> dict[str, Any]:
        """Describes the base model's head, for a task that `truetune.json` cannot hold."""
        return (self.config.auto_mapping or {}).get(HEAD_KEY, {})

    def base(self, revision: str | None) -> ModelSource:
        """Pins the commit that the adapters were trained on, or `revision` if they name none."""
        name, recorded = str(self.config.base_model_name_or_path), self._base_revision()
        trusts = self.source.trust_remote_code
        try:
            base = ModelSource.pinned(name, recorded or revision, trusts)
        except InputError as error:
            raise InputError(f"{self.source.name} holds adapters for {name}. {error}") from error
        if recorded and revision and ModelSource.pinned(name, revision, trusts) != base:
            raise InputError(
                f"The adapters in {self.source.name} were trained on {name} at the revision "
                f"{recorded}. Leave out --revision."
            )
        if base.file(ADAPTER_CONFIG_NAME):
            raise InputError(
                f"The base model of {self.source.name}, {name}, holds adapters itself. Merge those "
                "with `truetune export`, and name the result in adapter_config.json."
            )
        return base

    def _base_revision(self) -> str | None:
        if self.config.revision:
            return str(self.config.revision)
        stored = (self.config.auto_mapping or {}).get(CONFIG_KEY)
        runs = History.of(stored, self.source.name).runs if stored else ()
        is_ours = runs and runs[-1].base_model == self.config.base_model_name_or_path
        return runs[-1].revision if is_ours and is_commit(runs[-1].revision) else None

    def added_to(
        self, model: PreTrainedModel, new_weights: Sequence[str], replaces_head: bool = False
    ) -> peft.PeftModel:
        """The adapters are trainable. `new_weights` are those that the base model's files lack."""
        name, config = self.source.name, copy.deepcopy(self.config)
        with refusing(f"The adapters in {name}"):
            self._fit_vocabulary(model)
        saved = tuple(f".{each}" for each in getattr(config, "modules_to_save", None) or ())
        heads = [child for key, child in model.named_children() if key != model.base_model_prefix]
        layers = [layer for path, layer in model.named_modules() if f".{path}".endswith(saved)]
        if str(config.task_type).endswith(("_CLS", "QUESTION_ANS")):  # peft adds these itself.
            layers += heads
        materialize(model, [weight for layer in layers for weight in layer.parameters()])
        with refusing(f"The adapters in {name}"):
            adapted = peft.PeftModel.from_pretrained(
                model,
                name,
                is_trainable=True,
                config=config,
                revision=self.source.commit,
                torch_device="cpu",
                strict_adapter_check="error",
                ignore_mismatched_sizes=replaces_head,
            )
        kept = (p for p, layer in model.named_modules() if isinstance(layer, ModulesToSaveWrapper))
        inside = tuple(f"{path}." for path in kept)
        if lost := [each for each in new_weights if not each.startswith(inside)]:
            raise InputError(
                f"Neither {name} nor its base model has weights for {lost[0]}, so its outputs "
                "would be random. Train it again, with that layer among the modules to save."
            )
        return adapted

    def _fit_vocabulary(self, model: Any) -> None:
        """Adapters that were trained with added tokens bring their own embedding tables."""
        path = self.source.file(ADAPTER_SAFE_WEIGHTS_NAME)
        try:
            table = model.get_input_embeddings()
        except NotImplementedError:
            return
        if path is None or not isinstance(table, torch.nn.Embedding):
            return
        places = [key for key, each in model.named_modules(remove_duplicate=False) if each is table]
        keys = {
            f"base_model.model.{at}{end}.weight" for at in places for end in ("", ".base_layer")
        }
        with safe_open(path, "pt") as file:
            rows = [file.get_slice(key).get_shape()[0] for key in keys.intersection(file.keys())]
        if rows:
            layers = filter(None, (table, model.get_output_embeddings()))
            materialize(model, [weight for layer in layers for weight in layer.parameters()])
            model.resize_token_embeddings(rows[0], mean_resizing=False)

    def added_without_weights(self, model: PreTrainedModel) -> Any:
        with refusing(f"The adapters in {self.source.name}"):
            return peft.get_peft_model(model, replace(self.config, inference_mode=False))


@dataclass(frozen=True)
class StoredModel:
    """Describes a model from its small files, without reading any weights."""

    name: str
    base: ModelSource  # It holds the whole weights.
    config: PreTrainedConfig  # It has the head that any adapters bring, and no quantisation.
    adapters: StoredAdapters | None
    task_info: TaskInfo | None
    quant_type: str | None  # It is set if the weights are stored in 4 bits.

    @classmethod
    def of(cls, asked: ModelSettings) -> "StoredModel":
        return cls.read(asked.model_name_or_path, asked.revision, asked.trust_remote_code)

    @classmethod
    def read(
        cls, name: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> "StoredModel":
        """`revision` is that of `name` on the Hub, or of the base of a folder of adapters."""
        recover(Path(name))
        base = source = ModelSource.pinned(name, revision, trust_remote_code)
        if adapters := StoredAdapters.read(source):
            is_for_the_base = source.commit is None and revision != "main"
            base = adapters.base(revision if is_for_the_base else None)
        config, file = load_config(base), source.file(USAGE_FILE)
        task_info = read_task_info(file.parent) if file else None
        if quant_type := stored_4bit_type(config, base.name):
            del config.quantization_config
        if adapters:
            _set_head(config, adapters, task_info)
        return cls(name, base, config, adapters, task_info, quant_type)

    @property
    def adapters_saw_4_bits(self) -> bool:
        if self.adapters is None:
            return False
        if self.task_info:
            return self.task_info.base_in_4bit
        return bool(self.adapters.head.get("in_4bit"))

    def tokenizer(self, task: Task) -> Any:
        """Gives the tokenizer, or the `ImageEncoder` of a task that reads images."""
        file = IMAGE_PROCESSOR_NAME if task.reads_images else "tokenizer_config.json"
        has_own = self.adapters and self.adapters.source.file(file)
        source = self.adapters.source if self.adapters and has_own else self.base
        if task.reads_images:
            return load_image_encoder(source)
        options = task.tokenizer_options(tokenizer := load_tokenizer(source))
        return load_tokenizer(source, **options) if options else tokenizer

    @property
    def label_kind(self) -> str | None:
        """How labelled records are read for this model, unless --task says."""
        task = self.task_info.task if self.task_info else None
        if task is None and (self.adapters.source if self.adapters else self.base).file(
            HISTORY_FILE
        ):
            task = saved_task(self.config)  # A Trainer run stores no task for some models.
        return implied_label_kind(self.config, task)

    def lazy_state_dict(self) -> dict[str, Tensor] | None:
        """Gives None if the model has no safetensors files."""
        with refusing(f"The weights of {self.base.name}"):
            weights = lazy_state_dict(self.base)
            if self.quant_type is None:
                return weights
            if weights is None:
                raise ValueError("4-bit weights are read only from safetensors files.")
            return dequantised_state_dict(weights)

    def record_on(self, model: torch.nn.Module) -> None:
        record_sources(model, self.base, self.adapters.source if self.adapters else None)

    def applied_to(self, settings: RunSettings, log: Callable[[str], None]) -> Any:
        """Applies what the files decide: stored adapters go on training, and 4 bits stay."""
        if self.adapters is None and self.quant_type is None:
            return settings
        if settings.model.bias_only:
            held = "adapters" if self.adapters else "4-bit weights"
            raise InputError(
                f"--bias_only needs a whole model in full precision, and {self.name} holds {held}. "
                "Make one with `truetune export`, or leave the flag out."
            )
        lora = replace(settings.lora, use_peft=True)
        if self.adapters:
            lora = _lora_of(self.adapters, settings.lora, log)
        elif not settings.lora.use_peft:
            log(f"{self.name} is stored in 4 bits, which cannot be trained, so LoRA is added.")
        in_4bit = settings.model.load_in_4bit or self.adapters_saw_4_bits
        if self.quant_type == "fp4" and not in_4bit:
            log("Its FP4 weights are held in fp32. --load_in_4bit would round them again, to NF4.")
        model = replace(settings.model, load_in_4bit=in_4bit or self.quant_type == "nf4")
        return replace(settings, model=model, lora=lora)


def _set_head(
    config: PreTrainedConfig, adapters: StoredAdapters, task_info: TaskInfo | None
) -> None:
    if task_info and not task_info.task.generates:
        config.architectures = [task_info.task.auto_class.removeprefix("AutoModel")]
        task_info.task.configure(config, task_info.labels)
    elif head := adapters.head:
        config.architectures, config.problem_type = [head["architecture"]], head["problem_type"]
        config.id2label = dict(enumerate(head["labels"]))
        config.label2id = {label: index for index, label in enumerate(head["labels"])}


def _lora_of(
    adapters: StoredAdapters, asked: LoraSettings, log: Callable[[str], None]
) -> LoraSettings:
    config, usual = adapters.config, LoraSettings()
    stored = replace(
        usual,
        use_peft=True,
        lora_r=getattr(config, "r", None) or usual.lora_r,
        lora_alpha=getattr(config, "lora_alpha", None) or usual.lora_alpha,
    )
    idle = [
        f"--{each.name}"
        for each in fields(asked)
        if getattr(asked, each.name) not in (getattr(usual, each.name), getattr(stored, each.name))
    ]
    no_effect = f" No effect, since they keep their own config: {', '.join(idle)}." if idle else ""
    log(f"Training goes on with the adapters in {adapters.source.name}.{no_effect}")
    return stored
