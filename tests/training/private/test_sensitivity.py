"""Whoever is added or removed, the noiseless sum moves by at most the clipping norm."""

import json
import random

import pytest

from tests.models.tiny import LABELS, MODELS, WORDS
from tests.training.by_hand import flat
from truetune.checking.preflight import preflight_check
from truetune.distributed.process_group import joined
from truetune.training.terminal import Terminal
from truetune.training.train import train

NORM = 0.25
OPTIONS = {
    "tuning": ["", "--use_peft", "--use_peft --load_in_4bit"],
    "memory": ["", "--gradient_checkpointing", "--clipping_memory 0", "--fsdp"],
    "passes": ["", "--batch_size 2", "--batch_size auto"],
    "unit": ["", "--user_column who --max_records_per_user 2"],
    "data": ["", "--max_length 6", "--eval_fraction 0.2"],
    "precision": ["", "", "--bf16", "--fp16"],
    "clipping": ["", "", "--clipping by_layer"],
    "release": ["", "--average_weights"],
}
NAMES = ["gpt2", "llama", "llama_classifier", "mixtral", "t5", "bert", "llama_dynamic", "fnet"]


def random_record(draw, kind, who, longest):
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in "ab"]
    return {"who": who} | {
        "text": {"text": texts[0]},
        "pairs": {"prompt": texts[0], "completion": texts[1]},
        "labelled": {"text": texts[0], "label": draw.choice(LABELS)},
    }[kind]


@pytest.mark.parametrize("seed", range(16))
def test_through_the_whole_of_train(seed, prepared, tmp_path):
    draw, name = random.Random(seed), NAMES[seed % len(NAMES)]
    chosen = {option: draw.choice(values) for option, values in OPTIONS.items()}
    if name in ("llama_dynamic", "fnet"):  # they cannot take users
        chosen["unit"] = ""
    if name in ("gpt2", "bert") and seed >= len(NAMES):  # they have biases
        chosen["tuning"] = "--bias_only"
    kind = MODELS[name][3]
    others = [random_record(draw, kind, f"user {draw.randrange(12)}", 5) for _ in range(20)]
    newcomer = [
        random_record(draw, kind, "newcomer", 25) for _ in range(5 if chosen["unit"] else 1)
    ]
    place = draw.randrange(len(others))
    flags = f"{' '.join(chosen.values())} --noise_multiplier 0 --insecure_privacy_seed 1 "
    flags += f"--per_example_max_grad_norm {NORM} --global_batch_size 99 --max_steps 1 --optim sgd "
    flags += f"--learning_rate 1 --overwrite_output_dir --data_path {tmp_path / 'data.jsonl'} "
    flags += f"--labels {' '.join(LABELS)}" * (kind == "labelled")

    def noiseless_sum(rows):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with joined(use_cpu=True, needs_group="--fsdp" in flags):
            run = preflight_check(prepared(name, flags), print)
            before = flat(run.model)
            train(run, Terminal())
            return (before - flat(run.model)) * len(run.train), len(run.train)

    (without, fewer), (within, more) = map(
        noiseless_sum, (others, others[:place] + newcomer + others[place:])
    )
    assert (within - without).norm() <= NORM * 1.001
    assert more == fewer or (within - without).norm() > NORM / 10  # unless it was held out
