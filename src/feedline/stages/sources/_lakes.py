"""Delta, Iceberg and Hudi tables keep Parquet files whose rows were deleted or written again."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from feedline.contract import IndexedSource
from feedline.errors import DataError
from feedline.formats import compressed
from feedline.stages.sources._tables import listed
from feedline.storage.files import File
from feedline.storage.paths import Finder, natural
from feedline.storage.urls import public

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PARTITIONS = re.compile(r"(/[^/]*=[^/]*)+$")
_HUDI = re.compile(r".+_\d+-\d+-\d+_\d{14,17}\.parquet")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_WAY_OUT = "Write its rows out as plain Parquet with the table's own tools"


def current(source: IndexedSource, files: list[File]) -> list[File]:
    """Return those of a pattern's files that their table, if they have one, still holds."""
    if hudi := next((file for file in files if _HUDI.fullmatch(file.name)), None):
        message = f"reads {hudi} without its Hudi table's log, so rows may be old or come twice"
        source.warn("table-log", message, f"{_WAY_OUT}, or list the current files.", "path")
    tables: dict[str, list[File]] = {}
    for file in files:
        # A look costs a server a request, and all three formats put a UUID in their names.
        if "://" not in file.path or _UUID.search(file.name):
            tables.setdefault(_PARTITIONS.sub("", file.folder), []).append(file)
    gone: set[File] = set()
    for folder, held in tables.items():
        for root in _delta_roots(source.finder, folder, held):
            live = {f"{root}/{path}" for path in _delta(source.finder, root)}
            gone.update(f for f in held if f.path.startswith(f"{root}/") and f.path not in live)
        if folder.endswith("/data"):
            _check_iceberg(source.finder, folder.removesuffix("/data"))
    if files and len(gone) == len(files):
        raise DataError(f"the log of a Delta table has removed {files[0]} and all else in path")
    return [file for file in files if file not in gone]


def _is_folder(finder: Finder, path: str) -> bool:
    # A store that may not be listed refuses to say that a folder is missing.
    with suppress(DataError):
        return finder.system(path).is_folder(path)
    return False


def _listing(finder: Finder, folder: str) -> list[File]:
    found = finder.system(folder).walk(folder) if _is_folder(finder, folder) else []
    return sorted(found, key=lambda file: natural(file.name))


def _delta_roots(finder: Finder, top: str, files: list[File]) -> list[str]:
    """Return the Delta tables in `top` or in its partitions. The first file shows how deep."""
    # Delta may spread its files over folders with random names of two characters.
    least = top.count("/") + (len(top.rpartition("/")[2]) != 2)
    for depth in range(least, files[0].path.count("/") + 1):
        roots = list(dict.fromkeys("/".join(file.folder.split("/")[:depth]) for file in files))
        if _is_folder(finder, f"{roots[0]}/_delta_log"):
            return [root for root in roots if _is_folder(finder, f"{root}/_delta_log")]
    return []


def _delta(finder: Finder, root: str) -> set[str]:
    """Return the paths, from the table's folder, of the files in its latest version."""
    log = _listing(finder, f"{root}/_delta_log")
    live: dict[str, Any] = {}
    settings: dict[str, str] = {}
    for file in _to_replay(root, [each for each in log if each.folder.endswith("/_delta_log")]):
        with listed(file, "Delta"):
            actions = list(_actions(file))
            # One commit may remove a file and add it again, with other deleted rows.
            for action in actions:
                if removed := action.get("remove"):
                    live.pop(unquote(removed["path"]), None)
            for action in actions:
                if added := action.get("add"):
                    live[unquote(added["path"])] = added.get("deletionVector")
                if about := action.get("metaData"):
                    settings = dict(about.get("configuration") or {})
                if action.get("sidecar"):
                    raise _unread(root, "a checkpoint of version 2")
    if any(live.values()):
        raise _unread(root, "deletion vectors, which delete rows inside files")
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise _unread(root, "column mapping, which gives columns other names than its files do")
    there = {file.path[len(root) + 1 :] for file in finder.system(root).walk(root)}
    if missing := live.keys() - there:
        raise DataError(
            f"the Delta table {root} lists {public(min(missing))}, which is not in its folder. "
            "Copy the table again."
        )
    return set(live)


def _to_replay(root: str, log: list[File]) -> list[File]:
    """Return the latest whole checkpoint, and the commits after it."""
    checkpoints: dict[tuple[int, int], list[File]] = {(-1, 0): []}
    for file in log:
        if match := _CHECKPOINT.fullmatch(file.name):
            checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(file)
    start = max(key for key, parts in checkpoints.items() if len(parts) == key[1])
    commits = {int(match[1]): file for file in log if (match := _COMMIT.fullmatch(file.name))}
    later = sorted(version for version in commits if version > start[0])
    if later and later[-1] != start[0] + len(later):
        raise _unread(root, "a log that lacks commits, or a checkpoint of version 2")
    return checkpoints[start] + [commits[version] for version in later]


def _actions(file: File) -> Iterator[dict[str, Any]]:
    if file.name.endswith(".json"):
        yield from map(json.loads, filter(bytes.strip, file.read().splitlines()))
        return
    import pyarrow.parquet as pq

    # A checkpoint's removals are history, and may name a file that it also adds.
    wanted = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar"]
    with file.open() as stream:
        yield from pq.ParquetFile(stream).read(wanted).to_pylist()


def _unread(root: str, what: str) -> DataError:
    return DataError(f"the Delta table {root} has {what}. That is not read. {_WAY_OUT}.")


def _check_iceberg(finder: Finder, root: str) -> None:
    """Its lists of files are in Avro, but their counts show whether all files are current."""
    versions = [f for f in _listing(finder, f"{root}/metadata") if ".metadata.json" in f.name]
    if not versions:
        return
    with listed(versions[-1], "Iceberg"):
        table = json.loads(b"".join(compressed.chunks(versions[-1])))
        snapshots = {each["snapshot-id"]: each for each in table.get("snapshots") or ()}
        summary = snapshots.get(table.get("current-snapshot-id"), {}).get("summary", {})
        count = int(summary.get("total-data-files", 0))
    there = sum(file.name.endswith(".parquet") for file in _listing(finder, f"{root}/data"))
    if there != count or summary.get("total-delete-files", "0") != "0":
        raise DataError(
            f"the Iceberg table {root} has deleted or replaced rows: {count:,} of its {there:,} "
            f"files are current data. {_WAY_OUT}, or list the current files in path."
        )
