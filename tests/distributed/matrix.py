"""Every way to combine the options of a run. `python -m tests.distributed.matrix` runs them all.

Values after the command, such as `t5 sharded`, choose the cases that have them.
"""

import itertools
import math
import random
import sys
import tempfile
from pathlib import Path

from tests.distributed.crew import run, saved_weights
from tests.models.tiny import Workshop

TOLERANCE = 1e-5
# A step of four records, or a Poisson draw of as many, often leaves one of three ranks with none.
STEPS = "--max_steps 3 --global_batch_size 4 --optim sgd --lr_scheduler_type constant --use_cpu"
PRIVATE = "--noise_multiplier 0.005 --per_example_max_grad_norm 1 --insecure_privacy_seed 5"
CHANGE_THE_RESULT = {
    "model": dict.fromkeys(("llama", "t5", "mixtral", "gpt2"), ""),
    "privacy": {"ordinary": "--learning_rate 0.3", "private": f"--learning_rate 0.3 {PRIVATE}"},
    "tuning": {"full": "", "lora": "--use_peft", "4bit": "--use_peft --load_in_4bit"},
}
LEAVE_IT_ALONE = {
    "checkpointing": {"kept": "", "checkpointed": "--gradient_checkpointing"},
    "ranks": {"1": "", "2": "", "3": ""},
    "layout": {"replicated": "", "sharded": "--fsdp", "offloaded": "--fsdp full_shard offload"},
    "accumulation": {"at_once": "", "accumulated": "--per_device_train_batch_size 1"},
}
OPTIONS = CHANGE_THE_RESULT | LEAVE_IT_ALONE
EVERY_CASE = list(itertools.product(*OPTIONS.values()))


def every_pair():
    """A few cases in which any two options' values meet at least once."""
    draw, chosen = random.Random(0), []

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    missing = set().union(*map(pairs, EVERY_CASE))
    while missing:
        chosen.append(
            max(draw.sample(EVERY_CASE, 200), key=lambda case: len(pairs(case) & missing))
        )
        missing -= pairs(chosen[-1])
    return chosen


def _trained(workshop, values, extra=""):
    """The weights of a run with the first options set to `values`."""
    folder, model = workshop.folder / "-".join(("run", *values, *extra.split())), values[0]
    if not folder.exists():
        flags = [choices[value] for choices, value in zip(OPTIONS.values(), values, strict=False)]
        files = (
            "--model_name_or_path",
            workshop.model(model),
            "--data_path",
            workshop.data_for(model),
        )
        arguments = [*files, "--output_dir", folder, *" ".join([STEPS, *flags, extra]).split()]
        said = run(
            ["train", *arguments], int(dict(zip(OPTIONS, values, strict=False)).get("ranks", 1))
        )
        assert "one example at a time" not in said, said
    return saved_weights(folder)


def error_of(workshop, case):
    """The largest difference of a weight from that of one plain process."""
    plain = case[: len(CHANGE_THE_RESULT)]
    expected = _trained(workshop, plain)
    return float((_trained(workshop, case) - expected).abs().max())


def main():
    with tempfile.TemporaryDirectory() as folder:
        workshop, errors = Workshop(Path(folder)), []
        for case in (case for case in EVERY_CASE if set(sys.argv[1:]) <= set(case)):
            try:
                errors.append(error_of(workshop, case))
            except AssertionError as failure:
                print(failure)
                errors.append(math.inf)
            print(f"{errors[-1]:.0e}", *case, flush=True)
    print(f"{len(errors)} cases; the worst error is {max(errors):.0e}")
    return all(error <= TOLERANCE for error in errors)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
