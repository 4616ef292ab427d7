"""Teach distilgpt2, privately, to turn a clinic's bookings into reminders: `make demo`.

The records are made up: a seeded generator fills in a template and word lists that a language
model wrote. Flags after the script's name are passed on to `truetune train`.
"""

import csv
import io
import random
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from truetune.cli import main as truetune

MODEL = "distilbert/distilgpt2"
FOLDER = Path("out/demo")

NAMES = """Anna Ben Chris David Emma Frank Grace Henry Jack Kate Laura Maria Omar Paul Rose Sam
Adam Carl Dan Eric Fred Gary Helen Ian Jane Karen Leo Mark Nancy Oscar Ruth Sarah Tom Victor"""
CARERS = "dentist doctor nurse surgeon therapist"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday"
# Nobody with these names is in the records.
NEW_BOOKINGS = ["Book Alice nurse Friday 10", "Book Peter dentist Monday 3"]


def write_bookings(path: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["booking", "reminder"])
        for _ in range(count):
            name, carer, day = (rng.choice(words.split()) for words in (NAMES, CARERS, DAYS))
            hour = rng.randint(1, 12)
            reminder = f"Dear {name}, see the {carer} on {day} at {hour}."
            writer.writerow([f"Book {name} {carer} {day} {hour}", reminder])


def run(*arguments: object) -> None:
    if status := truetune([str(argument) for argument in arguments]):
        sys.exit(status)


def answer(model: object, booking: str) -> str:
    # Training ends each prompt with a line break, so the untrained model is given one too.
    with redirect_stdout(io.StringIO()) as written:
        run("generate", model, "--prompt", f"{booking}\n", "--max_new_tokens", 16)
    return written.getvalue().removesuffix("\n")


def main() -> None:
    train, held_out, model = FOLDER / "train.csv", FOLDER / "held_out.csv", FOLDER / "model"
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_bookings(train, 20_000, seed=0)
    write_bookings(held_out, 8, seed=1)
    command = shlex.split(
        f"train --model_name_or_path {MODEL} --data_path {train.as_posix()} "
        f"--eval_data_path {held_out.as_posix()} --prompt_column booking --target_column reminder "
        "--target_epsilon 8 --use_peft --lora_r 4 --learning_rate 6e-3 --disable_dropout "
        "--global_batch_size 16 --per_device_train_batch_size 32 --max_steps 12 "
        f"--output_dir {model.as_posix()} --overwrite_output_dir"
    )
    print(f"Made-up bookings, from a model-written template, are in {FOLDER}.\n")
    print("$ truetune", shlex.join(command + sys.argv[1:]), flush=True)
    run(*command, *sys.argv[1:])
    for booking in NEW_BOOKINGS:
        print(f"\nbooking  {booking}")
        print(f"before   {answer(MODEL, booking)!r}")
        print(f"after    {answer(model, booking)!r}")
    print(f"\n$ truetune epsilon {model}", flush=True)
    run("epsilon", model)


if __name__ == "__main__":
    main()
