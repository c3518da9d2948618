"""Group a tar's members into samples, and read the small values that `columns` names."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.data.fields import Field
from feedline.data.values import numeric
from feedline.errors import DataError
from feedline.formats.archives.tar import Archive, Damage, Member
from feedline.formats.tables.blobs import MOST_DEPTH, too_deep
from feedline.storage.index.writer import Encoded, InFile
from feedline.util.text import decoded

KEY = "__key__"
MOST_FIELDS = 1000
MOST_VALUE_BYTES = 16 << 20

_INTEGERS = {"cls", "cls2", "id", "index", "inx"}
_TEXTS = {"txt", "text", "transcript"}
_NUMBER = re.compile(r"\s*-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?\s*")
_PASSED_OVER = re.compile(r"^__[^/]*__/|(^|/)__MACOSX/")


@dataclass(slots=True)
class Sample:
    key: str
    offset: int
    members: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where each field's bytes start, and how many they are."""
    values: dict[str, Any] = field(default_factory=dict)
    """By the path that a column names."""
    fault: str = ""


def dot_hint(wanted: str, fields: Iterable[str]) -> str:
    """Return a sentence, with a space before it, if dots in names may be why a field is missing."""
    found = next((each for each in fields if each.endswith(f".{wanted.lower()}")), None)
    if found is None:
        return ""
    return (
        f' A member\'s field is all that follows the first dot of its name, as in "{found}". '
        "If a key holds a dot, rename the members."
    )


def read_samples(
    archive: Archive, paths: Collection[str], keep: Callable[[Iterable[bytes]], int]
) -> tuple[list[Sample], Damage | None]:
    """Return the samples, good and bad, and what ended the archive early, if anything did.

    `keep` stores the content of a compressed archive's member, and returns where it is.
    """
    shard = Shard(archive, paths, keep)
    damage = None
    try:
        for member in archive:
            shard.add(member)
    except Damage as error:
        damage = error
    samples = _regrouped(shard.runs)
    if damage:
        samples = _before(damage, samples, shard)
    check_columns(samples, paths)
    return samples, damage


def check_columns(samples: list[Sample], paths: Collection[str]) -> None:
    for sample in samples:
        if not sample.fault and (lacking := [path for path in paths if path not in sample.values]):
            members = ", ".join(sample.members)
            hint = dot_hint(lacking[0].partition(".")[0], sample.members)
            sample.fault = f'no member gives "{lacking[0]}". It has: {members}.{hint}'


def table_of(samples: list[Sample], columns: Mapping[str, str], file: int | None) -> dict[str, Any]:
    """Return good samples as the columns of an index. `file` is as `InFile` takes it."""
    table: dict[str, Any] = {KEY: Encoded(Field("text"), [each.key for each in samples])}
    for name in dict.fromkeys(name for each in samples for name in each.members):
        starts, sizes = np.array([each.members.get(name, (0, -1)) for each in samples]).T
        table[name] = InFile(Field("bytes"), starts, sizes, file=file)
    for name, path in columns.items():
        table[name] = _column([each.values[path] for each in samples])
    return table


def _column(values: list[Any]) -> Any:
    types = set(map(type, values))
    if (types <= {int, float} or types in ({bool}, {list})) and numeric(values):
        import pyarrow as pa

        # Through Arrow, so that whole numbers in one shard join fractions in another as floats.
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    if types <= {str, type(None)}:
        return Encoded(Field("text"), values)
    return Encoded(Field("object"), [json.dumps(each) for each in values], "json")


def key_and_field(path: str) -> tuple[str, str] | None:
    """Split a member's name, unless it belongs to no sample."""
    stem, _, name = path.rpartition("/")[2].partition(".")
    if not stem or not name or ("__" in path and _PASSED_OVER.search(path)):
        return None
    return path[: -len(name) - 1], name.lower()


