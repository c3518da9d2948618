"""The name under which pickled loaders of the first release find their way back."""

from feedline.runner.loader import _unpack

__all__ = ["_unpack"]
