"""Turns image files into a model's pixels, each by itself and only when a batch needs it."""

import hashlib
import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from truetune.data.example import VALUES_IN_A_PATCH, TokenizedExample
from truetune.data.reading.records import BadRecordError, ImageFile
from truetune.errors import InputError

# Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_ELONGATED = 200  # A processor scales the shorter side up, which could fill the memory.


class ImageEncoder:
    """Stands where a text model has its tokenizer, and holds the model's image processor."""

    def __init__(self, processor: Any, model: str) -> None:
        self.processor = processor
        mean: Any = getattr(processor, "image_mean", None)
        self._mode = "L" if np.shape(mean) == (1,) else "RGB"
        wide, tall = (self._processed(Image.new("RGB", size)) for size in ((48, 32), (40, 64)))
        if wide.shape != tall.shape:
            raise InputError(
                f"The image processor of {model} gives images of different sizes, which cannot "
                'share a batch. Set "size" to a height and a width in preprocessor_config.json.'
            )
        self.shape: tuple[int, ...] = wide.shape

    @property
    def patches(self) -> int:
        """An image counts as this many tokens when passes are sized."""
        return max(int(np.prod(self.shape)) // VALUES_IN_A_PATCH, 1)

    def save_pretrained(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def loaded(self, example: TokenizedExample) -> TokenizedExample:
        """Gives an `image_example` its pixels."""
        arrays, path = example.arrays, path_of(example)
        try:
            content = ImageFile("", path, arrays["content"].tobytes() or None).read()
        except BadRecordError:
            content = b""
        if hashlib.sha256(content).digest() != arrays["digest"].tobytes():
            raise InputError(f"{path} has changed since it was checked. Restore it, or run again.")
        pixels = self._processed(decoded(content))
        return TokenizedExample({"pixel_values": pixels, "labels": arrays["labels"]}, 1)

    def _processed(self, image: Image.Image) -> NDArray[np.float32]:
        """One at a time, since a processor may pad a batch to its largest image."""
        outputs = self.processor(image.convert(self._mode), return_tensors="np")
        return np.asarray(outputs["pixel_values"][0], np.float32)


def image_example(image: ImageFile, label: int) -> TokenizedExample:
    """Holds where the image is, and its digest. Raises BadRecordError if it cannot be decoded."""
    content = image.read()
    try:
        decoded(content)
    except BadRecordError as fault:
        raise BadRecordError(f"the image {image.shown} {fault}") from None
    held = {
        "path": os.fsencode(image.path.absolute()),
        "content": image.content or b"",
        "digest": hashlib.sha256(content).digest(),
    }
    arrays = {name: np.frombuffer(each, np.uint8) for name, each in held.items()}
    return TokenizedExample({**arrays, "labels": label}, 1)


def path_of(example: TokenizedExample) -> Path:
    return Path(os.fsdecode(example.arrays["path"].tobytes()))


def noise_image(seed: list[int]) -> ImageFile:
    """A small image that depends on no record."""
    pixels, file = np.random.default_rng(seed).integers(256, size=(16, 16, 3)), io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
    return ImageFile("noise.png", Path("noise.png"), file.getvalue())


def decoded(content: bytes) -> Image.Image:
    """The image in RGB, and upright as its EXIF data says. Transparency is dropped."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged EXIF data, and palettes
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=_FORMATS))
            if image.mode.startswith("I;16"):  # Pillow would clip these to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            mode, image = image.mode, image.convert("RGB")
    except Image.DecompressionBombError:
        raise BadRecordError("has too many pixels to decode safely. Scale it down") from None
    except Exception:  # Each of Pillow's decoders has its own.
        raise BadRecordError("is damaged, or in a format that is not read. Replace it") from None
    if mode in ("I", "F"):
        raise BadRecordError("has 32-bit values of no fixed range. Save it with 8 or 16 bits")
    if max(image.size) > _MOST_ELONGATED * min(image.size):
        raise BadRecordError(f"is over {_MOST_ELONGATED} times as long as it is wide. Crop it")
    return image
