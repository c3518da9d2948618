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
        help = "the module must be installed, or be in the folder where paths start"
        raise stage.fault("bad-import", message, help, *option) from error


def need_key(stage: Stage, name: str, *option: str | int) -> Field:
    """Return a field to group by, which must hold one value for each sample."""
    if (found := stage.need(name, *option)).shape:
        message = f'cannot group by "{name}", which is a sequence: {found}'
        raise stage.fault("bad-field", message, "name a field of text or numbers", *option)
    return found


def check_held(stage: Stage, count: int, *option: str | int) -> None:
    """Refuse an option that makes a stage hold more of its input than memory can."""
    stream = stage.inputs[0].stream
    # A number beyond the end of a small input only means all of it.
    held, limit = (
        (count, 250_000_000) if stream.endless else (min(count, stream.size or 0), 4 * 10**9)
    )
    if held > limit:
        message = f"would hold {held:,} items at once, and the limit is {limit:,}"
        raise stage.fault("too-many-items", message, f"make {option[-1]} smaller", *option)
