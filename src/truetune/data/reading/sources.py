"""Finds the files behind what the user names: a file, a folder, a pattern or a Hub data set."""

import difflib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from truetune.data.reading.class_folders import (
    archived_images,
    image_splits,
    is_archive,
    is_image,
    label_of_image,
    require_class_folders,
)
from truetune.data.reading.columns import Columns
from truetune.data.reading.readers import BINARY_FORMATS, ReadOptions, format_by_name, read_records
from truetune.data.reading.records import ImageFile, Record, column_key, quoted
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
_SAVE_TO_DISK_INDEXES = (("state.json", "dataset_info.json"), ("dataset_dict.json",))
_CARD_WITH_CONFIGS = re.compile(rb"---\s*\n(?:(?!---).*\n)*?configs:")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source(ReadOptions):
    """Records as the user names them."""

    path: Path
    held_out: bool = False  # decides which split is taken when none is named
    split: str | None = None
    config: str | None = None
    labels: tuple[str, ...] = ()  # those that the user declares
    holds_images: bool = False  # as the task or the model says
    is_unlabelled: bool = False  # Its images then need no class folders.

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
    images: tuple[ImageFile, ...] = ()  # in class folders, which then stand for a table

    @property
    def one_record(self) -> str:
        """What one record is, in words that hold nothing of the files but their format."""
        if self.images:
            return "one image"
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
        if self.images:
            yield from self._image_records(flags)
        elif self.dataset is None:
            for file in self.files:
                records = read_records(file, flags, self.source, notes)
                if self.source.holds_images:
                    records = map(partial(replace, folder=file.parent), records)
                yield from records
        else:
            from truetune.data.reading.arrow import batch_records

            batches = self.dataset.with_format("arrow").iter(1000)
            yield from batch_records(self.dataset.features.arrow_schema, batches, self.name)

    def _image_records(self, flags: Columns) -> Iterator[Record]:
        """Held-out folders answer to the column names of the table that is trained on."""
        if flags.user_column:
            raise InputError(
                f"{self.name} holds class folders, which name no users. For --user_column, give a "
                "table of paths, labels and users."
            )
        named = flags if self.source.held_out else Columns()
        image, label = named.text_column or "image", named.label_column or "label"
        for each in self.images:
            fields: dict[str, Any] = {column_key(image): each}
            if not self.source.is_unlabelled:
                fields[column_key(label)] = label_of_image(each)
            yield Record(fields, each.shown)


def check_encoding_is_used(sources: Sequence[DataFiles]) -> None:
    if sources[0].source.encoding and all(e.images or e.format in BINARY_FORMATS for e in sources):
        raise InputError(f"{sources[0].name} is not read as text. Remove --encoding.")


def find(source: Source) -> DataFiles:
    path = source.path
    if os.path.isdir(path):
        return _in_folder(source)
    takes_loose_images = source.holds_images and source.is_unlabelled
    if os.path.isfile(path):
        if takes_loose_images and is_image(path.name):
            return _class_folders(source, [ImageFile(path.as_posix(), path)], [])
        if source.holds_images and is_archive(path):
            return _class_folders(source, *archived_images(path, _is_data))
        return _whole(source, [path])
    if os.path.exists(path):
        raise InputError(f"{path} is a pipe or a device, and is read twice. Save it as a file.")
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        files = [each for each in matches if each.is_file() and not _NOT_DATA.fullmatch(each.name)]
        if takes_loose_images and all(is_image(file.name) for file in files):
            return _class_folders(source, [ImageFile(each.as_posix(), each) for each in files], [])
        return _whole(source, files)
    # A bare word is not looked up: a mistyped folder must not become a stranger's data set.
    if _HUB_NAME.fullmatch(path.as_posix()) and not (format_by_name(path) or path.parent.exists()):
        return from_hub(source)
    raise _missing(path)


def from_hub(source: Source) -> DataFiles:
    if source.sheet or source.sample_by:
        raise InputError(f"{source.path} is not a file. Remove --sheet_name and --sample_by.")
    name = source.path.as_posix()
    with _through_datasets(
        f"{name} does not exist here, and cannot be loaded from the Hub",
        "Check the path, or the name and --dataset_config_name.",
    ) as datasets:
        splits = datasets.load_dataset(name, source.config)
    split = _chosen_split(source, list(splits))
    dataset = splits[split]
    # For CSV, JSON and text, `datasets` infers the columns and their types from the records.
    if source.is_private and dataset.info.builder_name not in ("parquet", "arrow"):
        raise InputError(
            f"{name} is not stored as Parquet, so the datasets library would let one record change "
            f"how the others are read. For a private run, download it with `hf download {name} "
            "--repo-type dataset --local-dir DATA`, and pass --data_path DATA."
        )
    return DataFiles(source, f"{source.path} (Hub, split {split})", _files_of(dataset), dataset)


@contextmanager
def _through_datasets(failure: str, remedy: str) -> Iterator[Any]:
    """Gives the `datasets` library, which is slow to import, and explains its errors."""
    import datasets

    try:
        yield datasets
    except Exception as error:  # the library, the Hub's client and the network have their own
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InputError(f"{failure} ({cause}). {remedy}") from error


