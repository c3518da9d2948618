"""Find entries of `vars` that were probably meant to change another one."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator

from feedline.errors import KeyPath
from feedline.spec.tree import Fault, Node, dotted


def near_misses(root: Node, where: KeyPath, asked: Collection[KeyPath]) -> Iterator[Fault]:
    """`root` is the whole unresolved config, and `asked` the paths that the spec refers to."""
    node, rest = root.nearest(start := (*where, "vars"))
    if not rest:
        texts = [dotted(path) for path in asked]
        read = [
            f"{text[len(dotted(start)) :]}." for text in texts if text.startswith(dotted(start))
        ]
        # The rest of a larger config is never resolved, but may read them too.
        outside = " ".join(each.value for _, each in root.unresolved()) if where else ""
        read += [f"{each}." for each in re.findall(r"\bvars((?:\.[\w-]+)+)", outside)]
        yield from () if "." in read else _among(node, (), read)


def _among(node: Node, path: KeyPath, read: list[str]) -> Iterator[Fault]:
    entries: dict[str, Node] = node.value if isinstance(node.value, dict) else {}
    starts = {name: f".{dotted((*path, name))}." for name in entries}
    used = [name for name in entries if any(each.startswith(starts[name]) for each in read)]
    for name, entry in entries.items():
        if name in used:
            yield from () if starts[name] in read else _among(entry, (*path, name), read)
        elif entry.replaced is None and (
            meant := next((n for n in used if _close(name, n, _apart(entry, entries[n]))), None)
        ):
            own, other = (dotted(("vars", *path, each)) for each in (name, meant))
            message, help = f'nothing reads "{own}"', f'did you mean "{other}"?'
            at = ("vars", *path, name)
            yield Fault("unused-var", message, help, entry.key_at, at, True, "warning")


def _apart(one: Node, other: Node) -> bool:
    """Whether two entries come from different files or overrides."""
    return (one.key_at and one.key_at.source) is not (other.key_at and other.key_at.source)


def _close(name: str, other: str, apart: bool) -> bool:
    if re.sub(r"[\d_]*\d", "", name) == re.sub(r"[\d_]*\d", "", other):
        return False
    one, two = name.lower(), other.lower()
    alike = difflib.SequenceMatcher(None, one, two).ratio()
    # Side by side, names such as wiki_en and wiki_es are meant. Swapped or lost letters are not.
    slip = sorted(one) == sorted(two) or (abs(len(one) - len(two)) == 1 and alike > 0.85)
    return alike >= 0.75 and (slip or apart)
