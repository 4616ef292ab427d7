"""Finds images that lie in a folder for each class, on disk or in an archive.

An image's label and split follow from its own path. A tree that could be read in two ways is
refused, so that one added file cannot change how the others are read.
"""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from truetune.data.reading.records import ImageFile
from truetune.errors import InputError

MAX_ARCHIVED_BYTES = 2 << 30

_IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGES)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVES)


def label_of_image(image: ImageFile) -> str:
    return PurePosixPath(image.name).parent.name


def archived_images(
    path: Path, is_data: Callable[[str], bool]
) -> tuple[list[ImageFile], list[Path]]:
    """Returns the images, whose files are held in memory, and the files that are not images."""
    images, others, total = {}, [], 0
    try:
        for written, size, file in _members(path):
            name = PurePosixPath(written.lstrip("/"))
            if not all(map(is_data, name.parts)):
                continue
            if not is_image(name.name):
                others.append(path / name)
                continue
            if file is None:
                raise InputError(f"{path / name} is a link. Unpack {path}, and name the folder.")
            if (total := total + size) > MAX_ARCHIVED_BYTES:
                raise InputError(
                    f"{path} holds over 2 GiB of images. Unpack it, and name the folder."
                )
            images[name.parts] = ImageFile(str(name), path / name, file.read())
    except InputError:
        raise
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
    ) as error:
        cause = " ".join(str(error).split())[:100]
        raise InputError(f"{path} cannot be read as an archive ({cause}). Copy it again.") from None
    return [images[parts] for parts in sorted(images)], others


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yields the name, size and content of all but folders. Nothing is written to disk."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as file:
                        yield entry.filename, entry.file_size, file
        return
    with tarfile.open(path) as tarred:
        for member in tarred:
            if not member.isdir():
                yield (
                    member.name,
                    member.size,
                    tarred.extractfile(member) if member.isfile() else None,
                )


def image_splits(
    images: Sequence[ImageFile], words: Mapping[str, str]
) -> dict[str, list[ImageFile]]:
    """Groups the images by the folder above their class folders, if it has a name such as train."""
    splits: dict[str, list[ImageFile]] = {}
    unclear = []
    for image in images:
        if split := words.get(PurePosixPath(image.name).parent.parent.name.lower()):
            splits.setdefault(split, []).append(image)
        else:
            unclear.append(image)
    if splits and unclear:
        raise InputError(
            f"{unclear[0].path} is not in a class folder of a split, as "
            f"{next(iter(splits.values()))[0].path} is. Move it, or name one split's folder."
        )
    return splits


def require_class_folders(images: Sequence[ImageFile]) -> None:
    """A folder inside a class folder would be taken for a class."""
    root = PurePosixPath(images[0].name).parent.parent
    for image in images:
        if not label_of_image(image):
            raise InputError(
                f"{image.path} is in no class folder. Put each image in a folder that is named "
                "after its class, or give a table of paths and labels."
            )
        if PurePosixPath(image.name).parent.parent != root:
            raise InputError(
                f"{image.path} and {images[0].path} are not in class folders that lie side by "
                "side. Move one of them, or give a table of paths and labels."
            )
