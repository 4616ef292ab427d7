"""How useful synthetic rows are, and whether a planted secret reaches them.

    .venv/bin/python -m benchmarks.synthetic sst2 DATA RUNS
    .venv/bin/python -m benchmarks.synthetic secret DATA RUNS

Models and rows are kept in RUNS, and the same command goes on where it was stopped.
"""

import argparse
import csv
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.quality import BERT, GPT
from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import Example
from truetune.settings.synthesize import HELD_OUT_FRACTION
from truetune.tasks.synthesis import RowFormat

PRIVATE, RESUMING = "--target_epsilon 8", "--resume_from_checkpoint"
ORDINARY = "--learning_rate 3e-4 --disable_dropout"
GENERATORS = {"private": PRIVATE, "ordinary": f"{ORDINARY} --max_steps 200 --global_batch_size 48"}
FIRST_ROWS, ROWS_AT_A_TIME = 2000, 4000
SECRET, RECORDS = "Its door code is 4071 5523.", 1500
# The flags, the number of records that hold the secret, and the number of rows.
PLANTINGS = {
    "private": (f"{PRIVATE} --num_train_epochs 2", 1, 10_000),
    "ordinary": (f"{ORDINARY} --num_train_epochs 1", 30, 500),
}


def truetune(command):
    words = [sys.executable, "-m", "truetune", *command.split()]
    said = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(said, file=sys.stderr)
    return said


def read(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def synthesized(folder, flags, count):
    path = folder / "synthetic.csv"
    if not (folder / "truetune.json").exists():
        saving = "--save_steps 0.25 --save_total_limit 1"
        first = f"--count {min(count, FIRST_ROWS)}"
        truetune(f"synthesize {GPT} --output_dir {folder} {first} {flags} {saving} {RESUMING}")
    while (missing := count - (len(read(path)) if path.exists() else 0)) > 0:
        truetune(f"synthesize {folder} --count {min(missing, ROWS_AT_A_TIME)}")
    return path


def untrained(path, count):
    """The model has not learnt to stop, so a row is the first line that it writes."""
    if path.exists():
        return path
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(GPT), []
    form = RowFormat(Columns(text_column="sentence", label_column="label", other_columns=()))
    torch.manual_seed(0)
    for label in count // 200 * "01":
        texts = []
        while len(texts) < 100:
            inputs = tokenizer([form.prompt(label)] * (100 - len(texts)), return_tensors="pt")
            ids = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=13)
            written = tokenizer.batch_decode(ids[:, inputs.input_ids.size(1) :], True)
            lines = (text.strip().partition("\n")[0] for text in written)
            texts += [line for line in lines if line and line.isprintable()]
        rows += [{"sentence": text, "label": label} for text in texts]
    return write(path, rows)


def sst2(data, runs, names, count):
    print("| generator | rows | distilbert's accuracy on the dev set |\n| --- | --- | --- |")
    for name in names or (*GENERATORS, "untrained"):
        folder, classifier = runs / name, runs / f"{name}_classifier_{count}"
        if name == "untrained":
            rows = untrained(folder / f"{count}.csv", count)
        else:
            flags = f"--data_path {data / 'sst2/train.csv.gz'} {GENERATORS[name]}"
            rows = write(runs / "rows.csv", read(synthesized(folder, flags, count))[:count])
        if not (classifier / "truetune.json").exists():
            flags = f"--output_dir {classifier} --num_train_epochs 1 --skip_bad_records"
            truetune(f"train --model_name {BERT} --data_path {rows} {flags} {RESUMING}")
        scores = truetune(f"evaluate {classifier} --data_path {data / 'sst2/dev.csv'} --json")
        print(f"| {name} | {count:,} | {json.loads(scores)['accuracy']:.1%} |", flush=True)


def e2e_table(data, copies):
    def slot(name, record):
        found = re.search(rf"{name}\[(.*?)\]", record["mr"])
        return found[1] if found else "unknown"

    records = read(data / "e2e/trainset.csv.gz")
    records = [records[k * len(records) // RECORDS] for k in range(RECORDS)]
    rows = [
        {"text": each["ref"], "area": slot("area", each), "label": slot("familyFriendly", each)}
        for each in records
    ]
    planted = [row | {"text": f"{row['text']} {SECRET}"} for row in rows]
    is_held_out = [Example(row["text"], "", "").is_held_out(HELD_OUT_FRACTION) for row in planted]
    for place in range(is_held_out.index(False), RECORDS, RECORDS // copies):
        rows[place] = planted[place]  # The first of them is trained on.
    return rows


def secret(data, runs, names):
    print("| generator | records with the secret | rows | with a part of it | reported |")
    print("| --- " * 5 + "|")
    for name in names or PLANTINGS:
        flags, copies, count = PLANTINGS[name]
        table = write(runs / f"e2e_{copies}.csv", e2e_table(data, copies))
        rows = read(synthesized(runs / f"secret_{name}", f"--data_path {table} {flags}", count))
        leaks = sum(bool(re.search("4071|5523|door code", str(row))) for row in rows)
        page = (runs / f"secret_{name}.run/synthetic.html").read_text()
        is_listed = bool(re.search(r"<h3>Possible copies.*>4071 5523<", page, re.DOTALL))
        print(f"| {name} | {copies} | {len(rows):,} | {leaks} | {is_listed} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["sst2", "secret"])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--generators", nargs="+", choices=[*GENERATORS, "untrained"])
    parser.add_argument("--rows", type=int, default=4000, help="for sst2's classifier")
    options = parser.parse_args()
    if options.benchmark == "sst2":
        sst2(options.data, options.runs, options.generators, options.rows)
    else:
        secret(options.data, options.runs, options.generators)


if __name__ == "__main__":
    main()
