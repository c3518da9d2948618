"""Turn a stage's options into the things that they name."""

from __future__ import annotations

from typing import Any

from feedline.contract.stage import Stage
from feedline.data.fields import Field
from feedline.util import imports


def imported(stage: Stage, target: str, *option: str | int) -> Any:
    """Return the object that the option at the key `option` names, as `module:name`."""
    try:
        return imports.load(target, [stage.context.folder(("stages", stage.name, *option))])
    except Exception as error:
        message = f"cannot import {target}: {type(error).__name__}: {error}"
        help = "the module must be installed, or lie in the folder where paths start"
        raise stage.fault("bad-import", message, help, *option) from error


def need_key(stage: Stage, name: str, *option: str | int) -> Field:
    """Return a field to group by, which must hold one value for each sample."""
    if (found := stage.need(name, *option)).shape:
        message = f'cannot group by "{name}", which is a sequence: {found}'
        raise stage.fault("bad-field", message, "name a field of text or numbers", *option)
    return found
