"""Adapters for training libraries, each in a module named after its library."""

from feedline.integrations.agreement import check_ranks
from feedline.integrations.gathering import Gathered, gather_state

__all__ = ["Gathered", "check_ranks", "gather_state"]
