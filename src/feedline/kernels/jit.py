"""Compile a kernel on first use, once for each machine.

Every new container waits for this. Numba also compiles each NumPy function that a kernel calls,
and copies an inlined helper for each call, so the kernels that most pipelines need use few of
either, and fill arrays that a plain Python function has made.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from feedline.util.garbage import uncollected

# With torch loaded, collections during the start of Numba take over half a second.
with uncollected():
    import numba

F = TypeVar("F", bound=Callable[..., Any])
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_compiling = threading.RLock()
# A fork in the middle of a compilation would leave Numba's own lock taken for good.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


def inline(function: F) -> F:
    """Mark a helper that only kernels call."""
    return cast(F, numba.njit(**_OPTIONS, inline="always")(function))


def kernel(signature: str, allocates: bool = False) -> Callable[[F], F]:
    """Mark a loop to compile. One fixed signature keeps one entry in Numba's disk cache.

    Only one that `allocates` can make or return arrays. The rest skip Numba's reference counts.
    """
    options = {**_OPTIONS, "_nrt": allocates}

    def decorate(function: F) -> F:
        compiled: list[Callable[..., Any]] = []

        def call(*args: Any) -> Any:
            if not compiled:
                with _compiling:
                    if not compiled:
                        compiled.append(_compile(function, signature, options))
            return compiled[0](*args)

        return cast(F, call)

    return decorate


@uncollected()
def _compile(function: Callable[..., Any], signature: str, options: Any) -> Callable[..., Any]:
    dispatcher = numba.njit(**options)(function)
    with ExitStack() as held:
        # With no folder to write to, the kernel is compiled anew in each process.
        with suppress(RuntimeError, OSError):
            dispatcher.enable_caching()
            # Ranks that start together wait for the first one, then load what it compiled.
            held.enter_context(FileLock(Path(dispatcher.stats.cache_path) / "compile.lock"))
        try:
            _load_or_repair(dispatcher, signature)
        except Exception:
            # A full disk costs a compilation, not the run.
            dispatcher = numba.njit(**options)(function)
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return cast(Callable[..., Any], dispatcher)


def _load_or_repair(dispatcher: Any, signature: str) -> None:
    try:
        dispatcher.compile(signature)
    except Exception:
        # This empties a damaged cache, which would else cost every later run a compilation.
        dispatcher.recompile()
        dispatcher.compile(signature)
