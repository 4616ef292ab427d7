"""Seven kinds of unmodified model at tiny size, and the reference that the engine must equal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS, LONGEST = 61, 16, 2, 8
IGNORE_INDEX = -100


class Case(NamedTuple):
    """`losses_of(model, batch)` gives one loss an example."""

    model: nn.Module
    losses_of: Callable
    batch: dict[str, torch.Tensor]


def example_gradients(model, losses_of, batch):
    """[examples, trainable elements]: one ordinary backward pass an example. Leaves `.grad` be."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    kept, gradients = [weight.grad for weight in weights], []
    for index in range(len(next(iter(batch.values())))):
        model.zero_grad()
        alone = {name: values[index, None].clone() for name, values in batch.items()}
        losses_of(model, alone).sum().backward()
        gradients.append(flat_grad(model))
    for weight, grad in zip(weights, kept, strict=True):
        weight.grad = grad
    return torch.stack(gradients)


def clipped_sum(gradients, max_norm):
    return sum(row * min(1, max_norm / row.norm()) for row in gradients)


def flat_grad(model):
    """Every trainable weight's `.grad` in one vector, with zeros where there is none."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    parts = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in weights]
    return torch.cat([part.flatten() for part in parts])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def sentences():
    """Four of different lengths, padded on the right."""
    ids = torch.randint(1, WORDS, (4, LONGEST))
    padding = torch.arange(LONGEST) >= torch.tensor([[5], [LONGEST], [2], [6]])
    return {
        "input_ids": ids.masked_fill(padding, 0),
        "attention_mask": (~padding).long(),
        "labels": ids.masked_fill(padding, IGNORE_INDEX),
    }


def mean_over_targets(logits, labels):
    losses = F.cross_entropy(logits.reshape(-1, WORDS), labels.reshape(-1), reduction="none")
    return losses.view_as(labels).sum(-1) / labels.ne(IGNORE_INDEX).sum(-1)


def next_word_losses(model, batch):
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    logits = model(**inputs, use_cache=False).logits
    return mean_over_targets(logits[:, :-1], batch["labels"][:, 1:])


def translation_losses(model, batch):
    return mean_over_targets(model(**batch, use_cache=False).logits, batch["labels"])


def class_losses(model, batch):
    inputs = {name: values for name, values in batch.items() if name != "labels"}
    return F.cross_entropy(model(**inputs).logits, batch["labels"], reduction="none")


def tagging_losses(model, batch):
    return mean_over_targets(model(batch["input_ids"]), batch["labels"])


class SequenceFirst(nn.Module):
    """The examples lie on axis 1 inside, and the positions have no batch axis at all."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.transformer = nn.Transformer(WIDTH, HEADS, 1, 1, 2 * WIDTH, dropout=0.0)
        self.tags = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        length = ids.shape[1]
        states = (self.words(ids) + self.places(torch.arange(length))).transpose(0, 1)
        causal = torch.full((length, length), -torch.inf).triu(1)
        states = self.transformer(states, states, src_mask=causal, tgt_mask=causal)
        return self.tags(states).transpose(0, 1)


def _pretrained_kind(architecture, **settings):
    import transformers  # slow, and the reference is also used without it

    model_class = getattr(transformers, architecture)
    return model_class(model_class.config_class(**settings))


_LAYERS = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
}
_DECODER = {**_LAYERS, "vocab_size": WORDS, "num_key_value_heads": 1}


def _gpt2():
    size = {"vocab_size": WORDS, "n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "n_positions": 16}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = _pretrained_kind("GPT2LMHeadModel", **size, **rates, bos_token_id=1, eos_token_id=1)
    return Case(model, next_word_losses, sentences())


def _llama():
    model = _pretrained_kind("LlamaForCausalLM", **_DECODER, tie_word_embeddings=True)
    return Case(model, next_word_losses, sentences())


def _mixtral():
    model = _pretrained_kind("MixtralForCausalLM", **_DECODER, num_local_experts=3)
    return Case(model, next_word_losses, sentences())


def _t5():
    size = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": HEADS}
    tokens = {"vocab_size": WORDS, "decoder_start_token_id": 0}
    model = _pretrained_kind("T5ForConditionalGeneration", **size, **tokens, dropout_rate=0.0)
    return Case(model, translation_losses, sentences())


def _bert():
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    model = _pretrained_kind("BertForSequenceClassification", **_LAYERS, **rates, vocab_size=WORDS)
    return Case(model, class_losses, sentences() | {"labels": torch.tensor([1, 0, 0, 1])})


def _vit():
    model = _pretrained_kind("ViTForImageClassification", **_LAYERS, image_size=8, patch_size=4)
    batch = {"pixel_values": torch.randn(4, 3, 8, 8), "labels": torch.tensor([1, 0, 0, 1])}
    return Case(model, class_losses, batch)


def _sequence_first():
    return Case(SequenceFirst(), tagging_losses, sentences())


_BUILDERS = (_gpt2, _llama, _mixtral, _t5, _bert, _vit, _sequence_first)
ZOO = {builder.__name__[1:]: builder for builder in _BUILDERS}


def build(name, lora=False, checkpointing=False):
    """The named model in training mode, the same on every call."""
    torch.manual_seed(0)
    model, losses_of, batch = ZOO[name]()
    if checkpointing:
        _checkpoint(model)
    if lora:
        import peft

        own = isinstance(model, SequenceFirst)
        targets = ["linear1", "linear2", "self_attn", "tags"] if own else "all-linear"
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return Case(model.train(), losses_of, batch)


def _checkpoint(model):
    if not isinstance(model, SequenceFirst):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return
    for layer in (*model.transformer.encoder.layers, *model.transformer.decoder.layers):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
