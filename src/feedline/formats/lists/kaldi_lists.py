"""Kaldi's list files, joined by utterance into one table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.data.offsets import Ints
from feedline.errors import DataError
from feedline.formats.lists.list_files import read_entries
from feedline.storage.files import File
from feedline.storage.index.writer import IndexWriter

LISTS = {
    "segments": "segments",
    "wav.scp": "audio",
    "feats.scp": "feats",
    "text": "text",
    "utt2spk": "speaker",
    "utt2lang": "language",
    "utt2dur": "duration",
    "reco2dur": "recording_duration",
    "utt2num_frames": "num_frames",
    "speech_shape": "speech_size",
    "text_shape": "text_size",
}
"""The lists that are taken from a folder, and their roles, most of which are fields."""

_NAME = re.compile(rf"(?:(.*?)[_.-])??({'|'.join(map(re.escape, LISTS))})(?:\.txt)?(?:\.gz)?")
_SECONDS = r"\+?(?:\d{1,15}(?:\.\d*)?|\.\d+)(?:[eE][-+]?0?\d)?"
_SIZE = (r"(?P<first>\d{1,18})(?:, ?\d+)*", "a whole number", "int64")
_FORMS = {
    "segments": (
        rf"(?P<recording>\S+)\s+(?P<start>{_SECONDS})\s+(?P<end>{_SECONDS}|-1(?:\.0*)?)"
        r"(?:\s+(?P<channel>\d{1,4}))?",
        "a recording, its start and end in seconds, and perhaps a channel's number",
        "",
    ),
    **dict.fromkeys(
        ("duration", "recording_duration"),
        (rf"(?P<first>{_SECONDS})", "a number of seconds, such as 1.5", "float64"),
    ),
    **dict.fromkeys(("num_frames", "speech_size", "text_size"), _SIZE),
    **dict.fromkeys(("audio", "feats"), ("", "a path of up to 8,192 bytes", "")),
}


def role_of(name: str) -> tuple[str, str] | None:
    """Return the prefix and role of a file such as `wav.scp` or `train_text.txt`."""
    match = _NAME.fullmatch(name.lower())
    return (match[1] or "", LISTS[match[2]]) if match else None


@dataclass
class _List:
    file: File
    keys: Any
    values: Any
    lines: Ints
    spoiled: Any
    """The keys of the lines that were bad, and have been counted."""


def write_table(files: Mapping[str, File], encoding: str | None, out: IndexWriter) -> None:
    """Write a row for each utterance of the leading list. One that another list lacks is bad."""
    import pyarrow as pa
    import pyarrow.compute as pc

    roles = sorted(files, key=lambda role: [*LISTS.values(), role].index(role))
    lists = {role: _read(files[role], role, encoding, out) for role in roles}
    lead = lists[roles[0]]
    keep = np.ones(len(lead.keys), bool)
    recordings = lead.values.field("recording") if "segments" in lists else lead.keys

    def bad(where: _List, chosen: Any, cause: str, keys: Any) -> None:
        for at in np.flatnonzero(chosen).tolist():
            out.bad(f"{where.file.name} line {where.lines[at]}", cause % keys[at].as_py()[:200])

    def among(keys: Any, others: Any) -> Any:
        return pc.is_in(keys, others).to_numpy(zero_copy_only=False)

    columns, spoiled = {"key": lead.keys}, [each.spoiled for each in lists.values()]
    for role, own in lists.items():
        by_recording = role in ("audio", "recording_duration") and "segments" in lists
        keys = recordings if by_recording else lead.keys
        places = pc.index_in(keys, own.keys)
        missing = places.is_null().to_numpy(zero_copy_only=False)
        name, leader = (each.file.name.replace("%", "%%") for each in (own, lead))
        if role != "recording_duration":
            bad(lead, missing & keep & ~among(keys, own.spoiled), f'"%s" is not in {name}', keys)
            keep &= ~missing
        if not by_recording:
            extra = ~among(own.keys, pa.concat_arrays([lead.keys, *spoiled]))
            bad(own, extra, f'"%s" is not in {leader}', own.keys)
            spoiled.append(own.keys.filter(extra))
        columns[role] = own.values.take(places)
    out.meta["channels"] = False
    whole = columns.pop("recording_duration", None)
    if (segments := columns.pop("segments", None)) is not None:
        start, end = (_floats(segments.field(name)) for name in ("start", "end"))
        # An end of -1 is the recording's own.
        if "duration" in columns:
            end = np.where(end < 0, start + _floats(columns["duration"]), end)
        elif whole is not None:
            end = np.where(end < 0, _floats(whole), end)
        cause = '"%s" must end after it starts. For an end of -1, add reco2dur or utt2dur'
        bad(lead, keep & ~(end > start), cause, lead.keys)
        keep &= end > start
        durations = pa.array(np.round(end - start, 9))
        columns.update(recording=recordings, offset=pa.array(start), duration=durations)
        if pc.any(named := pc.not_equal(channels := segments.field("channel"), "")).as_py():
            columns["channel"] = pc.if_else(named, channels, "-1").cast("int64")
            out.meta["channels"] = True
    elif whole is not None and not whole.null_count:
        columns.setdefault("duration", whole)
    columns = {name: values.filter(keep) for name, values in columns.items()}
    if "audio" in columns:
        out.meta["archived"] = bool(
            pc.any(pc.match_substring_regex(columns["audio"], r"^[^|]*\.ark:\d+$")).as_py()
        )
    if "feats" in columns:
        paths = pc.replace_substring_regex(
            columns["feats"], r"(:\d+)?(\[[\d:,]*\])?$", "", max_replacements=1
        )
        out.meta["arks"] = pc.unique(paths).to_pylist()
    out.add(int(keep.sum()), columns)


def _floats(values: Any) -> Any:
    return values.cast("float64").to_numpy(zero_copy_only=False)


def _read(file: File, role: str, encoding: str | None, out: IndexWriter) -> _List:
    import pyarrow as pa
    import pyarrow.compute as pc

    def bad(line: int, cause: str) -> None:
        out.bad(f"{file.name} line {line}", cause)

    found, lines = read_entries(file, encoding, bad)
    if len(found) and found[0].as_py().startswith('{"'):
        raise DataError(f"{file} holds JSON, not a Kaldi list. Read it with type: jsonl.")
    parts = pc.extract_regex(found, r"(?s)^(?P<key>[^ \t]+)[ \t]*(?P<value>.*)$")
    keys, values = parts.field("key"), parts.field("value")
    firsts = pc.index_in(keys, keys).to_numpy()
    keep = firsts == np.arange(len(keys))
    for at in np.flatnonzero(~keep).tolist():
        bad(lines[at], f'"{keys[at].as_py()[:200]}" is also on line {lines[firsts[at]]}')
    spoiled = np.zeros(len(keys), bool)
    if role in _FORMS:
        pattern, told, dtype = _FORMS[role]
        if not pattern:
            lengths = pc.binary_length(values).to_numpy()
            spoiled = (lengths == 0) | (lengths > 8192)
        else:
            values = pc.extract_regex(values, f"^{pattern}$")
            spoiled = values.is_null().to_numpy(zero_copy_only=False)
        spoiled &= keep
        for at in np.flatnonzero(spoiled).tolist():
            bad(lines[at], f'"{keys[at].as_py()[:200]}" must be followed by {told}')
        keep &= ~spoiled
    values = values.filter(keep)
    if role in _FORMS and dtype:
        values = values.field("first").cast(pa.type_for_alias(dtype))
    return _List(file, keys.filter(keep), values, lines[keep], keys.filter(spoiled))
