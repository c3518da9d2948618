"""Stages that are written within a test."""

import itertools

import feedline

_numbers = itertools.count()


def plugin(base, **members):
    name = f"_slip_{next(_numbers)}"
    feedline.register(name)(type(name, (base,), members))
    return {"type": name}
