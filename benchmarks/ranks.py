"""Memory a rank and time a step, sharded over 1, 2 and 4 ranks, ordinary and private.

    .venv/bin/python benchmarks/ranks.py

"Held" is what a rank keeps of weights, gradients and optimizer state, counted by storage just after
the optimizer's step. "Peak" is the process's resident memory, from before the model is loaded, less
what it took to import the libraries. Each figure is the largest over the ranks.
"""

import argparse
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from truetune.distributed.launch import launch, launched_ranks

GIB = 1 << 30
WORDS = "the a of to and in is it you that he was for on are with as his they be at one have this"


def peak_bytes():
    usage = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return usage * (1 if sys.platform == "darwin" else 1024)


def held_bytes(optimizer):
    from truetune.distributed.mesh import local_shard

    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    slots = [slot for state in optimizer.state.values() for slot in state.values()]
    tensors = [*weights, *(weight.grad for weight in weights), *slots]
    storages = (local_shard(tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def be_a_rank(folder, flags):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import truetune.checking.preflight  # so that the libraries are loaded
    import truetune.training.train  # noqa: F401
    from truetune.cli import main

    imported, steps = peak_bytes(), []
    register_optimizer_step_post_hook(
        lambda optimizer, *_: steps.append((time.perf_counter(), held_bytes(optimizer)))
    )
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    status = main(["train", *flags])
    seconds = statistics.median(end - start for (start, _), (end, _) in pairwise(steps))
    figures = [steps[-1][1] / GIB, (peak_bytes() - imported) / GIB, seconds]
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(figures))
    return status


def measure(options, ranks, is_private):
    """Every step takes every record, so that private and ordinary steps do the same work."""
    draw = random.Random(0)
    texts = (
        " ".join(draw.choices(WORDS.split(), k=options.tokens)) for _ in range(options.records)
    )
    with tempfile.TemporaryDirectory() as name:
        data = Path(name) / "records.jsonl"
        data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
        flags = f"--model_name {options.model} --data_path {data} --output_dir {name}/out --fsdp "
        flags += f"--global_batch_size {options.records} --max_steps {options.steps} "
        flags += "--max_grad_norm 0 "
        flags += f"--noise_multiplier 5 --num_records {options.records}" * is_private
        if status := launch([sys.executable, __file__, name, *flags.split()], ranks):
            sys.exit(status)
        figures = [json.loads(path.read_text()) for path in Path(name).glob("rank-*.json")]
    return [max(column) for column in zip(*figures, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--records", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=31)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    options = parser.parse_args()
    print("| ranks | run | held GiB | peak GiB | seconds |\n" + "| --- " * 5 + "|", flush=True)
    for ranks in options.ranks:
        for run in ("ordinary", "private"):
            cells = (f"{figure:.2f}" for figure in measure(options, ranks, run == "private"))
            print(f"| {ranks} | {run} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    sys.exit(be_a_rank(Path(sys.argv[1]), sys.argv[2:]) if launched_ranks() else main())
