"""`progress.json`: what a checkpoint holds besides tensors."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.storage import read_versioned, write_atomically

FORMAT_VERSION = 1
_PROGRESS_FILE = "progress.json"


@dataclass(frozen=True)
class CheckpointMeta:
    """The schedule and the position in the data both follow from `step`."""

    step: int
    loss_scale: dict[str, float]
    must_match: dict[str, Any]  # settings that a resumed run may not change
    may_differ: dict[str, Any]
    supervisor: dict[str, Any] = field(default_factory=dict)  # its own state

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointMeta":
        if not (path := checkpoint / _PROGRESS_FILE).is_file():
            raise InputError(
                f"{checkpoint} is not a truetune checkpoint. Name a folder such as "
                "OUTPUT_DIR/run/checkpoint-500, or `latest`."
            )
        stored = read_versioned(path, FORMAT_VERSION)
        kinds = {each.name: dict for each in fields(cls)} | {"step": int}
        for name, kind in kinds.items():
            if type(stored.get(name)) is not kind:
                raise InputError(f'{path}: "{name}" is damaged. Resume from another checkpoint.')
        return cls(**{name: stored[name] for name in kinds})

    def write(self, checkpoint: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(checkpoint / _PROGRESS_FILE, json.dumps(stored, indent=2))
