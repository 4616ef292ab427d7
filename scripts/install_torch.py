"""Install the tested torch: the default build beside a GPU, else the far smaller CPU build."""

import importlib.util
import shutil
import subprocess
import sys

VERSION = "2.13.0"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def pip_install(*arguments: str, quiet: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", *arguments]
    return subprocess.run(command, capture_output=quiet, check=False).returncode == 0


def install_cpu_build() -> bool:
    """From wherever pip is set up to look, else from PyTorch's own index."""
    cpu_build = f"torch=={VERSION}+cpu"
    return pip_install(cpu_build, quiet=True) or pip_install(cpu_build, "--index-url", CPU_INDEX)


def main() -> int:
    if importlib.util.find_spec("torch"):
        return 0
    # Only on Linux is the default build a CUDA build.
    if sys.platform == "linux" and not shutil.which("nvidia-smi") and install_cpu_build():
        return 0
    return 0 if pip_install(f"torch=={VERSION}") else 1


if __name__ == "__main__":
    sys.exit(main())
