"""`progress.json`: what a checkpoint holds besides tensors."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.privacy.census import Census
from truetune.privacy.history import History
from truetune.storage import read_versioned, write_atomically

FORMAT_VERSION = 2
_PROGRESS_FILE = "progress.json"
_TABLES = ("loss_scale", "must_match", "may_differ", "supervisor")


@dataclass(frozen=True)
class CheckpointMeta:
    """The schedule and the position in the data both follow from `step`."""

    step: int
    loss_scale: dict[str, float]
    must_match: dict[str, Any]  # settings that a resumed run may not change
    may_differ: dict[str, Any]
    supervisor: dict[str, Any] = field(default_factory=dict)  # the state of the run's hooks
    census: Census | None = None  # of a private run
    history: History = field(default_factory=History)  # with this run last
    began_in_format_1: bool = False

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointMeta":
        if not (path := checkpoint / _PROGRESS_FILE).is_file():
            raise InputError(
                f"{checkpoint} is not a truetune checkpoint. Name a folder such as "
                "OUTPUT_DIR.run/checkpoint-500, or `latest`."
            )
        stored = read_versioned(path, FORMAT_VERSION)
        kinds = {"step": int} | dict.fromkeys(_TABLES, dict)
        for name, kind in kinds.items():
            if type(stored.get(name)) is not kind:
                raise InputError(f'{path}: "{name}" is damaged. Resume from another checkpoint.')
        if stored["format_version"] == 1:
            stored |= _migrated(stored["must_match"])
        census = stored.get("census") and Census.of(stored["census"], path)
        history = History.of(stored.get("history"), path)
        return cls(
            **{name: stored[name] for name in kinds},
            census=census,
            history=history,
            began_in_format_1=bool(stored.get("began_in_format_1")),
        )

    def write(self, checkpoint: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        stored["history"] = self.history.stored()
        write_atomically(checkpoint / _PROGRESS_FILE, json.dumps(stored, indent=2))


def _migrated(must_match: dict[str, Any]) -> dict[str, Any]:
    """Format 1 took the count and the labels as public, and its stored steps rest on that."""
    count = str(must_match.get("records")).partition(" ")[0]
    census = None
    if must_match.get("privacy") != "off":
        census = asdict(Census(int(count) if count.isdecimal() else 0, count_is_public=True))
    return {"census": census, "history": History().stored(), "began_in_format_1": True}
