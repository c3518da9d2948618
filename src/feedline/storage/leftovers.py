"""What writers leave beside their output, under names that pass for data."""

from __future__ import annotations

import re

from feedline.errors import DataError
from feedline.storage.files import File

# By name, since a user's own folder may also start with an underscore.
_LEFT = re.compile(
    r"/("
    # Unfinished tasks of Spark, Hadoop, Hive and Impala; the logs of Delta and of Spark's streams.
    r"(?:_temporary|__magic[^/]*|_(?:task_)?tmp\.[^/]*|_impala_insert_staging"
    r"|_delta_log|_change_data|_symlink_format_manifest|_spark_metadata)(?=/)"
    r"|(?:_SUCCESS|_metadata|_common_metadata|_(?:committed|started)_[^/]*|[^/]*\._COPYING_"
    # What `map` of Hugging Face's datasets has cached.
    r"|cache-[0-9a-f]{16}(?:_\d+_of_\d+)?\.arrow)$)"
)


def without_leftovers(files: list[File], path: str) -> list[File]:
    """Leave out those that `path`, as an absolute pattern, does not ask for by name."""
    written = re.split(r"[/{},]", path)
    caches = written[-1].startswith("cache-")
    kept = [
        file
        for file in files
        if caches or all(name in written for name in _LEFT.findall(file.path))
    ]
    if files and not kept:
        raise DataError(
            f"there is no data but {files[0]} and the like, which a writer leaves beside its "
            "output. Run the writer again, or name that in path."
        )
    return kept
