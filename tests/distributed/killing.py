"""Kill runs at random moments and resume them. Run as a module, it tries thirty."""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.distributed.crew import Crew, assert_same_weights, run
from tests.models.tiny import Workshop

STEPS = 6
FLAGS = (
    f"--max_steps {STEPS} --global_batch_size 4 --learning_rate 0.01 --adam_epsilon 1e-3 --use_cpu "
    "--warmup_steps 2 --lr_scheduler_type cosine --logging_steps 1 --save_steps 1 "
    "--save_total_limit 1 --resume_from_checkpoint"
)
PRIVATE = "--noise_multiplier 2 --insecure_privacy_seed 5"


def _command(workshop, folder, is_private, mesh=""):
    files = "--model_name_or_path", workshop.model("gpt2"), "--data_path", workshop.data_for("gpt2")
    flags = f"{FLAGS} {PRIVATE if is_private else ''} {mesh}".split()
    return ["train", *files, "--output_dir", folder, *flags]


def _logged_steps(folder):
    log = Path(f"{folder}.run") / "log.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def kill_and_resume(workshop, seed):
    """Returns whether the kill fell inside a save."""
    draw, is_private = random.Random(seed), seed % 2 == 1
    unbroken, folder = (
        workshop.folder / name for name in (f"whole-{is_private}", f"killed-{seed}")
    )
    if not unbroken.exists():
        run(_command(workshop, unbroken, is_private), 1)

    def somehow():
        return _command(workshop, folder, is_private, draw.choice(["", "--fsdp"])), draw.randint(
            1, 3
        )

    crew, step = Crew(*somehow()), draw.randint(1, STEPS)
    crew.wait_until(lambda: _logged_steps(folder) >= step)  # a save follows each line at once
    time.sleep(draw.expovariate(10))
    crew.kill()
    was_saving = any(Path(f"{folder}.run").glob(".*"))
    run(*somehow())

    assert_same_weights(folder, unbroken)
    lines = (Path(f"{folder}.run") / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, STEPS + 1))
    if is_private:
        ours, theirs = (json.loads((f / "privacy.json").read_text()) for f in (folder, unbroken))
        key = "epsilon_if_the_seed_were_secret"
        assert ours[key] >= theirs[key]
    return was_saving


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        workshop, count = Workshop(Path(temporary)), int(sys.argv[1]) if sys.argv[1:] else 30
        saving = sum(kill_and_resume(workshop, seed) for seed in range(count))
    print(f"{count} runs ended as the unbroken one; {saving} were killed during a save")
