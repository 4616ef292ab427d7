"""LoRA on conversations, as written for TRL's SFTTrainer but for one import.

python chat.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl dev.jsonl out
"""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from truetune import SFTConfig, SFTTrainer


def main(options, **more):
    data = load_dataset("json", data_files={"train": options.train, "dev": options.dev})
    arguments = SFTConfig(
        options.output_dir,
        per_device_train_batch_size=4,
        learning_rate=2e-4,
        num_train_epochs=1,
        max_length=256,
        bf16=False,
        eval_strategy="epoch",
        save_strategy="no",
        **more,  # such as target_epsilon=8
    )
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        args=arguments,
        train_dataset=data["train"],
        eval_dataset=data["dev"],
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("model", "train", "dev", "output_dir"):
        parser.add_argument(name)
    main(parser.parse_args())
