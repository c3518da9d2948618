"""Read what a Megatron-LM command line says about its data."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NoReturn

import numpy as np

from feedline.errors import FeedlineError
from feedline.util.text import decoded

SPLITS = ("train", "valid", "test")

_OLD_INTERVAL = 1000
_REFUSED = (
    *("mock-data", "sft", "fim-data", "fim-rate", "retro-project-dir", "retro-add-retriever"),
    *("multiple-validation-sets", "full-validation", "skip-train", "start-eval-at-iter"),
    *("phase-transition-iterations", "step-batch-size-schedule", "hybrid-context-parallel"),
    *("renormalize-blend-weights", "data-impl", "yaml-cfg"),
    *("dynamic-context-parallel", "sequence-packing-scheduler", "use-varlen-dataset"),
    "dataloader-inter-document-masking",
    *(f"{split}-weighted-split-paths{end}" for split in SPLITS for end in ("", "-path")),
)
_REQUIRED = ("seq-length", "micro-batch-size")
_COUNTS = (
    *_REQUIRED,
    *("global-batch-size", "eval-micro-batch-size", "eval-global-batch-size"),
    *("train-samples", "train-iters", "eval-interval"),
)


@dataclass(frozen=True)
class Split:
    name: str
    prefixes: list[str]
    weights: list[float] | None
    """Divided by their sum once."""
    shares: tuple[float, float]
    """The part of each prefix's sequences."""
    rows: int | None
    """How many the run asks for; None where that depends on its number of ranks."""
    batch_size: int


