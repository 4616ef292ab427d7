"""Other libraries' training programs, for `runs.py`. Each takes one short step, then an epoch."""

from functools import partial

import datasets
import opacus
import peft
import torch
import torch.nn.functional as F
import transformers
import trl

AUTO = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "classification": transformers.AutoModelForSequenceClassification,
}
PEFT_TASKS = {"causal_lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classification": "SEQ_CLS"}


def _loaded(job):
    model = AUTO[job.task].from_pretrained(job.workload.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if job.lora:
        config = peft.LoraConfig(PEFT_TASKS[job.task], r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    if job.task == "classification":
        return model, tokenizer, transformers.DataCollatorWithPadding(tokenizer)
    return model, tokenizer, transformers.DataCollatorForSeq2Seq(tokenizer)


def _rows(job, by_length=False):
    rows = [{"input_ids": item.input_ids, "labels": item.labels} for item in job.items]
    ends = {name: ids[-4:] if isinstance(ids, list) else ids for name, ids in rows[0].items()}
    ordered = sorted(rows, key=lambda row: -len(row["input_ids"])) if by_length else rows
    return job.workload.step * [ends] + ordered


def trainer(job, grouped=False, padding_free=False):
    """Grouping sorts the whole epoch, which `group_by_length` does only for larger data sets."""
    model, tokenizer, collator = _loaded(job)
    fields = {
        "output_dir": str(job.folder / "peer"),
        "per_device_train_batch_size": job.workload.micro,
        "gradient_accumulation_steps": job.workload.step // job.workload.micro,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "bf16": job.bf16,
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
    }
    data = datasets.Dataset.from_list(_rows(job, grouped))
    if job.task == "causal_lm":
        arguments = trl.SFTConfig(**fields, padding_free=padding_free, max_length=None)
        trl.SFTTrainer(model, arguments, None, data, processing_class=tokenizer).train()
    elif padding_free:
        raise NotImplementedError("only SFTTrainer has it")
    else:
        transformers.Trainer(
            model, transformers.TrainingArguments(**fields), collator, data
        ).train()


class GivenLosses:
    """The criterion that ghost clipping needs, for losses that are per-example already."""

    reduction = "sum"

    def __call__(self, losses, _targets):
        return losses if self.reduction == "none" else losses.sum()


def example_losses(task, wrapped, model, batch):
    if task == "image_classification":
        logits = wrapped(batch["pixel_values"]).logits.float()
        return F.cross_entropy(logits, batch["labels"], reduction="none")
    ids, labels, inputs = batch["input_ids"], batch["labels"], {}
    if task == "seq2seq":
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=labels)
    else:  # Opacus needs the positions spelt out for each example. T5 has no such remedy.
        inputs["position_ids"] = torch.arange(ids.size(1), device=ids.device).repeat(len(ids), 1)
    logits = wrapped(ids, attention_mask=batch["attention_mask"], **inputs).logits.float()
    if task == "classification":
        return F.cross_entropy(logits, labels, reduction="none")
    if task == "causal_lm":
        labels = F.pad(labels[:, 1:], (0, 1), value=-100)
    each = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return each.view_as(labels).sum(1) / (labels != -100).sum(1)


def with_opacus(mode, job):
    device, step, micro = job.device, job.workload.step, job.workload.micro
    model, _, collator = _loaded(job)
    model.to(device).train().config.use_cache = False
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loader = torch.utils.data.DataLoader(_rows(job), micro, collate_fn=collator)
    wrapped, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.AdamW(weights, 5e-5, fused=True),
        criterion=GivenLosses(),
        data_loader=loader,
        noise_multiplier=1.0,
        max_grad_norm=0.1,
        poisson_sampling=False,
        loss_reduction="sum",
        grad_sample_mode=mode,
    )

    def free_examples_gradients(*_):  # as zero_grad will, but before this process waits its turn
        for weight in weights:
            weight.grad_sample = None

    optimizer.original_optimizer.register_step_pre_hook(free_examples_gradients)
    for number, batch in enumerate(loader, 1):
        with torch.autocast(device, torch.bfloat16, job.bf16):
            losses = example_losses(job.task, wrapped, model, batch.to(device))
        (rest[0](losses, None) if mode == "ghost" else losses.sum()).backward()
        optimizer.signal_skip_step(number * micro % step != 0)
        optimizer.step()
        optimizer.zero_grad()


PEERS = {
    "Trainer": trainer,
    "grouped": partial(trainer, grouped=True),
    "padding-free": partial(trainer, padding_free=True),
    **{f"Opacus {mode}": partial(with_opacus, mode) for mode in ("hooks", "ghost", "ew")},
}
