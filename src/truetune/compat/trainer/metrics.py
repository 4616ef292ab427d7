"""Metrics under the names, and in the files, that transformers gives them."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truetune.storage import write_atomically


def prefixed(prefix: str, scores: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in scores.items()}


def speed_since(began: float, samples: int, steps: int) -> dict[str, float]:
    seconds = time.perf_counter() - began
    return {
        "runtime": seconds,
        "samples_per_second": samples / seconds,
        "steps_per_second": steps / seconds,
    }


def write_metrics(folder: Path, split: str, metrics: Mapping[str, Any], combined: bool) -> None:
    """If `combined`, they are also added to those that `all_results.json` holds."""
    for name in (split, "all") if combined else (split,):
        path = folder / f"{name}_results.json"
        old = json.loads(path.read_bytes()) if name == "all" and path.exists() else {}
        write_atomically(path, json.dumps(old | dict(metrics), indent=2, sort_keys=True))
