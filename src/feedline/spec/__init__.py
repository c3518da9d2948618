"""Reading a spec: YAML, Hydra composition, overrides, and where each value was written."""

from feedline.spec.fragment import is_fragment

__all__ = ["is_fragment"]
