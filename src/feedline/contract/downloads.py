"""What a source of files says before it fetches anything."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.contract.stage import Stage
from feedline.formats.compressed import SUFFIXES
from feedline.storage.cache import cache_folder
from feedline.storage.files import File
from feedline.storage.index.file import Unit
from feedline.storage.paths import Finder
from feedline.util.words import byte_size, plural

LARGE_DOWNLOAD, LARGE_UNPACKING = 10**9, 10**10
# Their values are parsed into the index. Other plain files are read where they lie.
_COPIED = ("parquet", "jsonl", "csv")


def tell_of_unpinned(source: Stage, finder: Finder) -> None:
    if source.context.world_size > 1 and (moving := finder.unpinned()):
        message = (
            f"reads {', '.join(moving)}, which may get a new commit while the ranks start, so "
            "that they read different files"
        )
        source.warn("unpinned", message, f"write {', '.join(moving.values())}", "path")


def tell_of_large(source: Stage, units: Sequence[Unit]) -> None:
    """Say at once what indexing these units will take."""
    read = {f for unit in units for f in (unit.files if unit.digested is None else unit.digested)}
    packed = (*SUFFIXES, ".tgz") if source.type_name not in _COPIED else ""
    download = sum(file.size for file in read if type(file) is not File)
    unpack = sum(file.size for file in read if file.name.lower().endswith(packed))
    if download < LARGE_DOWNLOAD and unpack < LARGE_UNPACKING:
        return
    work = [f"download {byte_size(download)}"] if download else []
    work += [f"unpack {byte_size(unpack)} into {cache_folder()}"] if unpack else []
    message = f"will {' and '.join(work)} to index {plural(len(read), 'file')}, before any batch"
    help = "run `feedline index` once, and share or copy the cache folder"
    if "stream" in type(source.config).model_fields:
        help = f"set stream: true to start at once; or {help}"
    source.warn("large-download", message, help, "path")
    source.context.announce()
