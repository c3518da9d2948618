"""The folder where the program was started, whatever Hydra's `chdir` has done since."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from feedline.spec import yaml_file
from feedline.spec.tree import Fault


def hydra_run() -> Any:
    """The `hydra` node of the running @hydra.main program, or None."""
    holder = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    # Asking the singleton for its instance would create one.
    instance = type(holder)._instances.get(holder) if holder else None
    return None if instance is None or instance.cfg is None else instance.cfg.hydra


def launch_folder() -> Path:
    run = hydra_run()
    folder = Path(run.runtime.cwd) if run is not None else Path.cwd()
    return _parents_launch(folder) or folder


def _parents_launch(folder: Path) -> Path | None:
    """A child process starts in its parent's output folder, where Hydra left a record of the run.

    A shell's `cd` sets PWD and `os.chdir` does not, which tells a child from a program that
    someone started in an old output folder.
    """
    record = folder / ".hydra" / "hydra.yaml"
    with contextlib.suppress(Fault, OSError, KeyError, TypeError):
        if record.is_file() and Path(os.environ.get("PWD", "/")).resolve() != folder.resolve():
            run = yaml_file.load(record, str(record)).tree.plain()["hydra"]
            if run["job"]["chdir"] is not False and folder.samefile(run["runtime"]["output_dir"]):
                return Path(run["runtime"]["cwd"])
    return None
