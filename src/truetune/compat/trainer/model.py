"""Takes Trainer's `model`, a name or any module, and makes it ready to train."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from truetune.backend.architectures import predicts_next_token, unwrapped
from truetune.backend.parameters import is_sharded, trainable
from truetune.backend.rng import seeded
from truetune.compat.trainer.arguments import field_of, is_for_dpo, is_for_sft
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.labels import Labels, labels_for
from truetune.data.tokenization.image_encoder import ImageEncoder
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.models.for_training import ModelSpec, load_with_adapters, make_ready
from truetune.models.from_pretrained import load_tokenizer, position_limit
from truetune.models.objectives.task_loss import ComputeContext, balancing_weight
from truetune.models.objectives.user_loss import UserLoss, skips_first_label
from truetune.models.save_pretrained import TaskInfo
from truetune.models.source import ModelSource, loaded_commit
from truetune.models.stored_model import StoredModel
from truetune.settings.groups import ModelSettings
from truetune.settings.train import RunSettings
from truetune.tasks.base import Task
from truetune.tasks.registry import saved_task, stock_task
from truetune.training.checkpoint.resume import ResumePoint, with_resume
from truetune.training.run import ModelBundle
from truetune.training.setup import defaults
from truetune.training.setup.build import commit_to_resume
from truetune.training.terminal import Log

_AS_THE_FLAG = ("attn_implementation", "revision", "trust_remote_code")
_LOADED_OUR_WAY = ("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_cache")


def bundle_of(
    trainer: Any,
    model: nn.Module | ModelSpec,
    tokenizer: Any,
    peft_config: peft.PeftConfig | None,
    settings: RunSettings,
    mesh: Mesh,
    log: Log,
) -> tuple[ModelBundle, float, Labels | None]:
    """A collective. Also gives the weight of a router's balancing loss, and any classes."""
    arguments, asked, is_given = trainer.args, settings.model, isinstance(model, nn.Module)
    labels = None
    with seeded(settings.steps.seed):
        if isinstance(model, ModelSpec):
            if tokenizer is None:
                tokenizer = model.tokenizer
                tokenizer = tokenizer.processor if model.task.reads_images else tokenizer
            if column := _label_column(trainer):
                labels = labels_for(trainer, model.config, column, settings, mesh.ranks, log)
            names = labels.names if labels else None
            model = load_with_adapters(model, names, settings, log, peft_config)
            if names and len(names) == 1:
                unwrapped(model).config.problem_type = "regression"
        elif peft_config is not None:
            model = peft.get_peft_model(model, peft_config)
    pads_with = getattr(trainer.data_collator, "tokenizer", None)
    if tokenizer is None and isinstance(pads_with, transformers.PreTrainedTokenizerBase):
        tokenizer = None if is_causal_lm(model) else pads_with  # transformers saves this one too.
    inner, tokenizer = unwrapped(model), _tokenizer_for(model, tokenizer, arguments, asked)
    if is_given:
        _hold_in_full_precision(model, settings, log)
        if mesh.ranks.world_size > 1:
            _broadcast_weights(model, mesh.ranks)
        for module in model.modules():  # In eval mode, bitsandbytes would repack it for good.
            if getattr(module, "support_avx512bf16_for_cpu", False):
                vars(module)["support_avx512bf16_for_cpu"] = False
    task_info, balancing = task_info_of(model, tokenizer, asked.load_in_4bit), 0.0
    if task_info and task_info.task.is_causal:
        coefficient = asked.router_aux_loss_coef
        if coefficient is None and (is_for_sft(arguments) or is_for_dpo(arguments)):
            # TRL always adds the loss.
            coefficient = getattr(inner.config.get_text_config(), "router_aux_loss_coef", None)
        balancing = balancing_weight(inner, coefficient)
    elif asked.router_aux_loss_coef is not None:
        raise InputError("router_aux_loss_coef is for transformers' causal language models.")
    if task_info and task_info.task.generates and field_of(arguments, "eos_token"):
        task_info.task.fit_to_tokenizer(inner, tokenizer)
    make_ready(model, settings, mesh, log)
    computing = ComputeContext(asked.precision, asked.load_in_4bit)
    own = UserLoss(_loss_of(trainer), computing, skips_first_label(model))
    return ModelBundle(model, tokenizer, task_info, own, mesh), balancing, labels


