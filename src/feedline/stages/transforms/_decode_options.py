"""The options of `decode`, and what follows from them."""

from __future__ import annotations

import importlib
import re
from typing import Annotated, Any, Literal, Self

import pydantic

from feedline.contract import Count, Stage, Transform
from feedline.formats.media.geometry import Recipe, Size

Side = Annotated[Count, pydantic.Field(le=1 << 15)]
Sides = Side | Annotated[list[Side], pydantic.Field(min_length=2, max_length=2)] | None
Range = Annotated[
    list[Annotated[float, pydantic.Field(gt=0)]], pydantic.Field(min_length=2, max_length=2)
]
Names = Annotated[list[str], pydantic.Field(min_length=1)]

# A word of the second table counts only where a name has none of the first: image_mask is an image.
_WORDS = (
    {
        "image": "image images img jpg jpeg png webp gif bmp tif tiff ppm pgm avif",
        "audio": "audio wav flac mp3 ogg opus",
        "json": "json jsn cls",
        "text": "text txt transcript",
        "npy": "npy",
    },
    {"audio": "m4a aac", "mask": "mask masks", "video": "video videos mp4 mkv mov avi"},
)
PICTURES = ("image", "mask", "video")
_EXTRAS = {"audio": "feedline.formats.media.audio", "video": "av"}
_PICTURE = {
    *("resize", "center_crop", "random_resized_crop", "scale", "ratio", "flip"),
    *("channels", "max_pixels", "fit"),
}
_OPTIONS = {
    "image": {*_PICTURE, "masks"},
    "mask": _PICTURE,
    "audio": {"sample_rate", "mono", "offset", "duration"},
    "video": {*_PICTURE, "frames", "fps", "clip", "offset", "duration"},
}
# Made by a call, since Python keeps the option's name for itself.
_As: Any = pydantic.create_model(  # type: ignore[call-overload]
    "_As",
    __base__=Transform.Config,
    **{
        "as": (
            Literal["image", "mask", "audio", "video", "json", "text", "npy"] | None,
            pydantic.Field(None, description="What it holds. Default: as its name says."),
        )
    },
)


def need_extra(stage: Stage, kind: str) -> None:
    try:
        if kind in _EXTRAS:
            importlib.import_module(_EXTRAS[kind])
    except (ImportError, OSError) as error:
        message, help = f"cannot decode {kind}: {error}", f'pip install "feedline[{kind}]"'
        raise stage.fault("missing-extra", message, help) from error


def kind_named(name: str) -> str | None:
    # The last word decides, as in seg.png and json.gz, unless it says nothing.
    words = re.split(r"[\W_]+", name.lower())[::-1]
    found = (k for table in _WORDS for word in words for k in table if word in table[k].split())
    return next(found, None)


