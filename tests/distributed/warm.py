"""Imported once by the process that ranks are forked from, so that each starts at once."""

# ruff: noqa: F401

import gc

import bitsandbytes
import peft.utils.transformers_weight_conversion
import torch._dynamo
from transformers import (
    AutoTokenizer,
    GPT2LMHeadModel,
    LlamaForCausalLM,
    MixtralForCausalLM,
    T5ForConditionalGeneration,
)

import truetune.checking.preflight
import truetune.cli.train
import truetune.training.setup.summary
import truetune.training.train

gc.freeze()  # or each rank's collector would copy every page of them
gc.set_threshold(50_000)