def _files_of(dataset: Any) -> tuple[Path, ...]:
    return tuple(Path(each["filename"]) for each in dataset.cache_files)


def _missing(path: Path) -> InputError:
    near: list[str] = []
    with suppress(OSError):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)
    hint = f"Did you mean {path.with_name(near[0])}?" if near else "Check the path."
    if not near and len(path.parts) == 1 and not path.suffix:
        hint = "Check the path; a data set on the Hub is named as owner/name."
    return InputError(f"{path} does not exist. {hint}")


def _in_folder(source: Source) -> DataFiles:
    """`datasets` only finds the files. Its reader would turn "007" into 7, and "NA" into null."""
    folder = source.path
    left_out: list[Path] = []
    splits: Mapping[str, Sequence[Path]]
    if any(all((folder / name).is_file() for name in index) for index in _SAVE_TO_DISK_INDEXES):
        _refuse_config(source)
        with _through_datasets(f"{folder} is damaged", "Run save_to_disk again.") as datasets:
            saved = datasets.load_from_disk(folder, keep_in_memory=False)
        if not isinstance(saved, dict):
            return _whole(source, _files_of(saved))
        splits = {name: _files_of(dataset) for name, dataset in saved.items()}
    elif _declares_configs(folder):
        with _through_datasets(
            f"{folder} cannot be read as its README.md describes it", "Check --dataset_config_name."
        ) as datasets:
            config = datasets.load_dataset_builder(str(folder.resolve()), source.config).config
        splits = {str(name): list(map(Path, files)) for name, files in config.data_files.items()}
    else:
        _refuse_config(source)
        files = list(_walk(folder))
        left_out = [file for file in files if not format_by_name(file)]
        if source.holds_images:  # Notes may lie among them, while a table names them.
            paths = [file for file in files if is_image(file.name)]
            files = [file for file in files if format_by_name(file) != "text"]
            left_out = [file for file in left_out if not is_image(file.name)]
            if not any(map(format_by_name, files)):
                images = [ImageFile(each.relative_to(folder).as_posix(), each) for each in paths]
                return _class_folders(source, images, left_out)
        files = [file for file in files if format_by_name(file)]
        if not (splits := _named_splits(folder, files)):
            return _whole(source, files, left_out)
    split = _chosen_split(source, list(splits))
    return _checked(source, f"{folder} (split {split})", splits[split], left_out)


def _class_folders(source: Source, images: list[ImageFile], left_out: list[Path]) -> DataFiles:
    name, path = str(source.path), source.path
    if not images:
        raise InputError(f"{path} holds no image, and no table of paths and labels. Check it.")
    if source.sheet or source.sample_by:
        raise InputError(f"{path} holds images. Remove --sheet_name and --sample_by.")
    _refuse_config(source)
    takes_all = source.is_unlabelled and not source.split
    if splits := {} if takes_all else image_splits(images, _SPLIT_WORDS):
        is_all_held_out = source.held_out and len(splits) == 1 and not source.split
        split = next(iter(splits)) if is_all_held_out else _chosen_split(source, list(splits))
        name, images = f"{name} (split {split})", splits[split]
    else:
        _refuse_split(source)
    if not source.is_unlabelled:
        require_class_folders(images)
    files = (path,) if path.is_file() else tuple(image.path for image in images)
    return DataFiles(source, name, files, left_out=tuple(left_out), images=tuple(images))


def _is_data(name: str) -> bool:
    return not _NOT_DATA.fullmatch(name)


def _declares_configs(folder: Path) -> bool:
    try:
        return bool(_CARD_WITH_CONFIGS.match((folder / "README.md").read_bytes()))
    except OSError:
        return False


def _walk(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        if not _NOT_DATA.fullmatch(entry.name):
            yield from _walk(entry) if entry.is_dir() else [entry]


def _named_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Groups the files by words such as train and test in their paths, if any path has one.

    `datasets` would silently drop a file that names no split, and repeat one that names two.
    """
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


def _refuse_config(source: Source) -> None:
    if source.config:
        raise InputError(f"{source.path} has no configurations. Remove --dataset_config_name.")


def _refuse_split(source: Source) -> None:
    if source.split not in (None, None if source.held_out else "train"):
        raise InputError(f"{source.path} has no splits. Remove {source.split_flag}.")


def _whole(source: Source, files: Sequence[Path], left_out: Iterable[Path] = ()) -> DataFiles:
    _refuse_config(source)
    _refuse_split(source)
    return _checked(source, str(source.path), files, left_out)


def _checked(
    source: Source, name: str, files: Sequence[Path], left_out: Iterable[Path]
) -> DataFiles:
    """No file is read twice, since its records would then have less privacy than is stated."""
    if not files and any(is_image(file.name) for file in left_out):
        raise InputError(f"{name} holds images. Choose a model that reads them, such as DINOv2.")
    if not files:
        raise InputError(f"{name} holds no CSV, JSON, Parquet, Excel or text file. Check the path.")
    if is_archive(files[0]) and not source.sample_by:
        raise InputError(
            f"{files[0]} is an archive, which is read only for a model of images. Unpack it."
        )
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
