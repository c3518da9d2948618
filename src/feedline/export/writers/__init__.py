"""The formats that an export can write, one to a file."""

from __future__ import annotations

import importlib

from feedline.export.settings import Settings
from feedline.export.writers._base import Format


def format_for(settings: Settings) -> Format:
    module = importlib.import_module(f"{__name__}.{settings.format}")
    found: Format = module.Writer(settings)
    return found
