"""Decode an image, turn it upright, and crop and resize it."""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.data.offsets import Array
from feedline.errors import DataError

Size = tuple[int, int]
"""Height and width."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

# Not all that Pillow knows: for EPS, for one, it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "ICO")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION = 0x0112
_TURNS: dict[int, Callable[[Array], Array]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels[::-1].swapaxes(0, 1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: pixels[:, ::-1].swapaxes(0, 1),
}


@dataclass(frozen=True)
class Recipe:
    channels: int
    max_pixels: int
    resize: int | Size | None
    center_crop: Size | None
    random_crop: Size | None
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: float


def decode(value: Any, recipe: Recipe, rng: np.random.Generator | None) -> Array:
    """Return a view of the pixels as uint8, channels first, from a file's bytes or from pixels."""
    try:
        image = opened(value)
        _check_size(image.height, image.width, recipe)
        turn = _turn(image)
        sideways = turn is not None and turn >= 5
        whole = image.size if sideways else image.size[::-1]
        box = _random_box(whole, recipe, rng) if recipe.random_crop and rng else None
        size = recipe.random_crop or _resized(whole, recipe.resize)
        _check_size(*size, recipe)
        # Averaging CMYK before it is converted would darken the picture.
        if image is not value and image.mode != "CMYK":
            _draft(image, whole, box, size, sideways)
        pixels = _pixels(image, value, recipe.channels)
        if turn:
            pixels = _TURNS[turn](pixels)
        if box:
            down, across = (have / was for have, was in zip(pixels.shape, whole, strict=False))
            pixels = pixels[
                round(box[1] * down) : round(box[3] * down),
                round(box[0] * across) : round(box[2] * across),
            ]
        pixels = _scaled(pixels, size, recipe.channels)
    except UnidentifiedImageError:
        raise DataError(f"it is not an image of a known format; it starts {value[:12]!r}") from None
    except Image.DecompressionBombError:
        raise DataError("the image has more pixels than max_pixels allows") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise DataError(f"the image is damaged: {error}") from error
    if recipe.center_crop:
        pixels = _centre(pixels, recipe.center_crop)
    if rng and recipe.flip and rng.random() < recipe.flip:
        pixels = pixels[:, ::-1]
    return pixels.transpose(2, 0, 1)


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
    pixels = np.asarray(value)
    if pixels.ndim == 3 and len(pixels) in _MODES:
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in _MODES:
        raise DataError(f"an array of {pixels.dtype} and shape {np.shape(value)} is not an image")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _check_size(height: int, width: int, recipe: Recipe) -> None:
    if height * width > recipe.max_pixels:
        raise DataError(
            f"an image of {width} x {height} has more than max_pixels ({recipe.max_pixels:,})"
        )


def _turn(image: Image.Image) -> int | None:
    if image.format == "JPEG" and not image.info.keys() & {"exif", "xmp"}:
        return None
    if image.format == "TIFF":
        # Pillow turns these itself, as it loads them.
        image.load()
    try:
        turn = image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, TypeError):
        return None
    return turn if turn in _TURNS else None


def _resized(whole: Size, resize: int | Size | None) -> Size:
    if not isinstance(resize, int):
        return resize or whole
    return resize * whole[0] // min(whole), resize * whole[1] // min(whole)


def _random_box(whole: Size, recipe: Recipe, rng: np.random.Generator) -> Box:
    """Draw an area and an aspect ratio until they fit; failing that, take the centre."""
    height, width = whole
    (least, most), (narrow, wide) = recipe.scale, recipe.ratio
    for area, aspect, across, down in rng.random((10, 4)).tolist():
        area = height * width * (least + (most - least) * area)
        aspect = narrow * (wide / narrow) ** aspect
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(across * (width - w + 1)), int(down * (height - h + 1))
            return left, top, left + w, top + h
    w, h = min(width, max(round(height * wide), 1)), min(height, max(round(width / narrow), 1))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _draft(image: Image.Image, whole: Size, box: Box | None, size: Size, sideways: bool) -> None:
    """Let the JPEG decoder scale down, as far as leaves at least the pixels that are wanted."""
    used = (box[3] - box[1], box[2] - box[0]) if box else whole
    if used[0] >= 2 * size[0] and used[1] >= 2 * size[1]:
        height, width = (-(-whole[at] * size[at] // used[at]) for at in (0, 1))
        image.draft(None, (height, width) if sideways else (width, height))


def _pixels(image: Any, value: Any, channels: int) -> Array:
    """Return the pixels, channels last. RGB gets a fourth byte, as Pillow and torch both like."""
    plain = image is not value and (image.format, image.mode) == ("JPEG", "RGB")
    if channels == 3 and plain and image.tile:
        # The common case is decoded straight into the array, which spares three copies.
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


@cache
def _torch() -> Any:
    """Return torch where its uint8 resize is vectorised. That one uses only the calling thread."""
    import torch

    return torch if torch.backends.cpu.get_cpu_capability().startswith("AVX") else None


def _scaled(pixels: Array, size: Size, channels: int) -> Array:
    """Resize with bilinear antialiasing."""
    if pixels.shape[:2] == size:
        return pixels[..., :channels]
    if pixels.shape[2] == 4:
        # Copied a pixel at a time, not a byte.
        pixels = np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)
    if channels == 3 and (torch := _torch()):
        given = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
        out = torch.nn.functional.interpolate(given, size, mode="bilinear", antialias=True)
        return out.numpy()[0, :3].transpose(1, 2, 0)  # type: ignore[no-any-return]
    mode = "RGBX" if channels == 3 else _MODES[channels]
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(*size, -1)[..., :channels]


def _centre(pixels: Array, size: Size) -> Array:
    short = [max(want - have, 0) for want, have in zip(size, pixels.shape, strict=False)]
    if any(short):
        pixels = np.pad(pixels, [*((each // 2, each - each // 2) for each in short), (0, 0)])
    top, left = (round((have - want) / 2) for want, have in zip(size, pixels.shape, strict=False))
    return pixels[top : top + size[0], left : left + size[1]]
