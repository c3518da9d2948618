"""Know which files of a folder an export wrote, and which of them need not be written again.

While an export is under way, the hidden folder `UNFINISHED` holds its journal and a receipt for
each part. A receipt is written before its files, so no file is ever there without an owner.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from feedline.contract.writer import Receipt
from feedline.errors import DataError
from feedline.export import manifest as manifests
from feedline.export.folder import FOLDER, Folder
from feedline.storage.paths import UNFINISHED
from feedline.util.keys import digest

JOURNAL = f"{UNFINISHED}/journal.json"

Done = dict[tuple[str, int], Receipt]


def note_receipt(folder: Folder, fingerprint: str, receipt: Receipt) -> None:
    name = f"{UNFINISHED}/part-{digest(receipt.output)[:12]}-{receipt.number}.json"
    folder.write(name, _stored(fingerprint, parts=[vars(receipt)]))


def under_way(folder: Folder) -> str | None:
    """Return the fingerprint of the export that has begun in a folder."""
    found = _loaded(folder, JOURNAL)
    return found and found["fingerprint"]  # type: ignore[return-value]


class Ledger:
    """What a folder held when it was looked at."""

    def __init__(self, folder: Folder, fingerprint: str) -> None:
        self.folder, self.fingerprint = folder, fingerprint
        top = folder.list()
        self._notes = folder.list(UNFINISHED) if UNFINISHED in top else {}
        self.unfinished = UNFINISHED in top
        self.manifest = _loaded(folder, manifests.NAME) if manifests.NAME in top else None
        names = [f"{UNFINISHED}/{name}" for name in self._notes if name.endswith(".json")]
        with ThreadPoolExecutor(16) as pool:
            records = list(pool.map(lambda name: _loaded(folder, name), names))
        self._records = [each for each in (self.manifest, *records) if each]
        claimed = {name for record in self._records for name in _files(record)}
        self.sizes = dict(top)
        for inner in {name.partition("/")[0] for name in claimed}:
            if top.get(inner) == FOLDER and not inner.startswith("."):
                del self.sizes[inner]
                self.sizes |= {f"{inner}/{name}": size for name, size in folder.list(inner).items()}
        # Only what the listing shows can be removed, whatever names a manifest may hold.
        self.owned = {name for name in claimed if self.sizes.get(name, FOLDER) != FOLDER}
        known = self.owned | {"lost+found", *([manifests.NAME] if self.manifest else [])}
        self.foreign = sorted(
            name for name in self.sizes.keys() - known if not name.startswith(".")
        )

    @property
    def complete(self) -> bool:
        """Whether the folder holds this very export, finished, with every file at its size."""
        found = self.manifest
        return (
            found is not None
            and not self.unfinished
            and found["fingerprint"] == self.fingerprint
            and self._present(manifests.files_of(found))
        )

    def check(self, overwrite: bool, names: str, reader_of: Callable[[str], str | None]) -> None:
        """Refuse to write here, unless nothing would be lost that was not meant to be."""
        folder = self.folder
        for name in sorted(self.owned):
            if reader := reader_of(f"{folder.path}/{name}"):
                raise DataError(
                    f"{folder} holds {name}, which {reader} reads. An export never replaces its "
                    "input: choose another folder."
                )
        # Beside an export, other files may stay, unless they could be taken for a part of it.
        ours = re.compile(rf"{names}|{re.escape(manifests.NAME)}")
        if found := [name for name in self.foreign if not self._records or ours.fullmatch(name)]:
            listed = ", ".join(found[:3]) + f" and {len(found) - 3:,} more" * (len(found) > 3)
            raise DataError(
                f"{folder} holds other content, which no export wrote: {listed}. Choose a new or "
                "empty folder; --overwrite replaces only what an export wrote."
            )
        others = [each for each in self._records if each["fingerprint"] != self.fingerprint]
        if not overwrite and any(self.owned & set(_files(each)) for each in others):
            kind = "an export" if self.manifest else "an unfinished export"
            raise DataError(
                f"{folder} holds {kind} of another spec, other data or other options. Pass "
                "--overwrite to replace it, or choose another folder."
            )

    def done(self, overwrite: bool, carries: bool) -> Done:
        """Return the parts of this export that are there. `overwrite` disowns a finished one."""
        receipts = [
            Receipt(**part)
            for record in self._records
            if record["fingerprint"] == self.fingerprint
            and not (record is self.manifest and (overwrite or carries))
            for part in record["parts"]
        ]
        return {(each.output, each.number): each for each in receipts if self._present(each.files)}

    def begin(self, done: Done) -> None:
        """Take the manifest away, and then all that an export wrote apart from `done`."""
        folder = self.folder
        self.claim(done, self.owned)
        folder.remove(manifests.NAME)
        kept = {file["name"] for receipt in done.values() for file in receipt.files}
        for name in self.owned - kept:
            folder.remove(name)
        for name, size in self._notes.items():
            if size == FOLDER:
                folder.remove_folder(f"{UNFINISHED}/{name}")
            elif name.startswith("part-"):
                folder.remove(f"{UNFINISHED}/{name}")
        self.claim(done, ())

    def claim(self, done: Done, names: Collection[str]) -> None:
        """Write the journal, which owns the parts that are done and the named files."""
        parts, files = list(map(asdict, done.values())), [{"name": name} for name in sorted(names)]
        self.folder.write(JOURNAL, _stored(self.fingerprint, parts=parts, files=files))

    def _present(self, files: list[dict[str, Any]]) -> bool:
        return all(self.sizes.get(file["name"]) == file["bytes"] for file in files)


def _stored(fingerprint: str, **more: Any) -> bytes:
    return json.dumps({**manifests.HEAD, "fingerprint": fingerprint, **more}).encode()


def _files(record: dict[str, Any]) -> list[str]:
    return [file["name"] for file in manifests.files_of(record)]


def _loaded(folder: Folder, name: str) -> dict[str, Any] | None:
    """Return a manifest, journal or receipt. Anything else under its name is not ours."""
    try:
        found = json.loads(folder.read(name) or b"")
        if found["kind"] != manifests.HEAD["kind"]:
            return None
        if found["version"] != manifests.HEAD["version"]:
            raise DataError(
                f"{folder} holds an export of version {found['version']}, but this Feedline "
                f"knows version {manifests.HEAD['version']}. Upgrade Feedline."
            )
        sound = all(isinstance(each, str) for each in (found["fingerprint"], *_files(found)))
        sound &= all(Receipt(**part) for part in found["parts"])
    except (ValueError, KeyError, TypeError, IsADirectoryError):
        return None
    return dict(found) if sound else None
