"""Training as one would write it without truetune: its own tokens, and the model's own loss."""

import copy
import json

import torch
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from tests.models.tiny import LABELS, PAD, START, STOP, VOCABULARY, records_for
from truetune.backend.architectures import unwrapped
from truetune.distributed.mesh import full_tensor
from truetune.training.terminal import Terminal
from truetune.training.train import train


def ids(text):
    return [VOCABULARY[word] for word in text.split()]


def tokens(name, record):
    if "label" in record:
        return [START, *ids(record["text"]), STOP], LABELS.index(record["label"])
    if "text" in record:
        full_tensor = [START, *ids(record["text"]), STOP]
        return full_tensor, full_tensor
    prompt, target = ids(record["prompt"]), [*ids(record["completion"]), STOP]
    if name == "t5":
        return [*prompt, STOP], target
    prompt = [*([START] if name == "mixtral" else []), *prompt, VOCABULARY["\n"]]
    return prompt + target, [-100] * len(prompt) + target


def batch_of(name, indices):
    def padded(rows, filler):
        return pad_sequence([torch.tensor(row) for row in rows], True, filler)

    inputs, labels = zip(*(tokens(name, records_for(name)[i]) for i in indices), strict=True)
    return {
        "input_ids": padded(inputs, PAD),
        "attention_mask": padded([[1] * len(row) for row in inputs], 0),
        "labels": torch.tensor(labels) if isinstance(labels[0], int) else padded(labels, -100),
    }


def twin_of(run):
    """The run's model as it is now, without checkpointing."""
    model = copy.deepcopy(run.model)
    for module in model.modules():
        if hasattr(module, "gradient_checkpointing"):
            module.gradient_checkpointing = False
    if run.task_info.task.name == "classification":
        unwrapped(model).config.pad_token_id = PAD  # which `batch_of` pads with
    return model


def trained_weights(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def gradient_alone(model, name, record):
    loss = model(**batch_of(name, [record])).loss
    return torch.autograd.grad(loss, trained_weights(model), materialize_grads=True)


def norm_of(gradient):
    return float(torch.cat([part.flatten() for part in gradient]).norm())


def flat(model):
    return parameters_to_vector(map(full_tensor, trained_weights(model))).clone()


def update_of(run):
    """Train, and give the change in the trainable weights."""
    before = flat(run.model)
    train(run, Terminal())
    return flat(run.model) - before


def assert_same_update(found, expected):
    assert expected.norm() > 1e-2
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def log_of(run):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (run.run_folder / "log.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]
