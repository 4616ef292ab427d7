"""The output layer is fused with the loss only where that gives the model's own loss."""

import peft
import pytest
import torch
import transformers as tf

from truetune.models.objectives.task_loss import TaskLosses, with_head
from truetune.tasks.registry import task_named

SIZE = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 1, "bos_token_id": 1}


def bart():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = tf.BartForConditionalGeneration(tf.BartConfig(vocab_size=40, d_model=16, **sizes))
    model.final_logits_bias.normal_()
    return model


class Squashed(tf.LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits = outputs.logits.clamp(-2, 2)
        return outputs


@pytest.mark.parametrize(
    ("build", "task", "is_fused"),
    [
        (
            lambda: tf.Gemma2ForCausalLM(tf.Gemma2Config(**SIZE, final_logit_softcapping=0.2)),
            "causal_lm",
            True,
        ),
        (
            lambda: tf.GraniteForCausalLM(tf.GraniteConfig(**SIZE, logits_scaling=0.1)),
            "causal_lm",
            True,
        ),
        (lambda: tf.PhiForCausalLM(tf.PhiConfig(**SIZE)), "causal_lm", True),
        (bart, "seq2seq", True),
        (lambda: Squashed(tf.LlamaConfig(**SIZE)), "causal_lm", False),
    ],
)
def test_scales_caps_and_biases_are_kept(build, task, is_fused):
    torch.manual_seed(0)
    model, ids = build().eval(), torch.randint(3, 40, (1, 9))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    losses_of = with_head(TaskLosses(task_named(task)), model)
    assert (losses_of.head is not None) == is_fused
    if is_fused:
        torch.testing.assert_close(losses_of(model, batch)[0], model(**batch).loss)


class Shifted(tf.LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits = outputs.logits + self.shift
        return outputs


def gradient_of(weight, losses_of, model):
    ids = torch.arange(3, 12)[None]
    losses = losses_of(model, {"input_ids": ids, "labels": ids})
    return torch.autograd.grad(losses.sum(), weight, materialize_grads=True)[0]


def test_a_trained_weight_after_the_layer_gets_its_gradient_though_it_starts_at_zero():
    model, plain = Shifted(tf.LlamaConfig(**SIZE)), TaskLosses(task_named("causal_lm"))
    model.shift = torch.nn.Parameter(torch.zeros(40))
    found = gradient_of(model.shift, with_head(plain, model), model)
    torch.testing.assert_close(found, gradient_of(model.shift, plain, model))


def test_half_precision_does_not_hide_what_follows_the_layer():
    torch.manual_seed(0)
    model = Shifted(tf.LlamaConfig(**SIZE, initializer_range=0.5))
    model.shift = torch.randn(40) / 2
    assert with_head(TaskLosses(task_named("causal_lm"), "bf16"), model).head is None


@pytest.mark.parametrize("change", ["adapter", "hook", "backward hook"])
def test_a_layer_that_is_changed_later_is_called(change):
    model, plain = tf.LlamaForCausalLM(tf.LlamaConfig(**SIZE)), TaskLosses(task_named("causal_lm"))
    losses_of = with_head(plain, model)
    if change == "adapter":
        config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
    elif change == "hook":
        model.lm_head.register_forward_hook(lambda _, given, logits: logits * 3)
    else:
        model.lm_head.register_full_backward_hook(lambda _, given, __: (given[0] * 3,))
    weight = model.model.norm.weight.requires_grad_()
    found = gradient_of(weight, losses_of, model)
    torch.testing.assert_close(found, gradient_of(weight, plain, model))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "mixtral"])
def test_runs_use_it(prepared, name):
    assert prepared(name).losses_of.head is not None
