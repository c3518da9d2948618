"""The codes of warnings, which a spec's `ignore` and `validate --ignore` may name."""

from __future__ import annotations

from feedline.errors import suggest

_LISTED = """
abandoned-epoch ambiguous-output bare-loader class-per-rank double-token doubtful-header
doubtful-quotes dropped-mask dropped-media early-output few-files forced-transform ignored-edit
lane-memory large-download launcher-ranks lost-depth map-after-collate messages-as-text
missing-token mixed-splits no-labels no-lanes no-state not-a-length not-normalized
overlapping-slices packed-padding replay-differs shadowed-type shifted-labels source-restarts
stale-cache stale-index stalled table-in-one-row table-log text-among-numbers title-rows
uncut-segments undoes-blocks uneven-lanes unfinished-audio unknown-keys unknown-role unpaired-mask
unpinned unread-data unset-variable unused-field unused-option unused-stage unused-var unused-weight
unwritten-content useless-cache
"""
WARNINGS = frozenset(_LISTED.split())
PLUGIN = "plugin/"
"""Marks a plugin's own code, which cannot be known before the plugin gives the warning."""


def refusal(code: str) -> tuple[str, str] | None:
    """Return a message and help, if this is not the code of a warning."""
    if code in WARNINGS or code.startswith(PLUGIN):
        return None
    close = suggest(code, WARNINGS, "Codes").partition("Codes: ")[0]
    help = f"{close}Errors cannot be ignored. For a plugin's warning, write {PLUGIN}CODE"
    return f'no warning has the code "{code}"', help