@dataclass(frozen=True)
class Run:
    splits: list[Split]
    length: int
    seed: int
    surplus: float
    doubts: list[str]
    """What Megatron's releases make different things of. Each bears on the split `valid` alone."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _fault(message)


def _fault(message: str) -> FeedlineError:
    return FeedlineError(f"in Megatron's arguments: {message}")


def read_run(arguments: Sequence[str]) -> Run:
    args = _parsed(arguments)
    sizes = _sizes(args)
    eval_batch = args.eval_micro_batch_size or args.micro_batch_size
    splits = [
        Split(name, *blend, shares, rows, args.micro_batch_size if name == "train" else eval_batch)
        for name, (blend, shares), rows in zip(SPLITS, _blends(args), sizes, strict=True)
        if blend[0] and shares[0] < shares[1] and rows != 0
    ]
    doubts = list(_doubts(args, sizes))
    return Run(splits, args.seq_length, args.seed, args.mid_level_dataset_surplus, doubts)


def _doubts(args: argparse.Namespace, sizes: list[int | None]) -> Iterator[str]:
    if sizes[1] != sizes[2] and not args.eval_interval:
        yield (
            f"The order of valid assumes --eval-interval {_OLD_INTERVAL}, which was Megatron's "
            "default. If the run evaluates only at its end, as in 0.21, give an interval above "
            "its number of steps."
        )
    if sizes[1] != sizes[2] and args.rampup_batch_size and args.train_samples:
        yield (
            "The order of valid counts the steps of --rampup-batch-size. Leave that out if the "
            "run's Megatron ignores it, as 0.21 does."
        )


def _parsed(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name in _COUNTS:
        parser.add_argument(f"--{name}", type=int)
    for name in ("split", "data-path", *(f"{split}-data-path" for split in SPLITS)):
        parser.add_argument(f"--{name}", nargs="*")
    for name in "data-args-path", "per-split-data-args-path", "dataloader-type":
        parser.add_argument(f"--{name}")
    parser.add_argument("--encoder-seq-length", type=int, dest="seq_length")
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--eval-iters", type=int, default=100)
    parser.add_argument("--rampup-batch-size", type=int, nargs=3)
    parser.add_argument("--mid-level-dataset-surplus", type=float, default=0.005)
    # Launchers that are driven by a config write names with underscores.
    words = [re.sub(r"^--[\w-]+", lambda m: m[0].replace("_", "-"), each) for each in arguments]
    args, others = parser.parse_known_args(words)
    _check_flags(words, {*(name.replace("_", "-") for name in vars(args)), *_REFUSED})
    named = {each.partition("=")[0] for each in others}
    refused = [f"--{name}" for name in _REFUSED if f"--{name}" in named]
    if args.dataloader_type not in (None, "single", "external"):
        refused.append(f"--dataloader-type {args.dataloader_type}")
    if refused:
        raise _fault(
            f"Feedline cannot follow {', '.join(refused)}, with which Megatron reads other batches "
            "or another order. Leave that out to get the order of a run without it."
        )
    for name in _COUNTS:
        value = getattr(args, name.replace("-", "_"))
        if value is None and name in _REQUIRED:
            raise _fault(f"--{name} is missing. Give all of the run's arguments, after --.")
        if value is not None and value < 1:
            raise _fault(f"--{name} must be at least 1, but is {value}")
    limits = {"seed": 2**32, "eval-iters": math.inf, "mid-level-dataset-surplus": math.inf}
    for name, limit in limits.items():
        if not 0 <= (value := getattr(args, name.replace("-", "_"))) < limit:
            raise _fault(f"--{name} must be at least 0 and below {limit}, but is {value}")
    return args


def _check_flags(words: Sequence[str], known: set[str]) -> None:
    """A damaged flag would pass for one of the many that say nothing about the data."""
    for word in words:
        found = re.match(r"\s*[-\u2010-\u2015\u2212]+([\w-]+)", word)
        name = found[1].replace("_", "-") if found else ""
        if name in known and word.partition("=")[0] != f"--{name}":
            raise _fault(
                f"{word!a} is not a flag. Write --{name} with two plain hyphens, as a word of its "
                "own. Look for quotes around it, or a space after a backslash."
            )


def _sizes(args: argparse.Namespace) -> list[int | None]:
    """Return the rows that the run asks of each split."""
    if (args.train_samples is None) == (args.train_iters is None):
        raise _fault("give one of --train-samples and --train-iters")
    if (batch := args.global_batch_size) is None:
        if args.train_iters:
            raise _fault(
                "--train-iters needs --global-batch-size. If the run had none, give its "
                "--micro-batch-size times its data-parallel size."
            )
        return [args.train_samples, *[None if args.eval_iters else 0] * 2]
    steps = args.train_iters or _steps(args.train_samples, batch, args.rampup_batch_size)
    one = args.eval_iters * (args.eval_global_batch_size or batch)
    evaluations = steps // (args.eval_interval or _OLD_INTERVAL) + 1
    return [args.train_samples or steps * batch, evaluations * one, one]


def _steps(samples: int, batch: int, ramp: list[int] | None) -> int:
    steps = consumed = 0
    if ramp:
        first, rise, span = ramp
        if not (0 < first <= batch and rise > 0 and span > 0) or (batch - first) % rise:
            raise _fault(
                "--rampup-batch-size takes a first size, a rise that leads from it to "
                f"--global-batch-size, and a number of samples, but is {first} {rise} {span}"
            )
        each = span / ((batch - first) // rise) if batch > first else math.inf
        while consumed <= min(span, samples):
            steps, consumed = steps + 1, consumed + first + int(consumed / each) * rise
    return steps + max(samples - consumed, 0) // batch


Blend = tuple[list[str], list[float] | None]


def _blends(args: argparse.Namespace) -> list[tuple[Blend, tuple[float, float]]]:
    apart = [getattr(args, f"{split}_data_path") or [] for split in SPLITS]
    given = [args.data_path, args.data_args_path, any(apart), args.per_split_data_args_path]
    if sum(map(bool, given)) != 1:
        raise _fault(
            "name the data in exactly one way: --data-path, --data-args-path, "
            "--per-split-data-args-path, or --train-data-path and its like"
        )
    if args.data_path or args.data_args_path:
        blend = _blend(args.data_path or _text(args.data_args_path).split())
        if not blend[0]:
            raise _fault(f"{args.data_args_path} names no data")
        return [(blend, shares) for shares in _shares(" ".join(args.split or ["969,30,1"]))]
    if args.split:
        raise _fault("--split cannot go with separate paths for train, valid and test")
    if path := args.per_split_data_args_path:
        try:
            found = json.loads(_text(path))
            lists = [found[split] or [] for split in SPLITS]
            apart = [each.split() if isinstance(each, str) else [*map(str, each)] for each in lists]
        except (ValueError, KeyError, TypeError) as error:
            raise _fault(
                f"{path} must be JSON with a list of paths for each of train, valid and test, "
                f"but reading it gave {error!r}"
            ) from None
    # Here Megatron passes over the weight of a lone prefix, and so asks it for no surplus.
    return [
        ((prefixes, weights if len(prefixes) > 1 else None), (0.0, 1.0))
        for prefixes, weights in map(_blend, apart)
    ]


def _blend(words: list[str]) -> Blend:
    """Read prefixes, or pairs of a weight and a prefix."""
    for word in words:
        _check_prefix(word)
    numbers = []
    for word in words[::2]:
        with suppress(ValueError):
            numbers.append(float(word))
    if not numbers:
        return [each.strip() for each in words], None
    if 2 * len(numbers) != len(words):
        raise _fault(f"give a weight before every prefix or before none, not: {' '.join(words)}")
    return [each.strip() for each in words[1::2]], _normalised(numbers, "the weights")


def _check_prefix(word: str) -> None:
    if word.endswith((".bin", ".idx")):
        message = f"a prefix has no suffix, so leave {word[-4:]} off {word}"
    elif re.match(r"\s*[\d.]+\s+\S", word):
        message = f'"{word}" is one word. Remove the quotes around the weights and paths.'
    else:
        return
    # Path's would raise on a whole blend, which is too long to be a file's name.
    if "://" not in word and not os.path.exists(f"{word}.idx"):  # noqa: PTH110
        raise _fault(message)


def _shares(text: str) -> list[tuple[float, float]]:
    parts: list[float] = []
    if re.search(r"\d[eE][-+]?\d", text):
        raise _fault(
            f'Megatron reads an exponent in --split "{text}" as a number of its own. Give the '
            "numbers that it used, with commas between them."
        )
    with suppress(ValueError):
        parts = [float(each) for each in re.split(r"[\s,/]+", text.strip("\"'[](), "))]
    if not 1 <= len(parts) <= 3:
        raise _fault(f'--split takes up to three numbers, such as 969,30,1, but is "{text}"')
    ends = accumulate(_normalised([*parts, 0, 0][:3], "the parts of --split"), initial=0.0)
    return list(pairwise(min(each, 1.0) for each in ends))


def _normalised(weights: list[float], what: str) -> list[float]:
    # NumPy's sum, as in Megatron: Python's adds in another order, and may differ in the last bit.
    if min(weights) < 0 or not 0 < (total := np.sum(weights, dtype=np.float64)) < math.inf:
        raise _fault(f"{what} must be finite, none below 0 and some above, but are {weights}")
    return [float(each / total) for each in weights]


def _text(path: str) -> str:
    try:
        return decoded(Path(path).read_bytes())
    except (OSError, UnicodeError) as error:
        raise _fault(f"{path} cannot be read: {error}") from None
