"""`feedline cache`: show what the cache folder holds, and prune it."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import pydantic
import typer

from feedline.cli._planning import Format, FormatOption
from feedline.errors import DataError
from feedline.reports.tables import table
from feedline.spec.model import Size
from feedline.storage import pruning
from feedline.storage.cache import cache_folder
from feedline.util.words import byte_size, plural, printable

VERSION = 1
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class Action(enum.StrEnum):
    show = "show"
    prune = "prune"


class Kind(enum.StrEnum):
    indexes = "indexes"
    downloads = "downloads"
    notes = "notes"


def _age(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text.strip())):
        raise typer.BadParameter("write a number and s, m, h, d or w, such as 12h or 30d")
    return float(match[1]) * _SECONDS[match[2]]


def _size(text: str) -> int:
    try:
        return int(text if text.isdecimal() else pydantic.TypeAdapter(Size).validate_python(text))
    except ValueError:
        raise typer.BadParameter("write bytes, or a size such as 500MB or 20GiB") from None


def command(
    action: Annotated[Action, typer.Argument(metavar="[show|prune]")] = Action.show,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="AGE", parser=_age, help="Prune what was not used for so long: 30d."),
    ] = None,
    max_size: Annotated[
        int | None,
        typer.Option(
            metavar="SIZE", parser=_size, help="Prune the least recently used, down to this: 50GB."
        ),
    ] = None,
    kind: Annotated[
        list[Kind] | None,
        typer.Option(metavar="KIND", help=f"Take only {' or '.join(Kind)}. It may be repeated."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Prune everything.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")
    ] = False,
    form: FormatOption = Format.text,
) -> None:
    """Show what the cache folder holds, or prune it. Loaders may be running."""
    bounded = older_than is not None or max_size is not None
    if action is Action.show and (bounded or everything or dry_run):
        raise typer.BadParameter("that option is for `feedline cache prune`")
    if action is Action.prune and bounded == everything:
        raise typer.BadParameter("say what to prune: --older-than or --max-size; or else --all")
    kinds = [each.value for each in Kind if each in (kind or Kind)]
    found = [each for each in pruning.entries() if each.kind in kinds]
    gone = pruning.chosen(found, older_than, max_size) if action is Action.prune else []
    gone, errors = (gone, []) if dry_run else pruning.remove(gone)
    left = list(set(found) - set(gone))
    result = {"version": VERSION, "folder": str(cache_folder()), "kinds": _totals(left, kinds)}
    if action is Action.prune:
        result |= {"dry_run": dry_run, "removed": _totals(gone, kinds)}
    print(json.dumps(result, indent=2) if form is Format.json else _text(result))
    if errors:
        raise DataError(f"{plural(len(errors), 'file')} could not be removed: {errors[0]}")


def _totals(entries: Sequence[pruning.Entry], kinds: Sequence[str]) -> dict[str, Any]:
    totals = {}
    for kind in kinds:
        own = [each for each in entries if each.kind == kind and not each.path.endswith(".lock")]
        times = [each.used for each in own]
        oldest, newest = (
            datetime.fromtimestamp(end(times), UTC).isoformat(timespec="seconds") if own else None
            for end in (min, max)
        )
        size = sum(each.size for each in own)
        totals[kind] = {"files": len(own), "bytes": size, "oldest": oldest, "newest": newest}
    return totals


def _text(result: dict[str, Any]) -> str:
    lines, title = [], "The cache is in"
    if "removed" in result:
        files, size = (
            sum(it[key] for it in result["removed"].values()) for key in ("files", "bytes")
        )
        verb, title = (
            ("Would remove", "Would be left in") if result["dry_run"] else ("Removed", "Left in")
        )
        lines.append(f"{verb} {plural(files, 'file')}, {byte_size(size)}.")
    rows = [["kind", "files", "size", "last used"]]
    for kind, each in result["kinds"].items():
        days = dict.fromkeys(each[end][:10] for end in ("oldest", "newest") if each[end])
        rows.append([kind, f"{each['files']:,}", byte_size(each["bytes"]), " to ".join(days)])
    return "\n".join([*lines, f"{title} {printable(result['folder'])}", table(rows, (0, 3))])
