"""Which task a model and a file of records make together."""

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from truetune.data.tokens import Task
from truetune.errors import InputError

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
        if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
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


def predicts_next_token(model: object) -> bool:
    """Whether it is a causal language model, or derives from one."""
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(kind.__name__ in names for kind in type(model).__mro__)


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _writing_task(config: PreTrainedConfig) -> Task | None:
    if getattr(config, "is_encoder_decoder", False):
        known = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        return "seq2seq" if known else None
    # BERT and its kin load as causal models too, but attend to the very token they should predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_encoder and not getattr(config, "is_decoder", False):
        return None
    return "causal_lm" if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None
