"""Install truetune in each way, beside the oldest libraries that it allows, and train with it.

    python scripts/check_installs.py [--keep FOLDER]

It takes the committed code, and runs in an empty folder with a new virtual environment.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests" / "promises" / "format_1"
TRAIN = "train --model_name model --data_path records.jsonl --output_dir out --max_steps 2 "
TRAIN += "--target_epsilon 8 --overwrite_output_dir"
NEEDS_EXTRA = {
    "4bit": f"{TRAIN} --use_peft --load_in_4bit",
    "excel": f"{TRAIN} --data_path records.xlsx",
    "metrics": "evaluate out --data_path pairs.csv --metrics bleu rouge --max_new_tokens 2",
}


def oldest(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


def check(folder):
    def run(program, *arguments, status=0):
        command = [folder / "venv" / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode != status:
            sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout + done.stderr

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    shutil.rmtree(folder / "source", ignore_errors=True)
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "source"], check=True)
    shutil.copytree(STORED / "model", folder / "model", dirs_exist_ok=True)
    shutil.copy(STORED / "records.jsonl", folder)
    (folder / "pairs.csv").write_text("prompt,completion\nw1 w2,w3\nw4,w5 w6\n")
    run("python", ROOT / "scripts" / "install_torch.py")
    run("pip", "install", "--no-compile", "build", *oldest(project["dependencies"]))
    run("python", "-m", "build", "--outdir", "dist", "source")
    for package in (*sorted((folder / "dist").iterdir()), f"git+{(folder / 'source').as_uri()}"):
        run("pip", "uninstall", "--yes", "truetune")
        run("pip", "install", package)
        run("truetune", *TRAIN.split())
        epsilon = json.loads((folder / "out" / "privacy.json").read_text())["epsilon"]
        print(f"{package}: trained to epsilon {epsilon:.3f}", flush=True)
    run("truetune", *TRAIN.split(), "--use_peft", "--fsdp", "--num_processes", "2")
    run("truetune", "generate", "out", "--prompt", "w1")

    workbook = "import openpyxl; b = openpyxl.Workbook(); [b.active.append([t]) for t in "
    workbook += "('text', 'w1 w2', 'w3 w4')]; b.save('records.xlsx')"
    subprocess.run([sys.executable, "-c", workbook], cwd=folder, check=True)
    for extra, command in NEEDS_EXTRA.items():
        said = run("truetune", *command.split(), status=2)
        if "pip install" not in said or "truetune[" in said:
            sys.exit(f"Without the {extra} extra, the message does not name its library:\n{said}")
        run("pip", "install", "--no-compile", *oldest(project["optional-dependencies"][extra]))
        run("truetune", *command.split())
        print(f"{extra}: named when it is missing, and works at its oldest", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave it")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (parser.parse_args().keep or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        check(folder)


if __name__ == "__main__":
    main()