def _loss_of(trainer: Any) -> Callable[..., Any]:
    """Older scripts' `compute_loss` has no `num_items_in_batch`."""
    parameters = inspect.signature(trainer.compute_loss).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = tuple(parameters)

    def compute_loss(model: nn.Module, inputs: Any, **options: Any) -> Any:
        taken = {name: value for name, value in options.items() if takes_all or name in names}
        return trainer.compute_loss(model, inputs, **taken)

    return compute_loss


def model_spec_for(trainer: Any, settings: RunSettings, ranks: Ranks) -> ModelSpec:
    """A collective."""
    asked, resume = settings.model, trainer.args.resume_from_checkpoint
    if asked.revision is None and resume:  # The Hub's main branch may have moved since.
        start = ResumePoint.find(with_resume(settings, resume))
        asked = replace(asked, revision=commit_to_resume(start, asked.model_name_or_path))
    has_one_label = _label_column(trainer) is not None
    kind = ranks.on_first(lambda: _kind_of_records(StoredModel.of(asked), has_one_label))
    return ModelSpec.read(asked, kind, ranks)


def _kind_of_records(stored: StoredModel, has_one_label: bool) -> str:
    """One label a record makes a classifier. Otherwise a model keeps its head, or writes text."""
    own = stored.label_kind
    if has_one_label and own != "images":
        return "labelled"
    return own or "pairs"


def _label_column(trainer: Any) -> str | None:
    if trainer.train_dataset is not None:
        first = DatasetView.of(trainer.train_dataset, "train_dataset").first
    elif trainer.eval_dataset is None or isinstance(trainer.eval_dataset, Mapping):
        return None
    else:
        first = DatasetView.of(trainer.eval_dataset, "eval_dataset").first
    names = [name for name in ("label", "labels") if isinstance(first, Mapping) and name in first]
    return next((name for name in names if not np.ndim(first[name])), None)


def _hold_in_full_precision(model: nn.Module, settings: RunSettings, log: Log) -> None:
    """Frozen weights may stay as they are where autocast or peft bridges the difference."""
    if is_sharded(model):
        raise InputError("An earlier Trainer has sharded this model. Save it, and load it again.")
    halves = {
        n: w for n, w in model.named_parameters() if w.dtype in (torch.float16, torch.bfloat16)
    }
    if not halves.keys() & trainable(model).keys():
        return
    log("Weights that are trained are held in fp32; bf16=True computes in half precision.")
    for weight in halves.values():
        if weight.requires_grad or settings.model.precision == "fp32":
            weight.data = weight.data.float()


def _broadcast_weights(model: nn.Module, ranks: Ranks) -> None:
    """A script may have made new weights on each rank without a seed."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            values = tensor.detach().to(ranks.device).contiguous()  # NCCL sends nothing else.
            dist.broadcast(values, 0)
            tensor.detach().copy_(values)


def is_causal_lm(model: nn.Module) -> bool:
    """It is one under a learned prompt too, and if its class is the script's or the model's."""
    inner = unwrapped(model)
    return predicts_next_token(inner) or type(inner).__name__.endswith("ForCausalLM")


def task_info_of(model: nn.Module, tokenizer: Any, quantised: bool) -> TaskInfo | None:
    """Gives None unless the model is just what transformers builds for one of our tasks."""
    inner = unwrapped(model)
    adds_tokens = isinstance(model, peft.PeftModel) and model.active_peft_config.is_prompt_learning
    task = stock_task(inner) or _task_of_head(inner, tokenizer)
    if task is None or adds_tokens:
        return None
    if task.reads_images:
        try:
            length = ImageEncoder(tokenizer, inner.name_or_path).patches
        except ValueError:  # Only the script can prepare this model's images.
            return None
    else:
        limit = position_limit(inner, inner.config) or sys.maxsize
        length = min(limit, getattr(tokenizer, "model_max_length", defaults.MAX_LENGTH))
    return TaskInfo(task, task.kinds[0], length, task.labels_of(inner.config), quantised)


def _task_of_head(model: Any, processor: Any) -> Task | None:
    """Gives the task that the commands will find in the saved model, if they can read its input."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    config = copy.copy(model.config)
    config.architectures = [type(model).__name__]
    task = saved_task(config)
    if task is None or task.generates or not task.is_stock(model):
        return None
    if task.reads_images:
        return task if isinstance(processor, transformers.BaseImageProcessor) else None
    is_readable = isinstance(processor, transformers.PreTrainedTokenizerBase)
    return task if is_readable and not task.foreign_head(config) else None


