"""Decode an image, turn it upright, and crop and resize it."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.data.offsets import Array
from feedline.data.values import as_array
from feedline.errors import DataError
from feedline.formats.media.geometry import TURNS, Cut, Recipe, Size
from feedline.formats.media.metadata import bare_jpeg_size, without_metadata
from feedline.formats.media.stacking import Unscaled

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

T = TypeVar("T")

# Not all that Pillow knows: for EPS, for one, it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WIDTH, _HEIGHT, _ORIENTATION = 0x0100, 0x0101, 0x0112
_MOST_COMPARED = 1 << 26
_DAMAGE = (OSError, SyntaxError, ValueError, IndexError, EOFError, struct.error)


class Picture(NamedTuple):
    pixels: Array | Unscaled
    """A view, as uint8 and channels first, or what a `Stack` makes one of."""
    cut: Cut
    turn: int
    lost: str
    """The range of stored values, if little is left of them in 8 bits."""


def decode(value: Any, recipe: Recipe, rng: np.random.Generator | None) -> Picture:
    """Decode a file's bytes, or take pixels."""
    if found := _bare_jpeg(value, recipe, rng):
        return found

    def picture(image: Image.Image, value: Any) -> Picture:
        recipe.check(image.height, image.width)
        turn = turn_of(image)
        cut = recipe.cut(upright(image, turn), rng)
        # Averaging CMYK before it is converted would darken the picture.
        if image is not value and image.mode != "CMYK" and (least := _least(cut)):
            image.draft(None, least if turn >= 5 else least[::-1])
        pixels = TURNS[turn](_pixels(image, value, recipe.channels))
        lost = _lost(image) if image.mode[0] in "IF" else ""
        return Picture(_kept(pixels, cut, recipe.channels), cut, turn, lost)

    return using(value, picture)


