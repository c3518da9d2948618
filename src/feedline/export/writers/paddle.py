"""The batch files of the first PaddlePaddle: `OUTPUT_batch_000`, lists, labels and a mean image."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from feedline.contract import Stage, register
from feedline.contract.upstream import lookups
from feedline.contract.writer import Part, Receipt, Unfit, Writer, stem
from feedline.data.columns import Table, to_list
from feedline.data.fields import INTEGERS
from feedline.data.offsets import Array, Ints
from feedline.errors import DataError
from feedline.export.settings import IMAGE_SIZE
from feedline.formats.media.images import converted, opened, turn_of
from feedline.stages.sources.image_folder import ImageFolder

_QUALITY = 95
_LONGEST_JPEG_SIDE = 65_500

Piece = tuple[list[bytes], list[int], Array]


@register("paddle")
class Paddle(Writer):
    rows_per_file = 50_000
    names = r".*_batch_\d+|.*\.list|labels\.pkl|batches\.meta"
    keeps = ("image", "label", "images", "labels")
    most_rows = 64
    carries = True

    _classes: dict[str, int]

    def check(self, parts: Mapping[str, Iterable[Part]]) -> None:
        for output in self.outputs.values():
            for name in ("image", "label"):
                self.need(_named(name, output.stream.fields), output)
        maps = [each for name in parts for each in self._maps(self.outputs[name], parts[name])]
        (first, self._classes), *others = maps
        for other, classes in others:
            if classes != self._classes:
                raise DataError(_difference(first, self._classes, other, classes))

    def encode(self, table: Table, numbers: Ints) -> Piece:
        labels = self.numbers(table, _named("label", table))
        if labels.field.shape or labels.field.dtype not in INTEGERS:
            raise Unfit(f"a label must be a whole number, but is {labels.field}")
        side, images = self._side, []
        total = np.zeros((side, side, 3), np.int32)
        for value in to_list(self.column(table, _named("image", table))):
            image = _resized(value, side)
            left, top = (image.width - side) // 2, (image.height - side) // 2
            total += np.asarray(image.crop((left, top, left + side, top + side)))
            image.save(out := io.BytesIO(), "JPEG", quality=_QUALITY)
            images.append(out.getvalue())
        return images, labels.tolist(), total

    def write(self, part: Part, pieces: Iterator[Piece], folder: Path) -> dict[str, Any]:
        labels, total = [], np.zeros((self._side, self._side, 3), np.int64)
        with (folder / f"{stem(part.output)}_batch_{part.number:03d}").open("wb") as out:
            # An image at a time, where pickle.dump would need them all in memory.
            out.write(pickle.PROTO + b"\2" + pickle.EMPTY_DICT + pickle.MARK)
            out.write(_opcodes("images") + pickle.EMPTY_LIST)
            for images, more, added in pieces:
                out.writelines(_opcodes(image) + pickle.APPEND for image in images)
                labels += more
                total += added
            out.write(_opcodes("labels") + _opcodes(labels) + pickle.SETITEMS + pickle.STOP)
        if part.output != self._training:
            return {}
        return {"carried": total.transpose(2, 0, 1).ravel().tolist()}

    def finish(self, receipts: Sequence[Receipt], prefix: str) -> dict[str, bytes]:
        files = {}
        for output in self.settings.outputs:
            names = (f["name"] for each in receipts if each.output == output for f in each.files)
            files[f"{stem(output)}.list"] = "\n".join(f"{prefix}/{name}" for name in names).encode()
        training = [each for each in receipts if each.output == self._training]
        total = sum(np.array(each.carried, np.int64) for each in training)
        meta = {
            "data_mean": np.asarray(total // sum(each.rows for each in training), np.int32),
            "image_size": self._side,
            "mean_image_size": self._side,
            "num_classes": len(self._classes),
            "color": True,
        }
        # Every version of NumPy knows the older name, and only the newest know the other.
        described = pickle.dumps(meta, 2).replace(b"cnumpy._core.", b"cnumpy.core.")
        return {**files, "labels.pkl": pickle.dumps(self._classes, 2), "batches.meta": described}

    @property
    def _side(self) -> int:
        return self.settings.image_size or IMAGE_SIZE

    @property
    def _training(self) -> str:
        return "train" if "train" in self.settings.outputs else self.settings.outputs[0]

    def _maps(self, output: Stage, parts: Iterable[Part]) -> list[tuple[str, dict[str, int]]]:
        """Return the number of each class: as each source names them, else as the rows have it."""
        name = _named("label", output.stream.fields)
        field = output.stream.fields.get(name)
        sources = output.context.sources
        folders = [source for source in sources if isinstance(source, ImageFolder)]
        if field and not field.computed_by and folders == sources:
            return [(source.name, _one_name_each(source.label_map)) for source in folders]
        seen: set[Any] = set()
        for part in parts:
            values = lookups(output).values(part.rows, name).tolist()
            if not all(isinstance(value, int) for value in values):
                message = f'needs a whole number in "{name}" for the paddle format'
                raise output.fault("bad-field", message, "number the classes with a map stage")
            seen.update(values)
        return [(output.name, {str(label): label for label in sorted(seen)})]


def _named(name: str, fields: Any) -> str:
    """A `pickle_batches` source has the plural."""
    return f"{name}s" if name not in fields and f"{name}s" in fields else name


def _one_name_each(classes: dict[str, int]) -> dict[str, int]:
    """A source that reads a list knows a class by its name, and then by its number too."""
    names = {label: name for name, label in reversed(classes.items())}
    return {names[label]: label for label in sorted(names)}


def _difference(one: str, ours: dict[str, int], other: str, theirs: dict[str, int]) -> str:
    found = [
        f'only "{name}" has {", ".join(only)}'
        for name, own, rest in ((one, ours, theirs), (other, theirs, ours))
        if (only := [each for each in own if each not in rest])
    ]
    moved = ", ".join(each for each in ours if ours[each] != theirs.get(each))
    return (
        f'"{one}" and "{other}" differ in their classes: '
        f"{'; '.join(found) or f'they give other numbers to {moved}'}. A label must mean the "
        "same in both. Fix the data, or give both sources the same `classes`."
    )


def _resized(value: Any, side: int) -> Image.Image:
    try:
        image = opened(value)
        # A JPEG decodes at a fraction of its size for a fraction of the cost.
        image.draft("RGB", (2 * side, 2 * side))
        image = converted(ImageOps.exif_transpose(image) if turn_of(image) > 1 else image, "RGB")
        width, height = (round(each * side / min(image.size)) for each in image.size)
    except Exception as error:
        if isinstance(value, bytes | Image.Image):
            raise DataError(f"the image cannot be decoded: {type(error).__name__}") from None
        fault = DataError if value is None else Unfit
        raise fault(
            "an image must be the bytes of a file, or pixels of uint8. Add a decode stage."
        ) from None
    if max(width, height) > _LONGEST_JPEG_SIDE:
        raise DataError(f"the image would be {width} by {height} pixels, too long for a JPEG")
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    image.info = {}
    return image


def _opcodes(value: Any) -> bytes:
    """Return a pickle without its start and stop. Protocol 2 is the newest that Python 2 reads."""
    return pickle.dumps(value, 2)[2:-1]
