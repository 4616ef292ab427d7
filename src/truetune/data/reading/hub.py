"""What is left to the `datasets` library: names on the Hub, and a data set card's configs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truetune.data.reading.records import Record
from truetune.errors import InputError

_CONFIGS = re.compile(rb"---\s*\n(?:(?!---).*\n)*?configs:")


def load(name: str, config: str | None) -> Any:
    """The data set's splits, by name."""
    import datasets

    try:
        return datasets.load_dataset(name, config)
    except Exception as error:  # the library, the Hub's client and the network have their own
        raise InputError(
            f"{name} does not exist here, and cannot be loaded from the Hub ({_cause(error)}). "
            "Check the path, or the name and --dataset_config_name."
        ) from error


def require_declared_columns(dataset: Any, name: str) -> None:
    """Refuses CSV, JSON and text, whose columns and types `datasets` infers from the records."""
    if dataset.info.builder_name not in ("parquet", "arrow"):
        raise InputError(
            f"{name} is not stored as Parquet, so the datasets library would let one record change "
            f"how the others are read. For a private run, download it with `hf download {name} "
            "--repo-type dataset --local-dir DATA`, and pass --data_path DATA."
        )


def dataset_records(dataset: Any, source: str) -> Iterator[Record]:
    from truetune.data.reading.arrow import batch_records

    batches = dataset.with_format("arrow").iter(1000)
    return batch_records(dataset.features.arrow_schema, batches, source)


def declares_configs(folder: Path) -> bool:
    try:
        return bool(_CONFIGS.match((folder / "README.md").read_bytes()))
    except OSError:
        return False


def declared_files(folder: Path, config: str | None) -> dict[str, list[Path]]:
    """Only found here: the library's own CSV reader would make 7 of "007", and nothing of "NA"."""
    import datasets

    try:
        splits = datasets.load_dataset_builder(str(folder.resolve()), config).config.data_files
    except Exception as error:
        raise InputError(
            f"{folder} cannot be read as its README.md describes it ({_cause(error)}). "
            "Check --dataset_config_name."
        ) from error
    return {str(split): list(map(Path, files)) for split, files in splits.items()}


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
