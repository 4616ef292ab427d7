"""With `predict_with_generate`, each row gets the tokens that plain `generate` gives it alone."""

import pytest
import torch

import truetune
from tests.models.tiny import rwkv

NEW_TOKENS = 6


@pytest.mark.parametrize(("batch_size", "beams"), [(5, 1), (1, 1), (5, 2), (1, 2)])
@pytest.mark.parametrize("name", ["t5", "gpt2", "rwkv"])
def test_a_row_gets_the_tokens_that_it_gets_alone(parts, arguments, name, batch_size, beams):
    given = parts("gpt2" if name == "rwkv" else name)
    model = (rwkv() if name == "rwkv" else given["model"]).eval()
    model.generation_config.num_beams = beams
    length = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    prompts = [[5 + k, 9 + k, 7 + 2 * k] for k in range(5)]
    alone = [model.generate(torch.tensor([ids]), use_cache=False, **length) for ids in prompts]
    fields = {"predict_with_generate": True, "per_device_eval_batch_size": batch_size}
    args = arguments(truetune.Seq2SeqTrainingArguments, **fields)
    trainer = truetune.Seq2SeqTrainer(**given | {"model": model}, args=args)
    rows = [{"input_ids": ids, "attention_mask": [1, 1, 1], "labels": ids} for ids in prompts]
    assert trainer.predict(rows, **length).predictions.tolist() == torch.cat(alone).tolist()
