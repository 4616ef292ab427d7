"""Teach a model, privately and with nothing tuned, to sort a clinic's messages: `make demo`.

The records are made up: a seeded generator fills in templates and word lists that a language
model wrote. The held-out messages come from templates that training never sees. Flags after the
script's name are passed on to `truetune train`.
"""

import csv
import json
import random
import shlex
import sys
from pathlib import Path

from truetune.cli import main as truetune

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FOLDER = Path("out/demo")

WORDS = {
    "name": "Anna Ben Chris David Emma Frank Grace Henry Kate Laura Maria Omar Paul Rose Sam",
    "carer": "dentist doctor nurse surgeon therapist",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday",
    "drug": "insulin statins inhaler antibiotics warfarin painkillers",
    "part": "back knee chest stomach shoulder throat",
    "test": "blood urine allergy thyroid cholesterol",
}
OPENINGS = ["", "Hello. ", "This is {name}. ", "{name} here. ", "Good morning. "]
# The last two templates of each class are held out.
TEMPLATES = {
    "appointment": [
        "Can I see the {carer} on {day}?",
        "I need to cancel my visit on {day}.",
        "Please book me in with the {carer}.",
        "Is there a free slot next week?",
        "Could we move my check-up to {day}?",
        "I would like a time with the {carer} soon.",
    ],
    "billing": [
        "I was charged twice for the {carer}.",
        "Does my insurance cover the {test} test?",
        "Please send me the invoice again.",
        "How much do I owe?",
        "Can I pay the bill in instalments?",
        "The fee for {day} looks too high.",
    ],
    "prescription": [
        "I have run out of my {drug}.",
        "Please renew my prescription.",
        "Can you send the {drug} to my pharmacy?",
        "What dose of the {drug} should I take?",
        "I need a refill of my {drug} by {day}.",
        "The chemist has no order for my tablets.",
    ],
    "results": [
        "Are my {test} results back?",
        "What did the scan of my {part} show?",
        "Has the lab sent its report?",
        "Was my {test} test normal?",
        "I am still waiting to hear about my {test} sample.",
        "Did the X-ray find anything?",
    ],
    "symptoms": [
        "My {part} has hurt since {day}.",
        "I have a fever and feel dizzy.",
        "There is a swelling on my {part}.",
        "I keep coughing at night.",
        "I woke up with a sharp pain in my {part}.",
        "I feel sick and have a rash.",
    ],
}


def write_messages(path: Path, count: int, templates: slice) -> None:
    rng = random.Random(count)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for label in rng.choices(list(TEMPLATES), k=count):
            template = rng.choice(OPENINGS) + rng.choice(TEMPLATES[label][templates])
            words = {name: rng.choice(each.split()) for name, each in WORDS.items()}
            writer.writerow([template.format(**words), label])


def run(command: str, *more: str) -> None:
    arguments = [*shlex.split(command), *more]
    print("\n$ truetune", shlex.join(arguments), flush=True)
    if status := truetune(arguments):
        sys.exit(status)


def main() -> None:
    train, held_out, model = (FOLDER / name for name in ("train.csv", "held_out.csv", "model"))
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_messages(train, 2000, slice(-2))
    write_messages(held_out, 200, slice(-2, None))
    print(f"Made-up messages, from model-written templates, are in {FOLDER}.")
    run(
        f"train --model_name_or_path {MODEL} --data_path {train.as_posix()} --target_epsilon 3 "
        f"--eval_data_path {held_out.as_posix()} --output_dir {model.as_posix()} "
        "--overwrite_output_dir",
        *sys.argv[1:],
    )
    run(f"generate {model.as_posix()} --prompt 'My ankle is swollen and it hurts to walk.'")
    run(f"epsilon {model.as_posix()}")
    log = (FOLDER / "model.run/log.jsonl").read_text(encoding="utf-8").splitlines()
    before, after = (json.loads(line)["eval_accuracy"] for line in (log[0], log[-1]))
    print(f"\nAccuracy on held-out messages: {before:.0%} untrained, {after:.0%} private.")


if __name__ == "__main__":
    main()