class DecodeConfig(_As):
    field: str | Names = pydantic.Field(
        description="The field with the bytes, or a file's path. Of a list of fields, the first "
        "that is not null."
    )
    to: str | None = pydantic.Field(None, description="The result's name. Default: the same.")
    base: str | None = pydantic.Field(
        None, description="Where paths in the field start. Default: beside the row's file."
    )
    optional: bool = pydantic.Field(
        False, description="Let null stay null. A batch then holds a list."
    )
    masks: list[str] = pydantic.Field(
        [], description="Images: fields to decode as masks, with the image's own crop and flip."
    )
    resize: Sides = pydantic.Field(
        None, description="Images: the shorter side, or [height, width]."
    )
    center_crop: Sides = pydantic.Field(
        None,
        description="Images: the side, or [height, width], to keep after resizing. A smaller "
        "image is padded with black, and a mask with -100.",
    )
    random_resized_crop: Sides = pydantic.Field(
        None, description="Images: resize a random part to this side, or [height, width]."
    )
    fit: Literal["shape"] | None = pydantic.Field(
        None,
        description="Images: resize to cover the sample's shape from measure, and keep the centre.",
    )
    scale: Range = pydantic.Field(
        [0.08, 1.0], description="The least and greatest share of the area in that part."
    )
    ratio: Range = pydantic.Field(
        [3 / 4, 4 / 3], description="The least and greatest width / height of that part."
    )
    flip: bool | Annotated[float, pydantic.Field(ge=0, le=1)] = pydantic.Field(
        False, description="Images: the chance of a left-right flip; true is 0.5."
    )
    channels: Literal[1, 3, 4] = pydantic.Field(
        3, description="Images: grey, RGB or RGBA. A mask has one, unless this is set."
    )
    max_pixels: Count = pydantic.Field(
        1 << 27, le=178_000_000, description="Images: a larger one is a bad sample."
    )
    frames: Count = pydantic.Field(
        16,
        le=4096,
        description="Video: how many frames a clip has. A short video repeats its last frame, and "
        "FIELD_length counts the real ones.",
    )
    fps: float | None = pydantic.Field(
        None,
        gt=0,
        le=1000,
        description="Video: take the frame on screen this many times a second, also at a variable "
        "frame rate. Default: every frame, in turn.",
    )
    clip: Literal["center", "random"] = pydantic.Field(
        "center", description="Video: where the clip is. random is new in each epoch."
    )
    sample_rate: Count | None = pydantic.Field(
        None,
        le=1_000_000,
        description="Audio: resample to this. Default: keep each file's rate, and give it in "
        "FIELD_sample_rate.",
    )
    mono: bool = pydantic.Field(
        True, description="Audio: average the channels. false gives time x channels."
    )
    offset: str | None = pydantic.Field(
        None,
        description="Audio and video: the field with the start in seconds, which must be inside "
        "the file. Default: offset, if any. For whole files, leave it out of the source's fields.",
    )
    duration: str | None = pydantic.Field(
        None,
        description="Audio and video: the field with the length in seconds, which may reach past "
        "the end. Default: duration, for a sample with an offset.",
    )

    @property
    def names(self) -> list[str]:
        return [self.field] if isinstance(self.field, str) else self.field

    @property
    def result(self) -> str:
        return self.to or self.names[0]

    @property
    def kind(self) -> str | None:
        named = set(filter(None, map(kind_named, self.names)))
        return getattr(self, "as") or (named.pop() if len(named) == 1 else None)

    @property
    def chance(self) -> float:
        """The chance of a flip."""
        return 0.5 if self.flip is True else float(self.flip)

    @property
    def size(self) -> Size | None:
        """The height and width of every result, if the options settle them."""
        exact = self.resize if isinstance(self.resize, list) else None
        return _pair(self.center_crop or self.random_resized_crop or exact)

    def recipe(self) -> Recipe:
        one = self.kind == "mask" and "channels" not in self.model_fields_set
        return Recipe(
            channels=1 if one else self.channels,
            max_pixels=self.max_pixels,
            resize=self.resize if isinstance(self.resize, int) else _pair(self.resize),
            center_crop=_pair(self.center_crop),
            random_crop=_pair(self.random_resized_crop),
            scale=(self.scale[0], self.scale[1]),
            ratio=(self.ratio[0], self.ratio[1]),
            flip=self.chance,
            cover=bool(self.fit),
        )

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (kind := self.kind) is None:
            kinds = ", ".join({**_WORDS[0], **_WORDS[1]})
            raise ValueError(f'say what "{self.names[0]}" holds with as: {kinds}')
        for other, options in _OPTIONS.items():
            if odd := (options & self.model_fields_set) - _OPTIONS.get(kind, set()):
                raise ValueError(f"{min(odd)} is for as: {other}, but this is {kind}")
        if isinstance(self.field, list) and not self.to:
            raise ValueError("a list of fields needs to, which names the result")
        if len({*self.masks} - {*self.names, self.result}) < len(self.masks):
            raise ValueError("masks must name other fields than the image's, each once")
        if self.random_resized_crop and (self.resize or self.center_crop):
            raise ValueError("random_resized_crop takes the place of resize and center_crop")
        if self.fit and (self.resize or self.center_crop or self.random_resized_crop):
            raise ValueError("fit takes the place of resize, center_crop and random_resized_crop")
        if {"scale", "ratio"} & self.model_fields_set and not self.random_resized_crop:
            raise ValueError("scale and ratio need random_resized_crop")
        if not self.scale[0] <= self.scale[1] <= 1 or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are [least, greatest], and scale is at most 1")
        return self


def _pair(sides: Any) -> Size | None:
    return (sides, sides) if isinstance(sides, int) else sides and (sides[0], sides[1])
