"""The ways to take one training step that `step.py` compares. Each returns a function."""

import itertools
import warnings

import opacus
import peft
import torch
import transformers

from truetune import backward_clipped
from truetune.gradients.clipped import clip_by_loop, gradient_totals
from truetune.models.losses import TaskLosses
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey

MAX_NORM, NOISE_MULTIPLIER = 1.0, 1.0


def load(name, tuning):
    """The model, in training mode, and its per-example loss."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(name, dtype=torch.float32)
    if tuning == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train(), TaskLosses("seq2seq" if seq2seq else "causal_lm")


def padded_batches(count, examples, tokens):
    """Random tokens, between three quarters of `tokens` and all of them, padded on the right."""
    generator = torch.Generator().manual_seed(0)
    batches = []
    for _ in range(count):
        ids = torch.randint(5, 30_000, (examples, tokens), generator=generator)
        lengths = torch.randint(tokens * 3 // 4, tokens + 1, (examples, 1), generator=generator)
        mask = torch.arange(tokens) < lengths
        labels = ids.masked_fill(~mask, -100)
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    return batches


def adamw(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(weights, lr=1e-6, fused=True)


def count(batches):
    return sum(len(batch["labels"]) for batch in batches)


def ordinary(model, losses_of, batches):
    optimizer = adamw(model)

    def step():
        for batch in batches:
            (losses_of(model, batch).sum() / count(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def private(model, batches, accumulate):
    optimizer, key, numbers = adamw(model), SecretKey.fresh(), itertools.count()

    def step():
        for batch in batches:
            accumulate(batch)
        totals = gradient_totals(model)
        add_noise(totals, NOISE_MULTIPLIER * MAX_NORM, key, next(numbers))
        for total in totals.values():
            total.div_(count(batches))
        optimizer.step()
        optimizer.zero_grad()

    return step


def traced(model, losses_of, batches):
    def accumulate(batch):
        result = backward_clipped(model, losses_of, batch, MAX_NORM)
        if result.method != "trace":
            raise RuntimeError(result.reason)

    return private(model, batches, accumulate)


def looped(model, losses_of, batches):
    return private(
        model, batches, lambda batch: clip_by_loop(model, losses_of, batch, MAX_NORM, "")
    )


class GivenLosses:
    """The criterion that ghost clipping needs, for losses that are per-example already."""

    reduction = "sum"

    def __call__(self, losses, _targets):
        return losses if self.reduction == "none" else losses.sum()


def with_opacus(mode, model, losses_of, batches):
    size, tokens = batches[0]["input_ids"].shape
    made = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=adamw(model),
        criterion=GivenLosses(),
        data_loader=torch.utils.data.DataLoader(range(size), batch_size=size),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=MAX_NORM,
        poisson_sampling=False,
        loss_reduction="sum",
        grad_sample_mode=mode,
    )
    wrapped, optimizer = made[:2]
    # Opacus needs GPT-2's positions spelt out for each example. T5 has no such remedy.
    positions = {"position_ids": torch.arange(tokens).expand(size, -1)}

    def logits(batch):
        ids = batch["input_ids"]  # by position, as the mode "ew" requires
        inputs = {"attention_mask": batch["attention_mask"], "use_cache": False}
        if losses_of.task == "causal_lm":
            return wrapped(ids, **inputs, **positions).logits
        shifted = model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])
        return wrapped(ids, **inputs, decoder_input_ids=shifted).logits

    def step():
        for batch in batches:
            losses = losses_of.of_logits(logits(batch), batch)
            (made[2](losses, None) if mode == "ghost" else losses.sum()).backward()
            optimizer.signal_skip_step(batch is not batches[-1])
            optimizer.step()
            optimizer.zero_grad()

    return step


def opacus_mode(mode):
    return lambda *arguments: with_opacus(mode, *arguments)


WAYS = {
    "ordinary": ordinary,
    "truetune": traced,
    "truetune loop": looped,
    **{f"opacus {mode}": opacus_mode(mode) for mode in ("hooks", "functorch", "ew", "ghost")},
}
