"""Real processes, one for each rank, that run a command as torchrun would have them run it."""

import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.distributed.warm"])
PATIENCE = 180  # seconds; only a hang takes so long


def _be_a_rank(arguments, environment, output, before):
    import torch

    from truetune.cli import main

    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    own_main = before(int(environment["RANK"])) if before else None
    sys.exit((own_main or main)(arguments))


class Crew:
    """`before(rank)` runs first in each process; it must be importable, and may return a `main`."""

    def __init__(self, arguments, count, local_world_size=None, before=None, environment=None):
        self._folder = tempfile.TemporaryDirectory()
        self._output = Path(self._folder.name) / "output"
        self._output.touch()
        shared = {
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(local_world_size or count),
            "TRUETUNE_STORE": f"{self._folder.name}/store",
            "HF_HUB_OFFLINE": "1",
            **(environment or {}),
        }
        self.processes = []
        for rank in range(count):
            given = [str(each) for each in arguments], shared | {"RANK": str(rank)}
            process = _CONTEXT.Process(target=_be_a_rank, args=(*given, self._output, before))
            process.start()
            self.processes.append(process)

    @property
    def said(self):
        return self._output.read_text()

    @property
    def is_running(self):
        return any(process.is_alive() for process in self.processes)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while self.is_running and not condition():
            if time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"The ranks hang:\n{self.said}")
            time.sleep(0.002)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def statuses(self):
        self.wait_until(lambda: False)
        return [process.exitcode for process in self.processes]


def run(arguments, count, **options):
    """Returns what the ranks printed."""
    crew = Crew(arguments, count, **options)
    assert crew.statuses() == [0] * count, crew.said
    return crew.said


def saved_weights(folder):
    """In one vector, under the names that the library gives them once loaded."""
    import torch
    import transformers

    if (adapters := Path(folder) / "adapter_model.safetensors").exists():
        weights = load_file(adapters)
    else:
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        model, report = getattr(transformers, name).from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values()), report
        weights = model.state_dict()
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def assert_same_weights(folder, reference, tolerance=1e-5):
    found, expected = saved_weights(folder), saved_weights(reference)
    assert (found - expected).abs().max() <= tolerance
