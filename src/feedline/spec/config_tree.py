"""The folder of config groups that a spec file belongs to, and the merging of its files."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline.spec import yaml_file
from feedline.spec.choices import Entry, Override
from feedline.spec.interpolate import Resolver
from feedline.spec.memo import remembered
from feedline.spec.resolving import Context
from feedline.spec.source import Mark
from feedline.spec.tree import MAX_EXPANSION, Fault, Node, merge, nest, too_large

SUFFIXES = (".yaml", ".yml")
LEVELS = 4
"""How far above a file the top of its tree is looked for."""
_SPEC_VALUES = ("version", "seed", "output", "root", "plugins", "ignore")


def entries(tree: Node) -> list[Entry]:
    """Parse a file's defaults list, leaving out Hydra's own groups."""
    listed = tree.value.get("defaults")
    if listed is None or listed.value is None:
        return []
    if not isinstance(listed.value, list):
        raise _malformed("defaults must be a list", listed)
    found = (_entry(item) for item in listed.value)
    return [entry for entry in found if not entry.name.lstrip("/").startswith("hydra/")]


def _entry(item: Node) -> Entry:
    if not isinstance(item.value, dict):
        name, at, package = _name(item).partition("@")
        return Entry(name, item.at, package if at else None)
    if len(item.value) != 1:
        raise _malformed("an item of defaults has one group", item)
    [(key, choice)] = item.value.items()
    *words, target = key.split() or [""]
    name, at, package = target.partition("@")
    if not name.strip("/") or set(words) - {"optional", "override"}:
        raise _malformed('only "optional" and "override" can come before a group', item)
    options: str | list[str] | None = None
    if isinstance(choice.value, list):
        options = [_name(option) for option in choice.value]
    elif choice.value is not None:
        options = _name(choice)
    flags = "optional" in words, "override" in words
    return Entry(name, choice.at, package if at else None, True, options, *flags)


def _name(node: Node) -> str:
    if isinstance(node.value, dict | list) or node.value in (None, ""):
        raise _malformed("expected the name of a config", node)
    return node.value if isinstance(node.value, str) or not node.at else node.at.written()


def _malformed(message: str, node: Node) -> Fault:
    help = 'items look like "- base", "- data: web", "- override data: code" or "- _self_"'
    return Fault("bad-defaults", message, help, node.at)


@remembered
def config_file(stem: Path) -> Path | None:
    names = [str(stem)] if stem.suffix in SUFFIXES else [f"{stem}{end}" for end in SUFFIXES]
    return next((Path(os.path.normpath(n)) for n in names if os.path.isfile(n)), None)  # noqa: PTH113


class ConfigTree:
    """Finds and reads configs by their Hydra names, such as `data/web`."""

    def __init__(self, path: Path, launch: Path, *, relative: bool) -> None:
        self.path, self._launch, self._relative = path, launch, relative
        self._files: dict[Path, yaml_file.YamlFile] = {}
        self._options: dict[str, list[str]] = {}
        self._expanded: dict[tuple[str, ...], tuple[list[tuple[str, str]], dict[str, Any]]] = {}
        self.file = self._read(path)
        self.folders = [self._top(), *self._search_path()]
        self.primary = path.relative_to(self.folders[0]).as_posix().removesuffix(".yaml")
        self._found: dict[str, Path | None] = {self.primary: path}

    def _read(self, path: Path) -> yaml_file.YamlFile:
        if path not in self._files:
            name = os.path.relpath(path, self._launch) if self._relative else str(path)
            self._files[path] = yaml_file.load(path, name)
        return self._files[path]

    def reached(self) -> Iterator[tuple[Path, Entry]]:
        """The entries of the primary file, and of the files that it names by relative names."""
        paths = [self.path]
        for path in paths:
            try:
                listed = entries(self._read(path).tree)
            except Fault:
                continue  # Reported when composing, if the file is still chosen then.
            for entry in listed:
                yield path, entry
                for name in () if entry.name.startswith("/") else entry.configs():
                    if (found := config_file(path.parent / name)) and found not in paths:
                        paths.append(found)

    def _top(self) -> Path:
        """The nearest folder in which most of the names that start with `/` exist."""
        reached = list(self.reached())
        absolute = [entry for _, entry in reached if entry.name.startswith("/")]
        climbs = [p.parent / e.name for p, e in reached if e.name.startswith("../")]
        lowest = Path(os.path.commonpath([self.path.parent, *map(os.path.normpath, climbs)]))

        def score(folder: Path) -> int:
            files = (config_file(folder / name[1:]) for e in absolute for name in e.configs())
            groups = (folder / entry.name[1:] for entry in absolute if entry.is_group)
            found = sum(file not in (None, self.path) for file in files)
            return found + sum(bool(yaml_files(group)) for group in groups)

        return max([lowest, *lowest.parents][:LEVELS], key=score)

    def _search_path(self) -> list[Path]:
        listed, rest = self.file.tree.nearest(("hydra", "searchpath"))
        names = [] if rest else [str(item.value) for _, item in listed.items()]
        folders = [name.removeprefix("file://") for name in names]
        return [self._launch / folder for folder in folders if "://" not in folder]

    def find(self, name: str) -> Path | None:
        if name not in self._found:
            files = (config_file(folder / name) for folder in self.folders)
            self._found[name] = next(filter(None, files), None)
        return self._found[name]

    def load(self, name: str) -> yaml_file.YamlFile:
        return self._read(self.find(name) or self.folders[0] / name)

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            files = (file for top in self.folders for file in yaml_files(top / group))
            self._options[group] = sorted({file.stem for file in files})
        return self._options[group]

    def groups(self) -> list[str]:
        return sorted({f.parent.name for top in self.folders for f in top.glob("*/*.y*ml")})

    def defaults_at(self, name: str) -> Mark | None:
        listed = self.load(name).tree.value.get("defaults") if self.find(name) else None
        return listed.key_at if listed else None

    def entries(self, name: str) -> list[Entry]:
        return [self._without_dots(entry, name) for entry in entries(self.load(name).tree)]

    @staticmethod
    def _without_dots(entry: Entry, config: str) -> Entry:
        """Hydra would make a package of the dots in `../base`."""
        if not entry.name.startswith(("../", "./")):
            return entry
        name = posixpath.normpath(posixpath.join("/", posixpath.dirname(config), entry.name))
        steps = [step for step in entry.name.split("/") if step.strip(".")]
        package = ".".join(steps if entry.is_group else steps[:-1])
        return replace(entry, name=name, package=entry.package or package)

    def package(self, name: str) -> str | None:
        header = self.load(name).package
        if header is None or header == "_group_":
            return "_global_" if name == self.primary else None
        # Hydra's reading of these older keywords depends on the host program's version base.
        group, option = posixpath.split(name)
        return header.replace("_group_", group.replace("/", ".")).replace("_name_", option)

    def is_choice(self, override: Override) -> bool:
        """Whether an override picks from a config group, rather than setting a value."""
        group = override.key.partition("@")[0]
        if isinstance(override.value, dict):
            return False
        if not (options := self.options(group)):
            # All of a group's options may lie in its subfolders.
            nested = isinstance(override.value, str) and "/" in override.value
            return nested and self.find(f"{group}/{override.value}") is not None
        # A folder that happens to be called `output` must not capture `output=valid`.
        return group not in _SPEC_VALUES or override.options() in options

    def configs(
        self, choices: list[Override], faults: list[Fault]
    ) -> tuple[list[tuple[str, str]], dict[str, Any]]:
        """Return each config's name and package, in merging order, and every group's choice."""
        if not (choices or self.entries(self.primary)):
            return [(self.primary, (self.package(self.primary) or "").removeprefix("_global_"))], {}
        if (texts := tuple(each.at.source.text for each in choices)) not in self._expanded:
            from feedline.spec.adapter.defaults import expand

            self._expanded[texts] = expand(self, choices, faults)
        return self._expanded[texts]

    def compose(self, choices: list[Override], context: Context, faults: list[Fault]) -> Node:
        """Merge the primary file with what its defaults lists and `choices` bring in."""
        configs, context.choices = self.configs(choices, faults)
        tree, size, seen = Node({}, self.file.tree.at), 0, set()
        for name, package in configs:
            file = self.load(name)
            path = tuple(filter(None, package.split(".")))
            if name not in seen:
                faults += [replace(fault, path=(*path, *fault.path)) for fault in file.faults]
            elif (size := size + file.tree.size) > MAX_EXPANSION:
                raise too_large("defaults", file.tree.at)
            seen.add(name)
            own = file.tree.holding({k: v for k, v in file.tree.items() if k != "defaults"})
            tree = merge(tree, nest(path, own, own.at), Resolver(tree, context).opened)
        return tree

    def misread(self, choices: list[Override]) -> Iterator[Fault]:
        """Warn of the chosen files that Hydra itself would read in another way."""
        for name in dict(self.configs(choices, [])[0]):
            if name == self.primary or not (path := self.find(name)):
                continue
            file = self.load(name)
            if path.suffix != ".yaml":
                message, help = "Hydra does not find a .yml file", "rename it to .yaml"
                yield Fault("hydra-differs", message, help, file.tree.at, severity="warning")
            if file.hidden_header and self.package(name):
                message = "Hydra does not read this header, so it composes another config"
                help = "put it alone on the first line, and save as UTF-8 with no byte order mark"
                yield Fault("hydra-differs", message, help, file.hidden_header, severity="warning")


@remembered
def tree_of(spec: str | os.PathLike[str], launch: Path) -> ConfigTree:
    given = Path(os.path.expanduser(spec))  # noqa: PTH111 (Path's raises on an unknown user)
    path = Path(os.path.normpath(launch / given))
    return ConfigTree(path, launch, relative=not given.is_absolute())


def walk(top: Path, depth: int | None = None) -> Iterator[Path]:
    """Yield the YAML files under a folder, those nearer the top first.

    With a `depth`, links to folders of YAML files are followed. Others may lead to a data set.
    """
    for parent, folders, names in os.walk(top, followlinks=depth is not None):
        deeper = depth is None or len(Path(parent).parts) - len(top.parts) < depth
        folders[:] = sorted(n for n in folders if deeper and not _is_foreign(Path(parent, n)))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def _is_foreign(folder: Path) -> bool:
    """Hidden folders hold Hydra's records of past runs, and environments hold others' files."""
    hidden = folder.name.startswith(".") or folder.name in ("node_modules", "site-packages")
    if hidden or os.path.lexists(folder / "pyvenv.cfg"):
        return True
    if not folder.is_symlink():
        return False
    return not yaml_files(folder) or folder.parent.resolve().is_relative_to(folder.resolve())


@remembered
def yaml_files(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES)
    except (OSError, ValueError):
        return []
