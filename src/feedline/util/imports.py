"""Import the code that a spec names.

Two specs may each have a module of one name beside them. The first folder's modules keep their
names. Those of a later folder with such a clash go into a package of their own, where `import`
looks in that folder before it looks in other specs'.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import AfterValidator

from feedline.util.keys import digest

# Ends a spec's folder on `sys.path`, so that a process that inherits the path knows them too.
_MARK = os.sep * 2
_PREFIX = "_feedline_"

_folders: set[Path] = set()
_packages: dict[str, Path] = {}
_names: dict[tuple[str, str], str] = {}


def _check(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise ValueError("write it as module:name, such as my_project.data:clean")
    return text


Target = Annotated[str, AfterValidator(_check)]


def load(target: str, folders: Iterable[Path]) -> Any:
    """Return `module` or `module:name`. An installed module goes before one in `folders`."""
    module, _, name = target.partition(":")
    found = importlib.import_module(located(module, folders))
    return reduce(getattr, name.split(".") if name else (), found)


def located(module: str, folders: Iterable[Path]) -> str:
    """Return the name in `sys.modules` of the module that a spec with these folders means."""
    own = list(dict.fromkeys(folder.resolve() for folder in folders))
    # They stay on the path, for the module's later imports and for worker processes.
    sys.path += [entry for folder in own if (entry := f"{folder}{_MARK}") not in sys.path]
    _folders.update(Path(each) for each in sys.path if str(each).endswith(_MARK))
    importlib.invalidate_caches()
    top = module.partition(".")[0]
    folder = next((each for each in own if _holds(each, top)), None)
    if folder is None or len(_folders) == 1:
        return module
    package = _PREFIX + digest(str(folder))[:12]
    if package not in _packages:
        if _home(top) in (None, folder) and not any(map(_clashes, folder.iterdir())):
            return module
        _set_apart(package, folder)
    return seen_from(package, module)


def seen_from(importer: str, module: str) -> str:
    """Return the name in `sys.modules` of what `import module` means inside another module."""
    package, (top, dot, rest) = importer.partition(".")[0], module.partition(".")
    if (folder := _packages.get(package)) is None or top == package:
        return module
    if (package, top) not in _names:
        home = _home(top) if _holds(folder, top) else None
        # What the program itself has imported from this folder is not imported a second time.
        shared = home is None or (home == folder and top in sys.modules)
        _names[package, top] = top if shared else f"{package}.{top}"
    return _names[package, top] + dot + rest


def written(module: str) -> str:
    """Return a module's name as specs write it."""
    return module.partition(".")[2] if module.startswith(_PREFIX) else module


def _holds(folder: Path, name: str) -> bool:
    return PathFinder.find_spec(name, [str(folder)]) is not None


def _home(name: str) -> Path | None:
    """Return the spec's folder from which a plain `import` takes a module, if it is one."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            places = spec.submodule_search_locations or [spec.origin or ""]
            home = Path(next(iter(places))).parent
            return home.resolve() if home.is_absolute() and home.resolve() in _folders else None
    return None


def _clashes(entry: Path) -> bool:
    name = entry.name.removesuffix(".py")
    if not name.isidentifier() or not (entry.suffix or os.path.isdir(entry)):  # noqa: PTH112
        return False
    taken = _home(name) not in (None, entry.parent)
    return taken and (entry.is_file() or any(entry.glob("*.py")))


def _set_apart(package: str, folder: Path) -> None:
    spec = ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(package, module_from_spec(spec))
    if not _packages:
        sys.meta_path.insert(0, _Apart)
    _packages[package] = folder


class _Apart(SourceFileLoader):
    """Finds the modules of a folder that is set apart, and gives them their own `import`."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
        super().exec_module(module)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None,
        fromlist: Sequence[str] = (), level: int = 0,
    ) -> ModuleType:  # fmt: skip
        own = name if level else seen_from(self.name, name)
        found = __import__(own, globals, locals, fromlist, level)
        return found if fromlist or own == name else sys.modules[".".join(own.split(".")[:2])]
