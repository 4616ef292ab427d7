import pytest
import transformers
from datasets import Dataset

import truetune
from tests.models.tiny import LABELS, records_for

AUTO = {"t5": transformers.AutoModelForSeq2SeqLM}


@pytest.fixture
def parts(workshop):
    """What a script would give Trainer for the named tiny model, the same at each call."""

    def of(name):
        path = workshop.model(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        tokenizer.pad_token = tokenizer.pad_token or "<pad>"
        transformers.set_seed(0)
        if name == "bert":
            auto = transformers.AutoModelForSequenceClassification
            model, collator = auto.from_pretrained(path, num_labels=3), None
        else:
            model = AUTO.get(name, transformers.AutoModelForCausalLM).from_pretrained(path)
            collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        data = Dataset.from_list([_tokenised(name, tokenizer, row) for row in records_for(name)])
        given = {"model": model, "processing_class": tokenizer, "data_collator": collator}
        return given | {"train_dataset": data, "eval_dataset": data.select(range(7))}

    return of


def _tokenised(name, tokenizer, row):
    if name == "bert":
        return {**row, **tokenizer(row["text"]), "label": LABELS.index(row["label"])}
    if name == "t5":
        return dict(tokenizer(row["prompt"], text_target=row["completion"]))
    encoded = tokenizer(" ".join(row.values()) + " w1")
    return {**encoded, "labels": encoded["input_ids"]}


@pytest.fixture
def arguments(tmp_path):
    def of(kind=truetune.TrainingArguments, folder="out", **fields):
        usual = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
        usual |= {"per_device_train_batch_size": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
        return kind(str(tmp_path / folder), **usual | fields)

    return of
