"""The length and size of a media file, as decoding would find them, at the least cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import IO, Any, NamedTuple

from PIL import Image

from feedline.errors import DataError
from feedline.formats.media import images, masks


class Facts(NamedTuple):
    """Each is 0 where it does not apply."""

    duration: float = 0.0
    height: int = 0
    width: int = 0


def read(stream: IO[bytes], kind: str | None) -> Facts:
    """With no `kind`, the content decides."""
    if kind:
        return _READERS[kind](stream)
    errors = []
    for reader in (_image, _video, _audio):
        try:
            return reader(stream)
        except DataError as error:
            errors.append(error)
        except ImportError as error:
            errors.append(DataError(f'{error}: pip install "feedline[audio]"', transient=True))
    passing = any(error.transient for error in errors)
    causes = "; ".join(dict.fromkeys(map(str, errors)))
    raise DataError(f"it is no image, video or audio that can be read: {causes}", transient=passing)


def of_value(value: Any, kind: str | None) -> Facts:
    """Measure what is decoded already: pixels, or `{array, sampling_rate}`."""
    if isinstance(value, dict) and "array" in value:
        from feedline.formats.media import audio

        sound = audio.from_array(value, audio.Wanted(mono=False))
        return Facts(len(sound.samples) / sound.rate)
    if kind == "mask" and not isinstance(value, Image.Image):
        return Facts(0.0, *masks.from_array(value).shape[:2])
    return Facts(0.0, *images.using(value, lambda image, _: image.size[::-1]))


def _image(stream: IO[bytes]) -> Facts:
    return Facts(0.0, *images.size_of(stream))


def _audio(stream: IO[bytes]) -> Facts:
    from feedline.formats.media import audio

    return Facts(audio.seconds(stream)[0])


def _video(stream: IO[bytes]) -> Facts:
    from feedline.formats.media import video

    seconds, size = video.describe(stream)
    return Facts(seconds, *size)


_READERS: dict[str, Callable[[IO[bytes]], Facts]] = {
    "image": _image,
    "mask": _image,
    "audio": _audio,
    "video": _video,
}