def _bare_jpeg(value: Any, recipe: Recipe, rng: np.random.Generator | None) -> Picture | None:
    """Go round Pillow, which holds the GIL to read a header. With None, `rng` is as it was."""
    size = bare_jpeg_size(value) if simplejpeg and recipe.channels == 3 else None
    if not size or not 0 < size[0] * size[1] <= min(recipe.max_pixels, _MOST_COMPARED):
        return None
    state, cut = rng and rng.bit_generator.state, recipe.cut(size, rng)
    least = _least(cut) or size
    # The decoder scales down by 2, 4 or 8.
    step = 1 << min(size[0] // least[0], size[1] // least[1], 8).bit_length() - 1
    if (pixels := _quickly(value, -(-size[0] // step), -(-size[1] // step))) is not None:
        return Picture(_kept(pixels, cut, 3), cut, 1, "")
    if rng and state:
        rng.bit_generator.state = state
    return None


def using(value: Any, use: Callable[[Image.Image, Any], T]) -> T:
    """Call `use` with the opened image and its value. Any damage is a `DataError`."""
    try:
        try:
            return use(opened(value), value)
        except _DAMAGE:
            # Pillow refuses a whole image for a large colour profile, or for one damaged note.
            if not isinstance(value, bytes) or (bare := _closed(without_metadata(value))) == value:
                raise
            return use(opened(bare), bare)
    except UnidentifiedImageError:
        raise DataError(f"it is not an image of a known format; it starts {value[:12]!r}") from None
    except Image.DecompressionBombError:
        raise DataError("the image has more pixels than max_pixels allows") from None
    except _DAMAGE as error:
        raise DataError(f"the image is damaged: {error}") from None


def _closed(data: bytes) -> bytes:
    """Add the end mark to a JPEG file that lacks nothing else.

    With the mark, the decoder makes up what is missing. So the file is whole only if its pixels
    are the same whatever follows its last byte.
    """
    if not data.startswith(b"\xff\xd8") or data.endswith(b"\xff\xd9"):
        return data
    one, other = (opened(data + fill * 64 + b"\xff\xd9") for fill in (b"\0", b"\xaa"))
    if "progressive" in one.info or one.width * one.height > _MOST_COMPARED:
        return data
    return data + b"\xff\xd9" if one.tobytes() == other.tobytes() else data


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def opened(value: Any) -> Image.Image:
    """Return an image from pixels, or from a file's bytes in a format that is safe to decode."""
    if isinstance(value, bytes):
        return Image.open(io.BytesIO(value), formats=_formats())
    if isinstance(value, Image.Image):
        return value
    pixels = given = as_array(value)
    if pixels.ndim == 3 and len(pixels) in _MODES:
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in _MODES:
        raise DataError(f"an array of {given.dtype} and shape {given.shape} is not an image")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def turn_of(image: Image.Image) -> int:
    if image.format == "JPEG" and not image.info.keys() & {"exif", "xmp"}:
        return 1
    # Pillow turns a TIFF file itself, as it loads it. A PNG file's tag may follow its pixels.
    if image.format in ("TIFF", "PNG"):
        image.load()
    try:
        turn = image.getexif().get(_ORIENTATION)
    except (*_DAMAGE, TypeError):
        return 1
    return turn if turn in TURNS else 1


def size_of(stream: IO[bytes]) -> Size:
    """Return the upright size, from the header where that is enough."""
    with suppress(*_DAMAGE, TypeError, Image.DecompressionBombError):
        stream.seek(0)
        image: Any = Image.open(stream, formats=_formats())
        if image.format == "TIFF":
            size = image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]
            return size if image.tag_v2.get(_ORIENTATION) in range(5, 9) else size[::-1]
        if image.format != "PNG":
            return upright(image, turn_of(image))
        # A PNG file may have its tag after the pixels, but seldom has anything there.
        stream.seek(max(stream.seek(0, io.SEEK_END) - (1 << 15), 0))
        if not re.search(rb"eXIf|Raw profile type exif|XML:com.adobe.xmp", stream.read()):
            turn = Image.Image.getexif(image).get(_ORIENTATION)
            return upright(image, turn if turn in TURNS else 1)
    stream.seek(0)
    return using(stream.read(), lambda image, _: upright(image, turn_of(image)))


def upright(image: Image.Image, turn: int) -> Size:
    return image.size if turn >= 5 else (image.height, image.width)


def _least(cut: Cut) -> Size | None:
    """Return how far the JPEG decoder may scale down, and leave the pixels that are wanted."""
    whole, box, size = cut.whole, cut.box, cut.size
    used = (box[3] - box[1], box[2] - box[0]) if box else whole
    if used[0] < 2 * size[0] or used[1] < 2 * size[1]:
        return None
    return -(-whole[0] * size[0] // used[0]), -(-whole[1] * size[1] // used[1])


def _quickly(data: bytes, height: int, width: int) -> Array | None:
    """Return None for an irregular file. Pillow then decides whether that is damage."""
    # It picks its scale by the size, and under 8 pixels two scales can give the same size.
    if simplejpeg and min(height, width) >= 8:
        pixels = np.empty((height, width, 4), np.uint8)
        least = {"min_height": height, "min_width": width}
        with suppress(ValueError):
            if simplejpeg.decode_jpeg(data, "RGBX", buffer=pixels, **least).shape == pixels.shape:
                return pixels
    return None


def _pixels(image: Any, value: Any, channels: int) -> Array:
    """Return the pixels, channels last. RGB gets a fourth byte, as Pillow and torch both like."""
    plain = image is not value and (image.format, image.mode) == ("JPEG", "RGB")
    if channels == 3 and plain and image.tile:
        # The common case is decoded straight into the array, which spares three copies.
        if (pixels := _quickly(value, image.height, image.width)) is not None:
            return pixels
        pixels = np.empty((image.height, image.width, 4), np.uint8)
        onto = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
        onto.readonly = 0
        onto.frombytes(value, "jpeg", *image.tile[0][3], *image.decoderconfig)
        return pixels
    image = converted(image, _MODES[channels])
    data = bytearray(image.tobytes("raw", "RGBX" if channels == 3 else image.mode))
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these at 255, which leaves most of a 16-bit image white.
        values = np.nan_to_num(np.asarray(image).astype(np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _lost(image: Image.Image) -> str:
    """Describe values that are much smaller or larger than `converted` takes them to be."""
    values = np.nan_to_num(np.asarray(image))
    low, high = values.min(), values.max()
    white = 65535 if image.mode != "F" else 1 if high <= 1 else 255
    # Twelve bits, stored in sixteen, keep 17 of their 4,096 levels.
    dim = image.mode != "F" and 0 < high < 4096
    gone = np.count_nonzero((values != 0) & ((values < white / 510) | (values > white)))
    return f"{low:g} to {high:g}" if dim or 2 * gone > np.count_nonzero(values) else ""


def _kept(pixels: Array, cut: Cut, channels: int) -> Array | Unscaled:
    box = cut.boxed(pixels)
    if channels == 3 and box.shape[:2] != cut.size and min(cut.margins) >= 0:
        return Unscaled(box, cut)
    return cut.apply(pixels, partial(scaled, channels=channels))


def scaled(pixels: Array, size: Size, channels: int) -> Array:
    """Resize with bilinear antialiasing."""
    if pixels.shape[:2] == size:
        return pixels[..., :channels]
    if channels == 3:
        cut = Cut((len(pixels), pixels.shape[1]), None, size, None, False)
        return Unscaled(pixels, cut).array().transpose(1, 2, 0)
    image = Image.frombytes(_MODES[channels], pixels.shape[1::-1], pixels.tobytes())
    image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, -1)
