"""From what the user names (a file, a folder, a pattern or a data set) to files of records."""

import difflib
import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.data.reading import hub
from truetune.data.reading.columns import Columns
from truetune.data.reading.readers import BINARY_FORMATS, ReadOptions, format_by_name, read_records
from truetune.data.reading.records import Record, quoted
from truetune.data.reading.workbooks import check_readable
from truetune.errors import InputError

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_NOT_DATA = re.compile(
    r"\..*|~\$.*|(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|__MACOSX|__pycache__"
    r"|_(success|(common_)?metadata|delta_log|temporary|(started|committed)_\d+)",  # of Spark
    re.IGNORECASE,
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    """Records as the user names them."""

    path: Path
    held_out: bool = False  # decides which split is taken when none is named
    split: str | None = None
    config: str | None = None
    sheet: str | None = None
    sample_by: str | None = None
    encoding: str | None = None
    labels: tuple[str, ...] = ()  # those that the user declares
    is_private: bool = False

    @property
    def split_flag(self) -> str:
        return "--dataset_test_split" if self.held_out else "--dataset_train_split"


@dataclass(frozen=True)
class DataFiles:
    """The files that a source stands for, in the order in which they are read."""

    source: Source
    name: str
    files: tuple[Path, ...]
    dataset: Any = None  # of `datasets`, which then reads the files
    left_out: tuple[Path, ...] = ()  # of a folder, being in no format that is read

    @property
    def one_record(self) -> str:
        """What one record is, in words that hold nothing of the files but their format."""
        sample_by = self.source.sample_by or ("line" if self.format == "text" else None)
        if sample_by == "document":
            return "one text file"
        if sample_by:
            return f"one {sample_by} of a text file"
        return "one JSON object" if self.format == "JSON" else "one row of a table"

    @property
    def format(self) -> str | None:
        """The format that all the files have."""
        return "Arrow" if self.dataset is not None else format_by_name(self.files[0])

    def records(self, flags: Columns, notes: list[str]) -> Iterator[Record]:
        if self.dataset is not None:
            yield from hub.dataset_records(self.dataset, self.name)
            return
        how = self.source
        options = ReadOptions(flags, how.sheet, how.sample_by, how.encoding, how.is_private)
        for file in self.files:
            yield from read_records(file, options, notes)


def check_encoding_is_used(sources: Sequence[DataFiles]) -> None:
    if sources[0].source.encoding and all(each.format in BINARY_FORMATS for each in sources):
        raise InputError(f"{sources[0].name} is not read as text. Remove --encoding.")


def find(source: Source) -> DataFiles:
    path = source.path
    if os.path.isdir(path):
        return _in_folder(source)
    if os.path.isfile(path):
        return _whole(source, [path])
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, and is read twice. Save it as a file.")
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        files = [each for each in matches if each.is_file() and not _NOT_DATA.fullmatch(each.name)]
        return _whole(source, files)
    # A bare word is not looked up: a mistyped folder must not become a stranger's data set.
    if _HUB_NAME.fullmatch(path.as_posix()) and not (format_by_name(path) or path.parent.exists()):
        return from_hub(source)
    raise _missing(path)


def from_hub(source: Source) -> DataFiles:
    if source.sheet or source.sample_by:
        raise InputError(f"{source.path} is not a file. Remove --sheet_name and --sample_by.")
    splits = hub.load(source.path.as_posix(), source.config)
    split = _chosen_split(source, list(splits))
    if source.is_private:
        hub.require_declared_columns(splits[split], source.path.as_posix())
    files = tuple(Path(each["filename"]) for each in splits[split].cache_files)
    return DataFiles(source, f"{source.path} (Hub, split {split})", files, splits[split])


def _missing(path: Path) -> InputError:
    near: list[str] = []
    with suppress(OSError):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)
    hint = f"Did you mean {path.with_name(near[0])}?" if near else "Check the path."
    if not near and len(path.parts) == 1 and not path.suffix:
        hint = "Check the path; a data set on the Hub is named as owner/name."
    return InputError(f"{path} does not exist. {hint}")


