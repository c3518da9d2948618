"""Stages that are written within a test."""

import itertools
from dataclasses import replace

import feedline

_numbers = itertools.count()


def plugin(base, **members):
    name = f"_slip_{next(_numbers)}"
    feedline.register(name)(type(name, (base,), members))
    return {"type": name}


def as_batches(stage):
    """The `describe` of a stage that makes batches."""
    return replace(stage.inputs[0].stream, level="batches", size=None)
