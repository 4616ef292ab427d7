"""Time and peak memory to make records ready for training, first from the file, then cached.

    python benchmarks/records.py --records 100000 1000000

Each figure is from a new process that has imported torch and transformers. The time runs from
`Records.read` to the end of `Records.tokens`; the imports are timed apart.
"""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SENTENCE = "the a near river family coffee shop cheap food rated highly serves city centre pub"
WORDS = SENTENCE.split()


def write_records(path: Path, count: int) -> None:
    draw = random.Random(0)
    rows = (
        {
            "prompt": f"{number}: " + " ".join(draw.choices(WORDS, k=16)),
            "completion": " ".join(draw.choices(WORDS, k=20)),
        }
        for number in range(count)
    )
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, model: str) -> None:
    started = time.perf_counter()
    from truetune.distributed.process_group import Ranks
    from truetune.models.for_training import ModelSpec
    from truetune.settings.data import DataSettings
    from truetune.settings.groups import ModelSettings
    from truetune.training.setup.dataset import Records

    spec = ModelSpec.read(ModelSettings(model), "pairs", Ranks())
    imported, processor = time.perf_counter(), time.process_time()
    records = Records.read(DataSettings(path, data_cache_dir=path.parent))
    items, _ = records.tokens(spec, 128, None, lambda line: None)
    seconds, processor = time.perf_counter() - imported, time.process_time() - processor
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{seconds:.1f} s ({processor:.1f} s of processor) after {imported - started:.1f} s of "
        f"imports, peak {peak / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MiB, "
        f"{items.lengths[:, 0].mean():.0f} tokens a record"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=["csv", "jsonl"], default=["csv", "jsonl"])
    parser.add_argument("--model", default="openai-community/gpt2", help="for its tokenizer")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.model)
        return
    for count in options.records:
        for suffix in options.formats:
            with tempfile.TemporaryDirectory() as folder:
                write_records(path := Path(folder) / f"records.{suffix}", count)
                for state in ("first", "cached"):
                    size = path.stat().st_size / 2**20
                    print(f"{count:,} {suffix} ({size:.0f} MiB), {state}: ", end="", flush=True)
                    command = [__file__, "--model", options.model, "--measure", str(path)]
                    subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    main()
