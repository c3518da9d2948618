"""Pick the loaders' states out of a folder of `torch.distributed.checkpoint`.

Its metadata is a pickle that says where each item lies. An item that is no tensor is a small file
of `torch.save`, inside one of the data files. No tensor is read, and no code is run.
"""

from __future__ import annotations

import io
import pickle
from pathlib import Path
from typing import Any

from feedline.errors import DataError, StateError
from feedline.formats.arrays.pickles import parse
from feedline.formats.arrays.tensors import Extent
from feedline.plan import codec
from feedline.storage.files import File, FileSystem

_MOST_BYTES = 1 << 28


def saved_in(folder: Path) -> list[Any]:
    """Return the values that may be states, or hold some."""
    # Ranks that saved without collectives each have a file, such as __0.metadata.
    listings = [FileSystem().file(str(each)) for each in sorted(folder.glob("*.metadata"))]
    if not any(listings):
        raise StateError(
            f"{folder} has no file .metadata, so it is not a finished checkpoint of "
            "torch.distributed.checkpoint. Name the folder of one step, or a file with the state."
        )
    try:
        return [each for file in filter(None, listings) for each in _Items(file).candidates()]
    except DataError as error:
        raise StateError(str(error)) from None


class _Items:
    """The items that are not tensors, by their keys joined with dots."""

    def __init__(self, listing: File) -> None:
        self._folder = listing.folder
        # It grows with the model and the ranks, so only its size limits the instructions.
        metadata, _ = parse(Extent(listing, listing.size, 0), most=listing.size + 1)
        self._places: dict[str, dict[str, Any]] = {}
        try:
            kinds = metadata.state["state_dict_metadata"]
            for index, place in metadata.state["storage_data"].items():
                if not isinstance(key := index.state["fqn"], str):
                    raise TypeError
                if kinds[key].path.endswith(".BytesStorageMetadata"):
                    self._places[key] = found = dict(place.state)
                    types = [type(found[name]) for name in ("relative_path", "offset", "length")]
                    if types != [str, int, int] or min(found["offset"], found["length"]) < 0:
                        raise TypeError
        except (AttributeError, LookupError, TypeError, ValueError):
            raise StateError(
                f"{listing} is damaged, or is not what torch.distributed.checkpoint writes"
            ) from None

    def candidates(self) -> list[Any]:
        groups: dict[str, dict[str, str]] = {}
        for key in self._places:
            above, _, name = key.rpartition(".")
            groups.setdefault(above, {})[name] = key
        states = [
            {name: self._value(key) for name, key in keys.items() if codec.is_key(name)}
            for keys in groups.values()
            if "format" in keys and self._mentions_state(keys["format"])
        ]
        # Some planners, and all within a tuple, keep a dict as one item.
        return states or [self._value(key) for key in self._places if self._mentions_state(key)]

    def _mentions_state(self, key: str) -> bool:
        small = self._places[key]["length"] <= _MOST_BYTES
        return small and codec.FORMAT.encode() in self._bytes(key)

    def _bytes(self, key: str) -> bytes:
        place = self._places[key]
        if place.get("transform_descriptors"):
            raise StateError(
                f"{self._folder} was saved with an extension, such as compression, which is not "
                "read. Load it with torch, and save the loader's state to a file of its own."
            )
        name, start, size = place["relative_path"], place["offset"], place["length"]
        if name.startswith("/") or ".." in name.split("/"):
            raise StateError(f'{self._folder} keeps "{key}" in {name}, which is outside it')
        file = FileSystem().file(f"{self._folder}/{name}")
        if file is None or start + size > file.size:
            raise StateError(
                f'{self._folder}/{name}, which holds "{key}", is missing or cut short. Copy the '
                "files of all ranks into the folder."
            )
        return file.read(start, size)

    def _value(self, key: str) -> Any:
        import torch

        data = io.BytesIO(self._bytes(key))
        try:
            return torch.load(data, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            cause = "is damaged, or holds objects that only running its code would rebuild"
        except Exception as error:
            cause = f"is damaged: {error}"
        raise StateError(f'"{key}" in {self._folder} {cause}')
