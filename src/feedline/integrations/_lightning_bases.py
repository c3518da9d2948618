"""Base classes for both `lightning.pytorch` and `pytorch_lightning`.

The two are one library under two names, and each takes only subclasses of its own classes.
"""

from __future__ import annotations

import importlib
from typing import Any

_PACKAGES: list[Any] = []
_errors: list[Exception] = []
for _name in ("lightning.pytorch", "pytorch_lightning"):
    try:
        _PACKAGES.append(importlib.import_module(_name))
    except Exception as error:  # An old copy under the unused name may fail in any way.
        _errors.append(error)
if not _PACKAGES:
    raise ImportError('this needs Lightning: pip install "feedline[lightning]"') from _errors[0]


class _Default:
    """A hook as the Trainer's own package has it.

    The other's would count as an override, and be called in place of the module's hook.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, data: Any, owner: type) -> Any:
        trainer = getattr(data, "trainer", None)
        package = next((p for p in _PACKAGES if isinstance(trainer, p.Trainer)), _PACKAGES[0])
        return getattr(package.LightningDataModule, self._name).__get__(data, owner)


class LightningDataModule(*(each.LightningDataModule for each in _PACKAGES)):  # type: ignore[misc]
    prepare_data = _Default()
    on_before_batch_transfer = _Default()
    transfer_batch_to_device = _Default()
    on_after_batch_transfer = _Default()


class Callback(*(each.Callback for each in _PACKAGES)):  # type: ignore[misc]
    pass