def _in_folder(source: Source) -> DataFiles:
    folder = source.path
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        return _whole(source, _saved_files(folder))
    left_out: list[Path] = []
    if (index := folder / "dataset_dict.json").is_file():
        _refuse_config(source)
        splits = {name: _saved_files(folder / name) for name in _listed(index, "splits")}
    elif hub.declares_configs(folder):
        splits = hub.declared_files(folder, source.config)
    else:
        _refuse_config(source)
        files = list(_walk(folder))
        left_out = [file for file in files if not format_by_name(file)]
        files = [file for file in files if format_by_name(file)]
        if not (splits := _named_splits(folder, files)):
            return _whole(source, files, left_out)
    split = _chosen_split(source, list(splits))
    return _checked(source, f"{folder} (split {split})", splits[split], left_out)


def _walk(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        if not _NOT_DATA.fullmatch(entry.name):
            yield from _walk(entry) if entry.is_dir() else [entry]


def _named_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """By words such as train and test in the files' paths. Empty if no path has one."""
    splits: dict[str, list[Path]] = {}
    unclear = []
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(folder)).lower())
        named = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(named) == 1:
            splits.setdefault(named.pop(), []).append(file)
        else:
            unclear.append(file)
    if splits and unclear:
        raise InputError(
            f"{unclear[0]} belongs to no one split, though {next(iter(splits.values()))[0]} does. "
            "Move it, or name the files with a quoted pattern such as 'folder/*.csv'."
        )
    return splits


def _chosen_split(source: Source, splits: list[str]) -> str:
    usual = ("validation", "test") if source.held_out else ("train",)
    wanted = [source.split, _SPLIT_WORDS.get(source.split)] if source.split else usual
    if chosen := next((name for name in wanted if name in splits), None):
        return chosen
    raise InputError(
        f"{source.path} has no split {quoted(source.split or usual[0])}. "
        f"Pass one of {', '.join(map(quoted, splits))} as {source.split_flag}."
    )


def _saved_files(folder: Path) -> list[Path]:
    """Those of `save_to_disk`, in its order. The folder may hold files of `map` as well."""
    return [folder / name for name in _listed(folder / "state.json", "_data_files", "filename")]


def _listed(index: Path, field: str, member: str | None = None) -> list[str]:
    try:
        entries = json.loads(index.read_bytes())[field]
        return [str(each[member] if member else each) for each in entries]
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{index} is missing or damaged. Run save_to_disk again.") from None


def _refuse_config(source: Source) -> None:
    if source.config:
        raise InputError(f"{source.path} has no configurations. Remove --dataset_config_name.")


def _whole(source: Source, files: list[Path], left_out: Iterable[Path] = ()) -> DataFiles:
    _refuse_config(source)
    if source.split not in (None, None if source.held_out else "train"):
        raise InputError(f"{source.path} has no splits. Remove {source.split_flag}.")
    return _checked(source, str(source.path), files, left_out)


def _checked(source: Source, name: str, files: list[Path], left_out: Iterable[Path]) -> DataFiles:
    """A record that is read twice has less privacy than is stated."""
    if not files:
        raise InputError(f"{name} holds no CSV, JSON, Parquet, Excel or text file. Check the path.")
    if len(formats := {format_by_name(file): file for file in files}) > 1:
        first, second, *_ = formats.values()
        raise InputError(
            f"{first} and {second} are in different formats, and may hold the same records. "
            "Name the files with a quoted pattern such as 'folder/*.csv'."
        )
    if "Excel" in formats:
        check_readable(files[0])  # now, as held-out records are read after all the others
    distinct = {os.path.realpath(file): file for file in files}
    name += f" ({len(distinct):,} files)" if len(distinct) > 1 else ""
    return DataFiles(source, name, tuple(distinct.values()), left_out=tuple(left_out))
