"""Megatron runs on tiny corpora, and a slow, plain model of their order."""

import json

import numpy as np
from support.commands import invoke
from support.helpers import run, write_megatron


def corpora(folder, lengths):
    """Write a prefix for each list of lengths. Prefix i holds 10,000 * (i + 1) + 0, 1, 2, ..."""
    prefixes = [folder / f"corpus{at}" for at in range(len(lengths))]
    for at, (prefix, each) in enumerate(zip(prefixes, lengths, strict=True)):
        write_megatron(prefix, documents(each, at))
    return prefixes


def documents(lengths, at=0):
    tokens = 10_000 * (at + 1) + np.arange(sum(lengths))
    return [each.tolist() for each in np.split(tokens, np.cumsum(lengths)[:-1])]


def data_path(prefixes, weights):
    return (
        [x for pair in zip(weights, prefixes, strict=True) for x in pair] if weights else prefixes
    )


def importing(spec, *own, **arguments):
    """Run the command. Keywords are Megatron's arguments, and True is a switch."""
    words = []
    for name, value in arguments.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [] if value is None else [f"--{name.replace('_', '-')}", *values]
    return invoke("import", "megatron", "--to", spec, *own, "--", *words)


def imported(spec, *own, **arguments):
    done = importing(spec, *own, **arguments)
    assert done.returncode == 0, done.stderr
    return spec


def rows_of(spec, *args, **options):
    return [row for batch in run(spec, *args, **options) for row in batch["input_ids"]]


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def gpt_rows(texts, length, asked, seed):
    """Return all rows of one prefix's data set."""
    total, epochs = sum(map(len, texts)), 1
    while asked and epochs * total < asked * length + 1:
        epochs += 1
    before = ((epochs - 1) * total - 1) // length
    apart = epochs > 1 and asked - before < int(0.8 * ((total - 1) // length))
    generator = np.random.RandomState(seed)

    def shuffled(items, border):
        parts = [items[:border], items[border:]] if apart else [items]
        return [part[at] for part in parts for at in generator.permutation(len(part))]

    tokens = [token for text in shuffled(texts * epochs, -len(texts)) for token in text]
    rows = [tokens[at : at + length + 1] for at in range(0, len(tokens) - length, length)]
    return shuffled(rows, before)
