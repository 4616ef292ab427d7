"""Each example's loss is its own, and the model is set up as asked."""

import pytest
import torch
import transformers as tf

from tests.models.tiny import MODELS
from tests.training.by_hand import batch_of, twin_of
from truetune.backend.parameters import trainable
from truetune.models.from_pretrained import position_limit


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral", "t5", "bert", "llama_classifier"])
def test_a_loss_in_a_padded_batch_is_the_models_own_loss_on_the_example_alone(prepared, name):
    run = prepared(name, "--router_aux_loss_coef 0")
    (batch,) = run.train.micro_batches(range(10))
    twin = twin_of(run)
    alone = torch.stack([twin(**batch_of(name, [index])).loss for index in range(10)])
    found = run.losses_of(run.model, batch.tensors)
    torch.testing.assert_close(found.sort().values, alone.sort().values)


@pytest.mark.parametrize("name", MODELS)
def test_only_models_that_feel_padding_get_micro_batches_of_one_length(prepared, name):
    batches = prepared(name).train.micro_batches(range(10))
    unpadded = all(batch.tensors["attention_mask"].all() for batch in batches)
    assert unpadded == (name in ("llama_dynamic", "fnet"))


def test_the_batch_wide_router_loss_gives_way_to_each_examples_own(prepared):
    run = prepared("mixtral")
    assert run.model(**batch_of("mixtral", [0, 1])).aux_loss is None
    assert run.losses_of.balancing_weight == run.model.config.router_aux_loss_coef > 0


def test_lora_trains_the_named_layers_alone(prepared):
    run = prepared("llama", "--use_peft --peft_lora_r 3 --target_modules q_proj,v_proj")
    found = {".".join(k.split(".")[-4:-2]): w.shape for k, w in trainable(run.model).items()}
    assert found == {
        "q_proj.lora_A": (3, 16),
        "q_proj.lora_B": (16, 3),
        "v_proj.lora_A": (3, 16),
        "v_proj.lora_B": (16, 3),
    }


def test_a_model_saved_in_bf16_trains_in_fp32(prepared, workshop, tmp_path):
    source, folder = workshop.model("llama"), tmp_path / "half"
    tf.AutoModelForCausalLM.from_pretrained(source).bfloat16().save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    run = prepared("llama", f"--model_name {folder}")
    assert {weight.dtype for weight in run.model.parameters()} == {torch.float32}


def test_a_length_beyond_the_models_positions_is_lowered_and_said_so(prepared, capsys):
    assert prepared("gpt2", "--model_max_length 1024").task_info.max_length == 32
    assert "using 32" in capsys.readouterr().out


def test_the_position_limit_allows_for_robertas_offset():
    size = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = tf.RobertaModel(tf.RobertaConfig(**size, max_position_embeddings=10))
    assert position_limit(model, model.config) == 8
    model(torch.full((1, 8), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, 9), 5))
