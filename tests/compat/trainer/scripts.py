"""Run the example scripts under truetune, and under the library that they were written for."""

from pathlib import Path
from types import SimpleNamespace

EXAMPLES = Path(__file__).parents[3] / "examples" / "trainer"
WRITTEN_FOR = {"classify": "transformers", "describe": "transformers", "chat": "trl"}


def log_of(script, library, model, train, dev, folder, **more):
    """Only the import is changed."""
    source = (EXAMPLES / f"{script}.py").read_text()
    assert source.count("truetune") == 1
    names = {"__name__": script}
    exec(source.replace("truetune", library), names)
    files = {"model": model, "train": train, "dev": dev, "output_dir": folder}
    options = SimpleNamespace(**{name: str(path) for name, path in files.items()})
    trainer = names["main"](options, logging_steps=1, use_cpu=True, disable_tqdm=True, **more)
    return trainer.state.log_history


def curve(log, name):
    return [entry[name] for entry in log if name in entry]
