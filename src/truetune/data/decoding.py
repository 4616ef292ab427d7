"""From a file's bytes to text, whatever its compression, encoding and line endings."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from truetune.errors import InputError

MAX_FILE_BYTES = 1 << 30

_READ_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"%PDF": "a PDF",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Western text has accents here and there. Runs of high bytes mean another alphabet's code page.
_OTHER_ALPHABET = re.compile(rb"[\x80-\xff]{5}")


def read_text(path: Path) -> str:
    """The file's text, with "\\n" for every line ending and no byte-order mark."""
    data = _read_bytes(path)
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{path} is {what}. Save the data as CSV, JSON or JSON Lines.")
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(
            f"{path}, line {line}: there is a zero byte, so the file is binary or damaged. "
            "Save it again as UTF-8 text."
        )
    # Joining files leaves a mark at the start of each; old DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _read_bytes(path: Path) -> bytearray:
    data = bytearray()
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while piece := source.read(_READ_BYTES):
                data += piece
                if len(data) > MAX_FILE_BYTES:
                    raise InputError(
                        f"{path} holds more than {MAX_FILE_BYTES:,} bytes of text, the most that "
                        "is read into memory. Train on a part of it."
                    )
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a CSV, JSON or JSON Lines file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    return data


def _decode(data: bytearray, path: Path) -> str:
    evident = _evident_encoding(data)
    encoding = evident or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
    if not evident and _is_windows_1252(data):
        return data.decode("cp1252")
    raise InputError(
        f"{path}, line {line}: the text is not valid {encoding.upper()}, and its encoding cannot "
        "be told for sure. Save the file as UTF-8."
    )


def _evident_encoding(data: bytearray) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # A header or a bracket is ASCII, which in UTF-16 has a zero for every other byte.
    zeros = [byte == 0 for byte in data[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else None


def _is_windows_1252(data: bytearray) -> bool:
    """False for damaged UTF-8, whose sound characters this code page would silently garble."""
    if not data.decode("utf-8", "ignore").isascii() or _OTHER_ALPHABET.search(data):
        return False
    return "\ufffd" not in data.decode("cp1252", "replace")
