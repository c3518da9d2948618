"""Adapters for training libraries, each in a module named after its library."""

from feedline.integrations.agreement import check_ranks

__all__ = ["check_ranks"]
