"""Tiny models and records for the tasks that predict tags, labels, numbers and images' classes."""

import json
import random

import numpy as np
import torch
import transformers as tf
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from tests.models.tiny import LABELS, WORDS

TAGS = ["B-x", "I-x", "O"]
RECORDS = 12


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def picture(seed, size=(20, 14)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def rows_for(task, folder):
    draw, rows = random.Random(0), []
    for number in range(RECORDS):
        words = draw.choices(WORDS, k=draw.randint(1, 4))
        if task == "image_classification":
            name = f"{LABELS[number % 3]}/{number}.png"
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            picture(number, (12 + number, 20)).save(folder / name)
            row = {"image": name, "label": LABELS[number % 3]}
        elif task == "token_classification":
            row = {"tokens": words, "ner_tags": draw.choices(TAGS, k=len(words))}
        elif task == "multi_label":
            row = {"text": " ".join(words), "labels": draw.sample(LABELS, number % 3)}
        else:
            row = {"text": " ".join(words), "label": round(draw.gauss(0, 1), 2)}
        rows.append(row | {"who": number % 5})
    return rows


def _byte_level(name):
    """Each word has several tokens, and the space before it changes the first."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "Ġw"]
    files = {"vocab": {token: k for k, token in enumerate(tokens)}, "merges": [("Ġ", "w")]}
    size = {"vocab_size": len(tokens) + 1, "num_hidden_layers": 1, "num_attention_heads": 2}
    size |= {"hidden_size": 16, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 2}
    if name == "byte_gpt2":
        return tf.GPT2LMHeadModel(tf.GPT2Config(**size)), tf.GPT2Tokenizer(**files)
    config = tf.RobertaConfig(**size, intermediate_size=24)
    return tf.RobertaForMaskedLM(config), tf.RobertaTokenizer(**files)


def _vision(name):
    processor = tf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    if name == "resnet":
        config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
        return tf.ResNetModel(config), processor
    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.Dinov2Config(**size, image_size=16, patch_size=8, initializer_range=0.2)
    return tf.Dinov2Model(config), processor


def model_named(workshop, name):
    builders = dict.fromkeys(["byte_gpt2", "byte_roberta"], _byte_level)
    builders |= dict.fromkeys(["resnet", "dinov2"], _vision)
    if name not in builders:
        return workshop.model(name)
    if not (path := workshop.folder / name).exists():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for part in builders[name](name):
                part.save_pretrained(path)
    return path
