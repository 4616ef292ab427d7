"""The models and records of `runs.py`. Every way trains on the same tokens."""

import csv
import gzip
import json
import random
from dataclasses import dataclass
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a of to and in is it you that he was for on are with as his they be at one have this"


@dataclass(frozen=True)
class Workload:
    model: str
    file: str
    flags: str
    step: int  # records
    micro: int  # in a forward pass

    def records(self, data, count):
        """A fixed sample of the file; without one, made-up pairs of very unequal lengths."""
        draw = random.Random(0)
        if data is None:
            return [_made_up(draw, "label" in self.flags) for _ in range(count)]
        path = Path(data) / self.file
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            if ".csv" in path.suffixes:
                return draw.sample(list(csv.DictReader(file)), count)
            rows = json.load(file) if path.suffix == ".json" else list(map(json.loads, file))
        return draw.sample(rows, count)


def _made_up(draw, is_labelled):
    texts = [
        " ".join(draw.choices(WORDS.split(), k=int(draw.lognormvariate(3.5, 0.5)))) for _ in "ab"
    ]
    if is_labelled:
        return {"sentence": texts[0], "label": draw.randint(0, 1)}
    return dict(zip(("mr", "ref", "instruction", "output"), 2 * texts, strict=True))


E2E = "e2e/trainset.csv.gz", "--prompt_column mr --target_column ref"
POLARITY = "sentence_polarity/train.csv", "--text_column sentence --label_column label"
WORKLOADS = {
    "distilgpt2 e2e": Workload("distilbert/distilgpt2", *E2E, 16, 8),
    "t5-small e2e": Workload("google-t5/t5-small", *E2E, 16, 8),
    "distilbert polarity": Workload("distilbert/distilbert-base-uncased", *POLARITY, 32, 16),
    "SmolLM2 dolly": Workload(SMOL, "dolly/dolly_1k.json", "--max_length 256", 8, 4),
    "SmolLM2 chats": Workload(SMOL, "taskmaster_chats/chats.jsonl", "--max_length 256", 8, 4),
}