class Shard:
    def __init__(
        self, archive: Archive, paths: Collection[str], keep: Callable[[Iterable[bytes]], int],
        forward: bool = False,
    ) -> None:  # fmt: skip
        """With `forward`, all content is kept, and a hard link cannot reach an earlier sample."""
        self._forward = forward
        self.runs: list[Sample] = []
        """Neighbouring members that share a key."""
        self.end = 0
        """Where the last member of the last run ends."""
        self._archive, self._paths, self._keep = archive, paths, keep
        self._asked: dict[str, list[str]] = {}
        self._earlier: dict[str, tuple[Sample, str]] = {}

    def add(self, member: Member) -> None:
        if not (named := key_and_field(member.name)):
            return
        key, name = named
        if not self.runs or self.runs[-1].key != key:
            self.runs.append(Sample(key, member.start - 512))
            if self._forward:
                self._earlier.clear()
        sample, self.end = self.runs[-1], member.start + member.size
        try:
            self._place(sample, name, member)
        except _Unusable as error:
            sample.fault = sample.fault or f"the member {member.name} {error}"
        self._earlier[member.name] = sample, name

    def _place(self, sample: Sample, name: str, member: Member) -> None:
        if name in sample.members or name == KEY:
            raise _Unusable(f'gives the field "{name}" a second time')
        if member.sparse:
            raise _Unusable("is sparse. Write the archive without --sparse")
        paths = self._asked_of(name)
        if member.link is not None:
            other, held = self._earlier.get(member.link, (sample, ""))
            if held not in other.members or (paths and held != name) or other.fault:
                raise _Unusable("is a hard link. Write the archive with --hard-dereference")
            sample.members[name] = other.members[held]
            sample.values.update((path, other.values[path]) for path in paths)
            return
        if paths and member.size > MOST_VALUE_BYTES:
            raise _Unusable(f"has over {MOST_VALUE_BYTES:,} bytes, too many for a column")
        content: Iterable[bytes] = self._archive.content(member)
        if paths:
            content = list(content)
        start = self._keep(content) if self._archive.compressed or self._forward else member.start
        sample.members[name] = start, member.size
        if paths:
            value = _parsed(name, b"".join(content))
            sample.values.update((path, _inside(value, path[len(name) + 1 :])) for path in paths)

    def _asked_of(self, name: str) -> list[str]:
        """Return the columns' paths that lead into a field."""
        if name not in self._asked:
            if len(self._asked) == MOST_FIELDS:
                hint = dot_hint(name.rpartition(".")[2], [name])
                cause = f"its members have over {MOST_FIELDS:,} different fields.{hint}"
                raise DataError(f"{self._archive.file}: {cause}")
            self._asked[name] = [
                path
                for path in self._paths
                if path.lower() == name or (_is_json(name) and path.lower().startswith(f"{name}."))
            ]
        return self._asked[name]


class _Unusable(Exception):
    """What is wrong with a member, as the rest of a sentence."""


def _is_json(name: str) -> bool:
    return name.rpartition(".")[2] in ("json", "jsn")


def _parsed(name: str, data: bytes) -> Any:
    try:
        text = decoded(data)
        value = json.loads(text) if _is_json(name) else None
    except UnicodeDecodeError:
        raise _Unusable("is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise _Unusable(f"is not JSON: {error}") from None
    if _is_json(name):
        return value
    suffix = name.rpartition(".")[2]
    if suffix in _INTEGERS:
        try:
            return int(text)
        except ValueError:
            raise _Unusable(f"holds {text[:40]!r}, which is not a whole number") from None
    return json.loads(text.strip()) if suffix not in _TEXTS and _NUMBER.fullmatch(text) else text


def _inside(value: Any, path: str) -> Any:
    """Follow keys and list positions, written with dots between them."""
    rest = path
    while rest:
        step, _, after = rest.partition(".")
        if isinstance(value, dict) and rest in value:
            value, after = value[rest], ""
        elif isinstance(value, dict) and step in value:
            value = value[step]
        elif (
            isinstance(value, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            keys = f". Its keys: {', '.join(list(value)[:40])}" if isinstance(value, dict) else ""
            raise _Unusable(f'has no "{path}"{keys}')
        rest = after
    # The sample counts as a level, as a row of JSON does.
    if too_deep([value]):
        raise _Unusable(f"is nested over {MOST_DEPTH} deep")
    return value


def _regrouped(runs: list[Sample]) -> list[Sample]:
    """Join the runs of each key. One that repeats a field of the earlier ones is a new sample."""
    samples: list[Sample] = []
    latest: dict[str, Sample] = {}
    for run in runs:
        earlier = latest.get(run.key)
        if earlier and earlier.members.keys().isdisjoint(run.members):
            earlier.members.update(run.members)
            earlier.values.update(run.values)
            earlier.fault = earlier.fault or run.fault
        else:
            samples.append(run)
            latest[run.key] = run
    return samples


def _before(damage: Damage, samples: list[Sample], shard: Shard) -> list[Sample]:
    """Return the samples that the damage leaves. It stands for the one that it falls in."""
    if damage.total or not samples:
        return []
    whole = samples[0].members.keys()
    last = next(each for each in reversed(samples) if each.key == shard.runs[-1].key)
    if shard.end > damage.offset or len(samples) == 1 or not last.members.keys() >= whole:
        samples = [each for each in samples if each is not last]
    for sample in samples:
        if not sample.members.keys() >= whole:
            sample.fault = sample.fault or "some of its members may come after the damage"
    return samples
