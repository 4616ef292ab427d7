"""Write the runs of a new stored format, once, when that format is released.

Copy model/, *.jsonl and *.yaml from the last format's folder, and then:

    python -m tests.promises.store tests/promises/format_N

Each run stops after two of four steps. unbroken/ has the weights at which the seeded ones end.
"""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

from tests.promises.programs import OwnLoop, private_trainer
from truetune.cli import main


def train(name, steps, output_dir):
    if name == "trainer":
        trainer = private_trainer(output_dir, steps)
        trainer.train()
        trainer.save_model()
    else:
        flags = ["--max_steps", str(steps), "--output_dir", output_dir]
        assert main(["train", f"{name}.yaml", *flags]) == 0


def make_paths_relative(*files):
    for file in files:
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


def store_seeded(name):
    train(name, 4, f"whole/{name}")
    Path("unbroken").mkdir(exist_ok=True)
    next(Path("whole", name).glob("*.safetensors")).rename(f"unbroken/{name}.safetensors")
    shutil.rmtree("whole")
    train(name, 2, name)
    for path in filter(Path.is_file, Path(name).iterdir()):  # as if it had been killed
        path.unlink()


def store_secret():
    """Its noised count is above the true one, so that the sample rate shows which is used."""
    statement = Path("secret/privacy.json")
    while not statement.exists() or json.loads(statement.read_text())["records"] <= 10:
        for folder in ("secret", "secret.run"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("shared.json").unlink(missing_ok=True)
        train("secret", 2, "secret")
    config = Path("secret/adapter_config.json")
    before = hashlib.sha256(config.read_bytes()).hexdigest()
    make_paths_relative(config, Path("shared.json"))
    after = hashlib.sha256(config.read_bytes()).hexdigest()
    statement.write_text(statement.read_text().replace(before, after))


def store_synthetic():
    assert main(["synthesize", "synthetic.yaml"]) == 0
    shutil.rmtree("synthetic.run")


def store_tuned():
    flags = "--model_name model --data_path preferences.jsonl --use_cpu --use_peft --lora_r 2"
    assert main(f"train {flags} --learning_rate 0.01 --max_steps 4 --output_dir tuned".split()) == 0
    shutil.rmtree("tuned.run")
    make_paths_relative(*Path("tuned").glob("*.json"))


def store():
    for name in ("seeded", "classifier", "trainer", "preference"):
        store_seeded(name)
    store_secret()
    store_synthetic()
    store_tuned()
    train("ordinary", 2, "ordinary")
    loop = OwnLoop()
    loop.train_an_epoch()
    loop.save("engine.pt")
    for path in [*Path().rglob("report.html"), *Path().glob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    store()
