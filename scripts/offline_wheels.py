"""Carries what `make gpu-check` needs to a machine with no network.

`download` fills a folder with wheels. `install` unpacks those that this Python lacks into the
folder's `installed`, and leaves the machine's own packages alone.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOT_NEEDED = {"datasets", "pyarrow", "scikit-learn"}
ON_THE_MACHINE = {"torch", "numpy", "scipy"}  # They are too large to carry.
NEED_TORCH = ("peft", "accelerate")  # pip would download torch with them.
TORCH_NEEDS = ("typing-extensions>=4.10", "mpmath<1.4")  # so no wheel is chosen that forbids them


def name_of(requirement: str) -> str:
    return re.split(r"[^\w-]", requirement)[0]


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    listed = [*project["project"]["dependencies"], "accelerate"]
    return [each for each in listed if name_of(each) not in NOT_NEEDED]


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    if subprocess.run([*command, *map(str, arguments)], check=False).returncode:
        sys.exit(
            "pip failed. The machine needs torch, NumPy and SciPy; `make wheels` gets the rest."
        )


def download(folder: Path, python_version: str) -> None:
    wanted = [each for each in requirements() if name_of(each) not in ON_THE_MACHINE]
    options = "--dest", folder, "--only-binary", ":all:", "--python-version", python_version
    pip(
        "download",
        *options,
        *TORCH_NEEDS,
        *(each for each in wanted if name_of(each) not in NEED_TORCH),
    )
    pip(
        "download", *options, "--no-deps", *(each for each in wanted if name_of(each) in NEED_TORCH)
    )
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)  # A saved model names its version.
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in ON_THE_MACHINE:
            wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in folder.glob("*.whl"))
    print(f"{folder} holds {size / 2**20:.0f} MiB of wheels for Python {python_version}.")


def install(folder: Path) -> None:
    shutil.rmtree(target := folder / "installed", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        report, source = Path(scratch) / "report.json", ("--no-index", "--find-links", folder)
        pip("install", "--dry-run", "--report", report, *source, *requirements())
        missing = [
            each["download_info"]["url"] for each in json.loads(report.read_text())["install"]
        ]
    if missing := missing + list(folder.glob("truetune-*.whl")):
        pip("install", "--no-index", "--no-deps", "--no-compile", "--target", target, *missing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["download", "install"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="of the machine with the GPU")
    options = parser.parse_args()
    if options.action == "download":
        download(options.folder, options.python_version)
    else:
        install(options.folder)


if __name__ == "__main__":
    main()
