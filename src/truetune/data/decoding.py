"""From a file's bytes to text, whatever its compression, encoding and line endings."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from truetune.data.records import MAX_RECORD_CHARACTERS, too_long
from truetune.errors import InputError

_READ_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected Office file",
    b"PAR1\x15": "a gzipped Parquet file",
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
_FENCE_OPENS, _FENCE_CLOSES = re.compile(r"```\w*(?=\n)"), re.compile(r"(?<=\n)```\s*\Z")
_HELD_BACK = 256  # characters, so that the end of a file is seen in one piece
_MAX_BLANK_CHARACTERS = 4 * MAX_RECORD_CHARACTERS


def text_pieces(path: Path, unfenced: bool = True) -> Iterator[str]:
    """The file's text, a piece at a time, with "\\n" for every line ending and no byte-order mark.

    Data pasted from a chat or a Markdown page comes in a code fence, which `unfenced` takes off.
    """
    pieces = _decoded(path)
    held = next(pieces, "").lstrip("\ufeff")
    if fence := unfenced and _FENCE_OPENS.match(held):
        held = held[fence.end() :]
    for piece in chain([""], pieces):
        text = (held + piece).replace("\n\ufeff", "\n")  # joined files have a mark each
        held = text[-_HELD_BACK:]
        yield text[:-_HELD_BACK]
    held = held.removesuffix("\x1a")  # old DOS tools end a file with Ctrl-Z
    yield _FENCE_CLOSES.sub("", held) if fence else held


def text_lines(path: Path, unfenced: bool = True) -> Iterator[str]:
    """Each line with its ending. One that never ends is refused before it fills the memory."""
    rest, count = "", 0
    for piece in text_pieces(path, unfenced):
        *lines, rest = (rest + piece).split("\n")
        for line in lines:
            count += 1
            if len(line) > MAX_RECORD_CHARACTERS:
                raise too_long(f"{path}, line {count}")
            yield line + "\n"
        if len(rest) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {count + 1}")
    if rest:
        yield rest


def _decoded(path: Path) -> Iterator[str]:
    chunks = _chunks(path)
    first = next(chunks, b"")
    for magic, what in _OTHER_FORMATS.items():
        if first.startswith(magic):
            raise InputError(f"{path} is {what}. Save the data as CSV, JSON, Parquet or .xlsx.")
    newlines, line, blank = io.IncrementalNewlineDecoder(None, translate=True), 1, 0
    try:
        for raw in _characters(chain([first], chunks), _evident_encoding(first)):
            text = newlines.decode(raw)
            if (position := text.find("\0")) >= 0:
                line += text.count("\n", 0, position)
                raise InputError(
                    f"{path}, line {line}: there is a zero byte, so the file is binary or damaged. "
                    "Save it again as UTF-8 text."
                )
            blank = blank + len(text) if text.isspace() else 0
            if blank > _MAX_BLANK_CHARACTERS:
                raise InputError(f"{path}, line {line}: millions of lines are empty. Remove them.")
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise InputError(
            f"{path}, line {line}: the text is not valid {error.encoding.upper()}, and its "
            "encoding cannot be told for sure. Save the file as UTF-8."
        ) from None
    yield newlines.decode("", final=True)


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := source.read(_READ_BYTES):
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _characters(chunks: Iterable[bytes], evident: str | None) -> Iterator[str]:
    """UTF-8 and Windows-1252 agree on ASCII, so the first other character decides between them."""
    decoder = codecs.getincrementaldecoder(evident or "utf-8")()
    decided, rest = evident is not None, chain(chunks, [b""])
    for chunk in rest:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if decided:
                raise
            yield from _windows_1252(chain([error.object], rest))
            return
        decided = decided or not text.isascii()
        yield text


def _windows_1252(chunks: Iterable[bytes]) -> Iterator[str]:
    """Refuses damaged UTF-8, whose sound characters this code page would silently garble."""
    edge = b""
    for chunk in chunks:
        seen, text = edge + chunk, chunk.decode("cp1252", "replace")
        mixed = not seen.decode("utf-8", "ignore").isascii()
        if mixed or _OTHER_ALPHABET.search(seen) or "\ufffd" in text:
            chunk.decode("utf-8")  # raises with the place, unless this chunk is the sound part
            first = re.search(rb"[\x80-\xff]|\Z", chunk)
            raise UnicodeDecodeError("utf-8", chunk, first.start() if first else 0, 0, "mixed")
        edge = seen[-4:]
        yield text


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # A header or a bracket is ASCII, which in UTF-16 has a zero for every other byte.
    zeros = [byte == 0 for byte in data[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else None
