"""Which task a model and a file of records make together."""

import transformers
from transformers import PreTrainedConfig

from truetune.backend.architectures import auto_map_of, is_classifier
from truetune.data.tokenization.tokenize import Task
from truetune.errors import InputError

AUTO_CLASSES: dict[Task, str] = {
    "causal_lm": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "classification": "AutoModelForSequenceClassification",
}
CLASSES_BY_CONFIG: dict[Task, str] = {
    "causal_lm": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "seq2seq": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}
TASK_NAMES: dict[Task, str] = {
    "causal_lm": "causal language model",
    "seq2seq": "sequence to sequence",
    "classification": "sequence classification",
}


def task_of(config: PreTrainedConfig, kind: str, name: str) -> Task:
    """The task for records of this kind (a `Kind`), or a refusal."""
    if kind == "labelled":
        if not _has_class(config, "classification"):
            raise InputError(
                f"{name} ({config.model_type}) has no classification head in transformers. Choose "
                "another model, or have it write the label: --prompt_column and --target_column."
            )
        return "classification"
    task = None if is_classifier(config) else _writing_task(config)
    if task is None:
        raise InputError(
            f"{name} ({config.model_type}) does not write text. To train it as a classifier, give "
            "--text_column and --label_column; otherwise choose a model such as GPT-2 or T5."
        )
    if task == "seq2seq" and kind != "pairs":
        held = "conversations" if kind == "chat" else "plain text"
        raise InputError(
            f"{name} is an encoder-decoder and needs pairs, but the records are {held}. "
            "Give --prompt_column and --target_column."
        )
    return task


def saved_task(config: PreTrainedConfig) -> Task | None:
    """The task that a saved model was built for, if it is one of ours."""
    return "classification" if is_classifier(config) else _writing_task(config)


def stock_task(model: object) -> Task | None:
    """The task of a model whose class is the one that transformers builds for it."""
    config = getattr(model, "config", None)
    for task, classes in CLASSES_BY_CONFIG.items():
        mapping = getattr(transformers, classes)
        if type(config) in mapping and mapping[type(config)] is type(model):
            return task
    return None


def _has_class(config: PreTrainedConfig, task: Task) -> bool:
    is_stock = type(config) in getattr(transformers, CLASSES_BY_CONFIG[task])
    return is_stock or AUTO_CLASSES[task] in auto_map_of(config)


def _writing_task(config: PreTrainedConfig) -> Task | None:
    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq" if _has_class(config, "seq2seq") else None
    # BERT and its kin load as causal models too, but attend to the very token they should predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_encoder or "AutoModelForMaskedLM" in auto_map_of(config)
    if is_encoder and not getattr(config, "is_decoder", False):
        return None
    return "causal_lm" if _has_class(config, "causal_lm") else None
