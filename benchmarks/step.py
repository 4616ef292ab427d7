"""Time a whole training step and read peak memory, ordinary and private, side by side.

    .venv/bin/python benchmarks/step.py

A step is forward, backward, clipping, noise and AdamW. Each way has a process of its own, with a
cap on its memory, and the processes take turns, so that a busy moment hits all of them alike.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time

from ways import WAYS, load, padded_batches

GIB = 1 << 30


def serve(connection, way, model, tuning, options):
    """Take one step for each request, and answer with its seconds and the peak memory so far."""
    cap = int(options.memory_cap_gib * GIB)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    try:
        batches = padded_batches(options.micro_batches, options.examples, options.tokens)
        step = WAYS[way](*load(model, tuning), batches)
        while connection.recv():
            start = time.perf_counter()
            step()
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            connection.send(
                (time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024))
            )
    except Exception as error:
        connection.send(f"{type(error).__name__}: {' '.join(str(error).split())[:70]}")


class Worker:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.seconds, self.peak, self.failure = [], 0, None
        self.step()  # warms up; for truetune it includes the comparison with the loop
        self.seconds.clear()

    def step(self):
        if self.failure:
            return
        try:
            self.connection.send(True)
            answer = self.connection.recv()
        except (EOFError, OSError):
            answer = "the process died"
        if isinstance(answer, str):
            self.failure = answer
        else:
            self.seconds.append(answer[0])
            self.peak = answer[1]

    def stop(self):
        self.process.terminate()
        self.process.join()


def compare(model, tuning, options):
    workers = {way: Worker(way, model, tuning, options) for way in options.ways}
    for _ in range(options.rounds):
        for worker in workers.values():
            worker.step()
    reference = workers[options.ways[0]].seconds
    for way, worker in workers.items():
        worker.stop()
        if worker.failure:
            cells = f"fails: {worker.failure} | | "
        else:
            ratio = statistics.median(a / b for a, b in zip(worker.seconds, reference, strict=True))
            cells = (
                f"{statistics.median(worker.seconds):.2f} | {ratio:.2f} | {worker.peak / GIB:.2f}"
            )
        print(f"| {model.split('/')[-1]} | {tuning} | {way} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--models", nargs="+", default=["distilbert/distilgpt2", "google-t5/t5-small"]
    )
    parser.add_argument("--tunings", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument(
        "--ways", nargs="+", default=list(WAYS), choices=WAYS, help="ratios are to the first"
    )
    parser.add_argument("--micro_batches", type=int, default=2)
    parser.add_argument("--examples", type=int, default=16, help="in a micro-batch")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory_cap_gib", type=float, default=12)
    options = parser.parse_args()
    print("| model | trained | way | seconds | ratio | peak GiB |\n" + "| --- " * 6 + "|")
    for model in options.models:
        for tuning in options.tunings:
            compare(model, tuning, options)


if __name__ == "__main__":
    main()
