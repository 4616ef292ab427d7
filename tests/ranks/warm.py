"""Imported once by the process that ranks are forked from, so that each starts at once."""

# ruff: noqa: F401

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

import truetune.checking.runs
import truetune.training.loop
import truetune.training.summary
