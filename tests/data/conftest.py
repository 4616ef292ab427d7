"""A tokenizer of bytes, which gives back any text, and records read as `train` reads them."""

from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from truetune.settings.data import DataSettings
from truetune.tasks.registry import task_named
from truetune.training.setup.dataset import Records

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|eot|>", "<|eom|>"]
SPECIAL += ["[INST]", "[/INST]", "[TOOLS]", "[CALLS]", "[ARGS]", "[RESULT]", "[/RESULT]"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def tokenizer():
    """It adds a start token by itself, and pads with its stop token."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


@pytest.fixture
def ready(tokenizer):
    def read(path, task="causal_lm", length=999, classes=None, private=False, user=None, **flags):
        records, said = Records.read(DataSettings(path, **flags), user, private), []
        spec = SimpleNamespace(tokenizer=tokenizer, task=task_named(task))
        train, held_out = records.tokens(spec, length, classes, said.append)
        texts, held_texts = (
            [tokenizer.decode(item.input_ids[1:]).removesuffix("</s>") for item in items or ()]
            for items in (train, held_out)
        )
        return SimpleNamespace(
            items=list(train), texts=texts, held_out=held_texts, said=" ".join(said)
        )

    return read