def _tokenizer_for(model: nn.Module, given: Any, arguments: Any, asked: ModelSettings) -> Any:
    """Applies the fields to the script's tokenizer, or to the one that SFTTrainer would load."""
    tokenizer, name = given, getattr(model, "name_or_path", "")
    is_causal = is_causal_lm(model)
    if tokenizer is None and name and is_causal:
        with suppress(InputError):  # A later check says so if one is needed.
            commit = loaded_commit(model, name)
            tokenizer = load_tokenizer(ModelSource.pinned(name, commit, asked.trust_remote_code))
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return tokenizer
    for role in ("eos_token", "pad_token"):
        if (token := field_of(arguments, role)) is not None:
            if token not in tokenizer.get_vocab():
                raise InputError(f'{role} "{token}" is not in the tokenizer\'s vocabulary.')
            setattr(tokenizer, role, token)
    if path := field_of(arguments, "chat_template_path"):
        if not Path(path).is_file():
            raise InputError(f"chat_template_path: {path} is not a file that holds a template.")
        tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
    if tokenizer.pad_token is None and is_causal:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def implied_options(
    model: Any, arguments: Any, peft_config: Any, quantisation: Any, log: Log
) -> dict[str, Any]:
    """Gives the flags that `model`, `peft_config` and `model_init_kwargs` stand for."""
    if isinstance(model, nn.Module):
        name = getattr(model, "name_or_path", "") or type(model).__name__
    elif not isinstance(name := model, str | Path):
        raise InputError(f"model must be a name or a torch.nn.Module, not {type(model).__name__}.")
    options: dict[str, Any] = {"model_name_or_path": str(name)}
    if isinstance(model, peft.PeftModel):
        if peft_config is not None:
            raise InputError("The model has adapters already. Leave out peft_config.")
        peft_config = model.active_peft_config
    if peft_config is not None:
        lora = {"lora_r": getattr(peft_config, "r", 0)}
        lora["lora_alpha"] = getattr(peft_config, "lora_alpha", 0)
        options |= {"use_peft": True} | {name: value for name, value in lora.items() if value}
    elif not isinstance(model, nn.Module) and (Path(model) / ADAPTER_CONFIG_NAME).is_file():
        options["use_peft"] = True
    given = field_of(arguments, "model_init_kwargs") or {}
    loading = {name: value for name, value in given.items() if not _is_as_usual(name, value)}
    loading |= {"quantization_config": quantisation} if quantisation else {}
    if loading and isinstance(model, nn.Module):
        log(f"No effect, since the model is loaded already: {', '.join(loading)}.")
        return options
    return options | _loading_options(loading, log)


def _is_as_usual(name: str, value: Any) -> bool:
    """Scripts pass on every option that they have, also those that nobody has set."""
    if name in ("dtype", "torch_dtype") and value in ("float32", torch.float32):
        return True
    is_off = value is False and name in ("trust_remote_code", "use_cache", "use_kernels")
    return value is None or is_off or (name, value) == ("revision", "main")


def _loading_options(loading: dict[str, Any], log: Log) -> dict[str, Any]:
    options = {name: loading.pop(name) for name in _AS_THE_FLAG if name in loading}
    if (quantisation := loading.pop("quantization_config", None)) is not None:
        if not getattr(quantisation, "load_in_4bit", False):
            raise InputError("quantization_config must be a BitsAndBytesConfig with load_in_4bit.")
        log("4-bit weights are always NF4 with fp32 scales, and compute as the run does.")
        options["load_in_4bit"] = True
    if idle := [name for name in _LOADED_OUR_WAY if loading.pop(name, None) is not None]:
        log(
            f"No effect, since weights are loaded in fp32 on each rank's device: {', '.join(idle)}."
        )
    if unknown := loading.keys() - {"num_labels", "id2label"}:
        raise InputError(f"model_init_kwargs cannot hold {min(unknown)}. Load the model yourself.")
    return options
