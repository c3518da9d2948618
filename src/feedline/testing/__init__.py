"""Checks for stage authors."""

from feedline.testing.check import check_stage

__all__ = ["check_stage"]
