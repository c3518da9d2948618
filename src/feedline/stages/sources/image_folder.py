from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pydantic

from feedline.contract import register
from feedline.data import offsets
from feedline.data.columns import Spans, Table, to_list
from feedline.data.fields import Field, Fields
from feedline.data.offsets import Array, Ints
from feedline.data.values import sizes_of
from feedline.errors import DataError, suggest
from feedline.formats.lists.image_lists import SUFFIXES, Tree, known_tree, list_tree, read_list
from feedline.stages.sources._listed_paths import Anchor, ListSource, find_anchor
from feedline.storage.index.file import Unit
from feedline.storage.index.writer import Encoded, IndexWriter
from feedline.storage.paths import natural
from feedline.storage.urls import public
from feedline.util.keys import digest

MOST_IMAGE_BYTES = 256 << 20

_NUMBER = re.compile(r"[-+]?(?:[0-9]{0,40}[.,])?[0-9]{1,40}(?:[eE][-+]?[0-9]{1,3})?")


@register("image_folder")
class ImageFolder(ListSource):
    """A folder with a folder of images for each class, or a list file of paths and labels.

    `image` is the file's bytes, for a `decode` stage. `label` is the place of the class among the
    sorted names, as in torchvision. A list's whole numbers are used as labels.

    The first run lists the folders, and opens no image. Later runs only check each folder's time. A
    remote tree is listed at every start, and its listing stays in memory.
    """

    class Config(ListSource.Config):
        classes: list[str | int] | dict[str | int, int] | None = pydantic.Field(
            None,
            min_length=1,
            description="The names of the classes in the order of their labels, or each name "
            "with its label. It keeps labels the same where a split lacks a class.",
        )

        @pydantic.field_validator("classes")
        @classmethod
        def _distinct(cls, classes: Any) -> Any:
            if classes and len(set(map(str, classes))) < len(classes):
                raise ValueError("a class is named twice")
            return classes

    fields: Fields = {"image": Field("bytes"), "label": Field("array", "int64")}

    def units(self) -> list[Unit]:
        self._trees: dict[str, Tree] = {}
        units = []
        for pattern, folder in self.patterns():
            found = self.matches(pattern, folder)
            images = [path for path, file in found if file and path.lower().endswith(SUFFIXES)]
            own = [self._matched(images)] if images else []
            own += [self._folder(path) for path, file in found if not file]
            units += own or [Unit([file]) for _, file in found if file]
        return units

    def _folder(self, root: str) -> Unit:
        if (known := None if "://" in root else known_tree(root)) is None:
            self._trees[root] = list_tree(self.finder.system(root), root)
            known = self._trees[root].digest()
        return Unit([], tag=known, name=root)

    def _matched(self, images: list[str]) -> Unit:
        """Images that `path` itself names have the class of the folder that they lie in."""
        root = images[0].rsplit("/", 2)[0]
        for path in images:
            while not path.rpartition("/")[0].startswith(f"{root}/") and root:
                root = root.rpartition("/")[0]
        tree = Tree([path[len(root) + 1 :] for path in images], [])
        self._trees[tag := f"matched {tree.digest()}"] = tree
        return Unit([], tag=tag, name=root or "/")

    def scan(self, unit: Unit, out: IndexWriter) -> None:
        classes: dict[str, int] = {}
        entries: Iterable[tuple[str, str]]
        if unit.files:
            entries = read_list(
                unit.files[0], self.config.encoding, lambda at, cause: out.bad(f"line {at}", cause)
            )
        elif unit.tag in self._trees:
            entries = ((path, path.split("/")[-2]) for path in self._trees[unit.tag].paths)
        else:
            entries = self._in_tree(unit, out, classes)
        entries = iter(entries)
        while part := list(islice(entries, 1 << 16)):
            numbers = [classes.setdefault(name, len(classes)) for _, name in part]
            paths = Encoded(Field("text"), [path for path, _ in part])
            out.add(len(part), {"path": paths, "class": np.array(numbers, np.int32)})
        out.meta["classes"] = list(classes)

    def _in_tree(
        self, unit: Unit, out: IndexWriter, classes: dict[str, int]
    ) -> Iterator[tuple[str, str]]:
        tree = self._trees.get(unit.name) or list_tree(self.finder.system(unit.name), unit.name)
        if tree.digest() != unit.tag:
            raise DataError(f"{unit} changed while in use. Start again once it is complete.")
        members: dict[str, list[str]] = {}
        for path in tree.paths:
            members.setdefault(path[: max(path.find("/"), 0)], []).append(path)
        if members.keys() - {""}:
            classes.update((name, at) for at, name in enumerate(sorted(tree.folders)))
            for path in sorted(members.pop("", ())):
                out.bad(path, "the image is next to the folders of the classes, not in one")
        for name in sorted(members, key=natural):
            yield from ((path, name) for path in sorted(members[name], key=natural))

    def open(self) -> None:
        super().open()
        self.fields, self._trees = ImageFolder.fields, {}
        units, indexes = self.store.units, self.store.indexes
        if not self.rows and not any(unit.files for unit in units):
            raise DataError(
                f"{units[0]} holds no images. Their names end in {', '.join(SUFFIXES)}."
            )
        # A folder that holds its images itself is one class.
        self._names = [
            [name or unit.name.rpartition("/")[2] for name in index.meta["classes"]]
            for unit, index in zip(units, indexes, strict=True)
        ]
        labels = self.label_map = self._label_map()
        self._firsts = offsets.from_sizes([len(names) for names in self._names])
        self._labels = np.array([labels[name] for each in self._names for name in each], np.int64)
        self._anchors = [self._anchor(at) for at in range(len(units))]

    def _label_map(self) -> dict[str, int]:
        units, given = self.store.units, self.config.classes
        found = {name: unit for unit, each in zip(units, self._names, strict=True) for name in each}
        listed = all(unit.files for unit in units)
        whole = {name: number for name in found if (number := _whole(name)) is not None}
        if given:
            given = given if isinstance(given, dict) else {n: at for at, n in enumerate(given)}
            pinned = {str(name): label for name, label in given.items()}
            if listed and not found.keys() & pinned.keys():
                pinned |= {name: each for name, each in whole.items() if each in pinned.values()}
            if unknown := sorted(found.keys() - pinned.keys()):
                raise DataError(
                    f'{found[unknown[0]]} has the class "{unknown[0]}", which is not in `classes`; '
                    f"{suggest(unknown[0], map(str, given), 'Classes')}"
                )
            return pinned
        if listed and len(whole) == len(found):
            return whole
        if numbers := [name for name in found if found[name].files and _NUMBER.fullmatch(name)]:
            odd = next((name for name in found if name not in whole), numbers[0])
            raise DataError(
                f'{found[odd]} has the label "{odd}", but labels must be all whole numbers or all '
                "names. List them in `classes` to take them as names."
            )
        return {name: at for at, name in enumerate(sorted(found))}

    def _anchor(self, at: int) -> Anchor:
        if not (unit := self.store.units[at]).files or not self.rows:
            return Anchor(self.finder, unit.name.rstrip("/"))
        paths = self.some_values(at, "path")
        if not (anchor := find_anchor(self, unit.files[0], paths)).found:
            raise DataError(
                f"{unit} lists {public(paths[0])}, which is not in {anchor.folder} or a folder "
                "above it. Set `base` to the folder where its paths start."
            )
        return anchor

    def identity(self) -> str:
        # Labels also follow the names of folders that are one class each.
        pairs = zip(self.store.units, self.store.indexes, strict=True)
        names = [unit.name.rpartition("/")[2] for unit, at in pairs if "" in at.meta["classes"]]
        return digest([super().identity(), np.argsort(names).tolist()])

    def read_rows(self, rows: Ints, names: Collection[str] | None) -> Table:
        return {
            name: [_image(*entry) for entry in self._entries(rows)]
            if name == "image"
            else Spans.of(self._labels[self._classes(rows)])
            for name in (self.fields if names is None else names)
        }

    def row_sizes(self, rows: Ints, name: str) -> Array:
        return sizes_of(self.read_rows(rows, [name])[name], name)

    def blocks(self) -> Ints:
        return offsets.every(1024, self.rows or 0)

    def at(self, row: int) -> str:
        ((_, path),) = self._entries(np.array([row]))
        return f"{super().at(row)} ({public(path)})"

    def _classes(self, rows: Ints) -> Array:
        own = self.store.columns["class"].read(rows)
        assert isinstance(own, Spans)
        return self._firsts[self.files_of(rows)] + own.flat()

    def _entries(self, rows: Ints) -> Iterator[tuple[Anchor, str]]:
        paths, units = to_list(self.store.columns["path"].read(rows)), self.files_of(rows).tolist()
        return zip(map(self._anchors.__getitem__, units), paths, strict=True)


def _whole(text: str) -> int | None:
    if not _NUMBER.fullmatch(text) or "," in text:
        return None
    number = Decimal(text)
    return int(number) if number.copy_abs() < 2**63 and number == int(number) else None


def _image(anchor: Anchor, path: str) -> bytes:
    if (file := anchor.file(path)) is None:
        raise DataError(f"the image {public(anchor.path(path))} is missing")
    if file.size > MOST_IMAGE_BYTES:
        raise DataError(f"the image is over {MOST_IMAGE_BYTES >> 20} MiB, which is the limit")
    return file.read()
