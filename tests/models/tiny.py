"""Tiny random models with word-level tokenizers, and records in their vocabulary."""

import json
import random

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

PAD, STOP, UNKNOWN, START = range(4)
WORDS = [f"w{index}" for index in range(24)]
VOCABULARY = {word: i for i, word in enumerate(["<pad>", "</s>", "<unk>", "<s>", "\n", *WORDS])}
LABELS = ["blue", "green", "red"]
RECORDS = 10

_TOKENS = {"vocab_size": len(VOCABULARY), "bos_token_id": START, "eos_token_id": STOP}
_SIZE = dict(
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=32,
    initializer_range=0.2,
    **_TOKENS,
)
_DECODER = dict(num_key_value_heads=2, **_SIZE)
_ENCODER = dict(hidden_dropout_prob=0.0, pad_token_id=PAD, **_SIZE)


def _gpt2(dropout=0.0, **extra):
    rates = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
    size = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.2}
    return tf.GPT2LMHeadModel(tf.GPT2Config(**size, **rates, **_TOKENS, **extra))


def _llama(**extra):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**_DECODER, **extra))


def _t5():
    size = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    config = tf.T5Config(**size, **_TOKENS, pad_token_id=PAD, decoder_start_token_id=PAD)
    return tf.T5ForConditionalGeneration(config)


def _switch():
    """Each expert is a module of its own, which runs only if a token is routed to it."""
    size = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_experts": 16}
    layers = {"num_layers": 2, "num_decoder_layers": 1, "num_sparse_encoder_layers": 2}
    steady = {"dropout_rate": 0.0, "router_jitter_noise": 0.0}
    tokens = {**_TOKENS, "pad_token_id": PAD, "decoder_start_token_id": PAD}
    config = tf.SwitchTransformersConfig(**size, **layers, **steady, **tokens)
    return tf.SwitchTransformersForConditionalGeneration(config)


def _bert():
    """As published: with no pooler and no classification head."""
    return tf.BertForMaskedLM(tf.BertConfig(**_ENCODER, attention_probs_dropout_prob=0.0))


def _mixtral():
    config = tf.MixtralConfig(**_DECODER, num_local_experts=4, output_router_logits=True)
    return tf.MixtralForCausalLM(config)


def rwkv():
    """In transformers, its cache mixes the rows of a batch."""
    config = tf.RwkvConfig(vocab_size=len(VOCABULARY), hidden_size=16, num_hidden_layers=2)
    return tf.RwkvForCausalLM(config)


# name: (model, what the tokenizer puts around a text, whether it has a pad token, records)
MODELS = {
    "gpt2": (lambda: _gpt2(use_cache=False), "$A", False, "pairs"),
    "gpt2_dropout": (lambda: _gpt2(0.3), "$A", False, "pairs"),
    # Its cross-attention weights are never used.
    "gpt2_unused": (lambda: _gpt2(add_cross_attention=True), "$A", False, "pairs"),
    "llama": (_llama, "<s> $A", False, "text"),
    "llama_classifier": (_llama, "<s> $A </s>", False, "labelled"),
    "llama_dynamic": (
        lambda: _llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
        "<s> $A",
        False,
        "text",
    ),
    "mixtral": (_mixtral, "<s> $A", False, "pairs"),
    "t5": (_t5, "$A </s>", True, "pairs"),
    "switch": (_switch, "$A </s>", True, "pairs"),
    "bert": (_bert, "<s> $A </s>", True, "labelled"),
    # Its head is a block of layers.
    "roberta": (
        lambda: tf.RobertaForMaskedLM(tf.RobertaConfig(**_ENCODER)),
        "<s> $A </s>",
        True,
        "labelled",
    ),
    # It takes no notice of the attention mask.
    "fnet": (lambda: tf.FNetModel(tf.FNetConfig(**_ENCODER)), "<s> $A </s>", True, "labelled"),
}


def _tokenizer(template, has_pad):
    core = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    core.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("<s>", START), ("</s>", STOP)]
    )
    special = {"eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=core, **special, **({"pad_token": "<pad>"} if has_pad else {})
    )
    tokenizer.add_tokens(["\n"])
    return tokenizer


def records(kind):
    rng = random.Random(0)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    make = {
        "text": lambda index: {"text": text()},
        "pairs": lambda index: {"prompt": text(), "completion": text()},
        "labelled": lambda index: {"text": text(), "label": LABELS[index % len(LABELS)]},
    }[kind]
    return [make(index) for index in range(RECORDS)]


def records_for(name):
    return records(MODELS[name][3])


class Workshop:
    def __init__(self, folder):
        self.folder = folder

    def model(self, name):
        if not (path := self.folder / name).exists():
            build, template, has_pad, _ = MODELS[name]
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                build().save_pretrained(path)
            _tokenizer(template, has_pad).save_pretrained(path)
        return path

    def data(self, kind):
        path = self.folder / f"{kind}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records(kind)))
        return path

    def data_for(self, name):
        return self.data(MODELS[name][3])
