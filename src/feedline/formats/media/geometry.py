"""Which part of a picture is kept, and at what size. An image, its masks and frames share it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline.data.offsets import Array
from feedline.errors import DataError

Size = tuple[int, int]
"""Height and width."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

TURNS: dict[int, Callable[[Array], Array]] = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels[::-1].swapaxes(0, 1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: pixels[:, ::-1].swapaxes(0, 1),
}
"""By the number of the EXIF orientation. Those from 5 on lie on their side."""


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
    cover: bool = False
    """Whether to resize so as to just cover `center_crop`."""

    def check(self, height: int, width: int) -> None:
        if height * width > self.max_pixels:
            raise DataError(
                f"an image of {width} x {height} has more than max_pixels ({self.max_pixels:,})"
            )

    def cut(self, whole: Size, rng: np.random.Generator | None) -> Cut:
        """Make the random draws for an upright picture of this size."""
        box = _random_box(whole, self, rng) if self.random_crop and rng else None
        size = self.random_crop or _resized(whole, self.resize)
        if self.cover and (shape := self.center_crop):
            scale = max(shape[0] / whole[0], shape[1] / whole[1])
            size = round(whole[0] * scale), round(whole[1] * scale)
        self.check(*size)
        flipped = bool(rng and self.flip and rng.random() < self.flip)
        return Cut(whole, box, size, self.center_crop, flipped)


@dataclass(frozen=True, slots=True)
class Cut:
    """Take `box` of the `whole`, resize it to `size`, keep its `centre`, and flip that."""

    whole: Size
    box: Box | None
    size: Size
    centre: Size | None
    flipped: bool

    @property
    def kept(self) -> Size:
        return self.centre or self.size

    @property
    def margins(self) -> Size:
        """How much of `size` the centre leaves out. Below 0, it adds a border."""
        (height, width), kept = self.size, self.kept
        return height - kept[0], width - kept[1]

    @property
    def corner(self) -> Size:
        """The top and left of the centre, once any border is added."""
        down, across = self.margins
        return max(round(down / 2), 0), max(round(across / 2), 0)

    def boxed(self, pixels: Array) -> Array:
        """Return the box of upright pixels that may be a scaled `whole`."""
        if not (box := self.box):
            return pixels
        down, across = len(pixels) / self.whole[0], pixels.shape[1] / self.whole[1]
        top = min(round(box[1] * down), len(pixels) - 1)
        left = min(round(box[0] * across), pixels.shape[1] - 1)
        return pixels[
            top : max(round(box[3] * down), top + 1), left : max(round(box[2] * across), left + 1)
        ]

    def apply(self, pixels: Array, scale: Callable[[Array, Size], Array], pad: int = 0) -> Array:
        """Return a view, channels first, of all that the cut makes of upright pixels."""
        pixels = scale(self.boxed(pixels), self.size)
        if any(short := [max(-each, 0) for each in self.margins]):
            sides = [*((each // 2, each - each // 2) for each in short), (0, 0)]
            pixels = np.pad(pixels, sides, constant_values=pad)
        (top, left), (height, width) = self.corner, self.kept
        pixels = pixels[top : top + height, left : left + width]
        return (pixels[:, ::-1] if self.flipped else pixels).transpose(2, 0, 1)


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
