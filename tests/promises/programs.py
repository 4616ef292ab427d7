"""The Python programs whose checkpoints are stored. Each runs in a copy of a format's folder."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from truetune import Trainer, TrainingArguments
from truetune.opacus import PrivacyEngine


def private_trainer(output_dir, steps, gives_a_rate=True):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("model")
    model = get_peft_model(model, LoraConfig("CAUSAL_LM", r=2, target_modules=["q_proj"]))
    tokenizer = AutoTokenizer.from_pretrained("model", pad_token="</s>")
    texts = [json.loads(line)["text"] for line in Path("records.jsonl").read_text().splitlines()]
    records = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]
    arguments = TrainingArguments(
        output_dir,
        use_cpu=True,
        per_device_train_batch_size=5,
        max_steps=steps,
        save_steps=2,
        lr_scheduler_type="constant",
        adam_epsilon=1e-4,
        noise_multiplier=0.01,
        insecure_privacy_seed=1,
        **{"learning_rate": 1e-2} if gives_a_rate else {},
    )
    return Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), records)


class OwnLoop:
    """A linear model under PrivacyEngine. An epoch is two steps at a sample rate of 0.5."""

    def __init__(self):
        self.engine, model = PrivacyEngine(), torch.nn.Linear(3, 1)
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters()),
            data_loader=DataLoader(torch.linspace(-1, 1, 30).view(10, 3), batch_size=5),
            noise_multiplier=2.0,
            max_grad_norm=1.0,
        )

    def train_an_epoch(self):
        for batch in self.loader:
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()

    def save(self, path):
        self.engine.save_checkpoint(path=path, module=self.model, optimizer=self.optimizer)

    def load(self, path):
        self.engine.load_checkpoint(path=path, module=self.model, optimizer=self.optimizer)
