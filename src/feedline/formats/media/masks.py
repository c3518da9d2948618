"""Decode an image of labels: the integers that it stores, never scaled or blended."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from feedline.data.offsets import Array
from feedline.data.values import as_array
from feedline.errors import DataError
from feedline.formats.media import images
from feedline.formats.media.geometry import TURNS, Recipe, Size

# What PyTorch's losses ignore. Padding with 0 would label it as the first class.
PAD = -100


def decode(value: Any, recipe: Recipe, rng: np.random.Generator | None) -> Array:
    """Return height by width; or channels first, where `recipe` asks for several."""
    labels, _ = _labels(value, recipe, recipe.channels)
    labels = recipe.cut((len(labels), labels.shape[1]), rng).apply(labels, _nearest, PAD)
    return labels.squeeze(0) if recipe.channels == 1 else labels


def beside(value: Any, recipe: Recipe, picture: images.Picture) -> Array:
    """Return the labels of the very pixels that were kept of an image."""
    (labels, turn), whole = _labels(value, recipe, 1), picture.cut.whole
    # A mask with no tag of its own may have been drawn on the image as that is stored.
    if turn == 1 and picture.turn >= 5 and not _fits(labels, whole):
        turned = TURNS[picture.turn](labels)
        labels = turned if _fits(turned, whole) else labels
    if not _fits(labels, whole):
        raise DataError(
            f"a mask of {labels.shape[1]} x {len(labels)} does not fit its image of "
            f"{whole[1]} x {whole[0]}"
        )
    return np.asarray(picture.cut.apply(labels, _nearest, PAD)[0])


def from_array(value: Any) -> Array:
    """Return a mask that is decoded already, with any channels last."""
    try:
        labels = as_array(value)
    except ValueError:
        raise DataError("its rows differ in length, so it is not a mask") from None
    if labels.dtype.kind not in "biuf" or labels.ndim not in (2, 3) or not labels.size:
        raise DataError(f"an array of {labels.dtype} and shape {labels.shape} is not a mask")
    if labels.ndim == 3 and len(labels) in (1, 3, 4):
        return labels.transpose(1, 2, 0)
    if labels.ndim == 3 and labels.shape[2] > 4:
        raise DataError(
            f"an array of shape {labels.shape} is a stack of masks. Give them as a list, or make "
            "one mask of class numbers."
        )
    return labels


def _fits(labels: Array, whole: Size) -> bool:
    """Whether the sides are in the image's proportion, to within a pixel."""
    height, width = labels.shape[:2]
    return bool(abs(height * whole[1] - width * whole[0]) < max(*whole, height, width))


def _nearest(labels: Array, size: Size) -> Array:
    rows, columns = (
        (2 * np.arange(want) + 1) * have // (2 * want)
        for want, have in zip(size, labels.shape, strict=False)
    )
    return np.asarray(labels.take(rows, 0).take(columns, 1), np.int64)


def _labels(value: Any, recipe: Recipe, channels: int) -> tuple[Array, int]:
    """Return the upright values, channels last, and how they were turned."""

    def stored(image: Image.Image, value: Any) -> tuple[Array, int]:
        recipe.check(image.height, image.width)
        top = _stored_top(image, value)
        turn, labels = images.turn_of(image), np.asarray(image)
        if top:
            white = 65535 if image.mode[0] == "I" else 255
            labels = np.rint(labels * (abs(top) / white) if image.mode != "1" else labels * 1.0)
            labels = -top - labels if top < 0 else labels
        # Alpha is no label.
        return labels[..., 0] if image.mode in ("LA", "PA") else labels, turn

    is_image = isinstance(value, bytes | Image.Image)
    labels, turn = images.using(value, stored) if is_image else (from_array(value), 1)
    if labels.dtype.kind == "f" and not ((labels == np.rint(labels)) & (abs(labels) < 2**53)).all():
        raise DataError("it holds fractions, and a mask is made of integers")
    if labels.dtype == np.uint64 and labels.max() >= 2**63:
        raise DataError("it holds labels of 2**63 or more, and a mask is int64. Number them anew.")
    labels = labels.reshape(*labels.shape[:2], -1)
    if labels.shape[2] < channels:
        raise DataError(f"it has {labels.shape[2]} of the {channels} channels that are asked for")
    if channels == 1 and (labels[..., 1:3] != labels[..., :1]).any():
        raise DataError(
            "it is in colour, so a pixel is not one number. Save it with a palette, or decode "
            "it with as: mask and channels: 3."
        )
    labels = labels[..., :channels]
    return TURNS[turn](labels), turn


def _stored_top(image: Any, value: Any) -> int:
    """Return the value that Pillow stretches to white, negative if it also inverts; or 0."""
    if image is value or not getattr(image, "tile", None):
        return 0
    codec, _, _, args = image.tile[0]
    raw = str(args[0] if isinstance(args, tuple) and args else args)
    if raw.startswith(("RGB;16", "RGBA;16", "LA;16")):
        raise DataError("it has several channels of 16 bits. Save it with one.")
    if image.format == "PPM":
        return int(args[-1]) if codec.startswith("ppm") and image.mode != "1" else 0
    if image.mode not in ("1", "L"):
        return 0
    detail = raw.partition(";")[2]
    top = 1 if image.mode == "1" else {"2": 3, "4": 15}.get(detail[:1], 255)
    return -top if "I" in detail else top * (top != 255)
