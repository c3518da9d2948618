"""Every stage type with the schema of its options, for the reference and for editors."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from feedline.builder.blueprint import failure
from feedline.contract import registry
from feedline.errors import FeedlineError, suggest
from feedline.util import imports

Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        metavar="MODULE",
        help="Import a module that registers stages, as `plugins:` does. It may be repeated.",
    ),
]


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    doc: str
    schema: dict[str, Any]

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())


def catalog(plugins: Sequence[str] | None, only: str | None = None) -> list[Entry]:
    """Describe one type, or all. Of all, a broken plugin's types are left out with a warning."""
    with redirect_stdout(sys.stderr):
        for module in plugins or ():
            try:
                imports.load(module, [Path.cwd()])
            except (Exception, SystemExit) as error:
                message = f'the plugin "{module}" cannot be imported: {failure(error)}'
                raise FeedlineError(message) from None
        if only is not None:
            return [_entry(only)]
        entries = []
        for name in sorted(registry.names()):
            try:
                entries.append(_entry(name))
            except FeedlineError as error:
                print(f"warning: {error}")
        return entries


def _entry(name: str) -> Entry:
    try:
        if stage := registry.lookup(name):
            # Not inherited: a base class's text is for those who write stages.
            doc = inspect.cleandoc(stage.__doc__ or "")
            return Entry(name, stage.kind, doc, stage.Config.model_json_schema())
    except (Exception, SystemExit) as error:
        raise FeedlineError(f'the plugin for type "{name}" is broken: {failure(error)}') from None
    help = suggest(name, registry.names(), "Types")
    raise FeedlineError(f'there is no stage type "{name}"; {help}')
