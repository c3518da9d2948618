"""The ordering stages as plain generators, one item at a time.

A sample is a list of tokens, and so is a packed row. A batch is a tuple of either.
"""

import copy
import hashlib
import math
from fractions import Fraction
from itertools import count, cycle, islice

import numpy as np


def key_of(*parts):
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def splitmix(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def uniform(key, counter):
    return (splitmix(key, counter) >> 11) / 2**53


def shuffled(key, items):
    items = list(items)
    for i in reversed(range(1, len(items))):
        j = int(uniform(key, i) * (i + 1))
        items[i], items[j] = items[j], items[i]
    return items


def windows(items, size):
    while window := list(islice(items, None if size == "all" else size)):
        yield window


def tokens_in(item):
    return sum(map(len, item)) if isinstance(item, tuple) else len(item)


class Node:
    """A stage of a spec. `documents` holds the samples of each source, by name."""

    def __init__(self, spec, name, documents, epoch=0, lane=0, lanes=1):
        self.options = options = spec["stages"][name]
        self.identity = spec.get("seed", 0), name, epoch
        self.documents = documents.get(name)
        names = (
            options.get("inputs") or options.get("weights") or filter(None, [options.get("input")])
        )
        self.names = list(names)
        self.lane, self.lanes = lane, lanes
        if options["type"] == "lanes":
            self.names, lanes = self.names * options["count"], options["count"]
        self.inputs = [
            type(self)(spec, each, documents, epoch, at if lanes != self.lanes else lane, lanes)
            for at, each in enumerate(self.names)
        ]
        self.passes = 0

    def start(self):
        """Begin the next pass, here and in all that feeds this stage."""
        key, self.passes = key_of(*self.identity, self.passes), self.passes + 1
        self.shared, kind = key, self.options["type"]
        key = key_of(key, "lane", self.lane) if self.lanes > 1 else key
        if kind == "lanes":
            return (next(each) for each in cycle([each.start() for each in self.inputs]))
        if self.options.get("stream"):
            return self.streamed(key, self.shared, self.passes - 1)
        if kind == "megatron":
            return self.indexed(self.shared, self.passes - 1)
        if kind in ("concat", "round_robin", "random_mix", "blend"):
            repeats = self.options.get("on_exhausted") == "repeat"
            most = self.options.get("max_passes", math.inf) if repeats else 1
            return self.mix(key, [each.repeated(most) for each in self.inputs])
        if kind == "repeat":
            return self.inputs[0].repeated(self.options.get("times", math.inf))
        return getattr(self, kind)(key, *[each.start() for each in self.inputs])

    def repeated(self, times):
        def one_pass(lap):
            if lap + 1 <= times:
                return self.start()
            size = len(list(copy.deepcopy(self).start()))
            return islice(self.start(), math.floor((Fraction(str(times)) - lap) * size))

        def passes(items):
            for lap in count(1):
                yield from items
                if lap >= times:
                    return
                items = one_pass(lap)

        return passes(one_pass(0))

    def indexed(self, key, lap):
        low, high = (
            round(Fraction(str(x)) * len(self.documents)) for x in self.options.get("slice", [0, 1])
        )
        kept = self.documents[low:high]
        turn = next(m for m in count(len(kept)) if math.gcd(m, self.lanes) == 1)
        for at, item in enumerate(shuffled(key, kept) if self.options.get("shuffle") else kept):
            if (at + lap * turn) % self.lanes == self.lane:
                yield item

    def streamed(self, key, shared, lap):
        """`documents` has a `support.streams.File` for each file."""
        width = (self.options.get("shuffle") or {}).get("blocks")
        files = shuffled(shared, self.documents) if width else self.documents
        total, stretch = max(sum(file.size for file in files), 1), (self.lane - lap) % self.lanes

        def mine(byte):
            return min(math.floor(Fraction(byte) * self.lanes / total), self.lanes - 1) == stretch

        waiting, start = [], 0
        for file in files:
            waiting.append(file.blocks(start, mine, Fraction(total, self.lanes)))
            start += file.size
        opened = []
        for number in count(1):
            opened = [rest[1:] for rest in opened if rest[1:]]
            while waiting and len(opened) < (width or 1):
                opened += filter(None, [waiting.pop(0)])
            if not opened:
                return
            rows = [row for blocks in opened for row in blocks[0]]
            yield from shuffled(key_of(key, number), rows) if width else rows

    def mix(self, key, streams):
        options, kind = self.options, self.options["type"]
        written = list(options.get("weights", dict.fromkeys(self.names, 1)).values())
        active = [at for at, weight in enumerate(written) if weight]
        base, taken = [0.0] * len(streams), [0] * len(streams)
        if self.lanes > 1:
            base = [uniform(key_of(key, "credit"), at) for at in range(len(streams))]
        given = since = 0
        pick = -1
        for turn in count():
            if not active:
                return
            total = np.sum(np.array([written[at] for at in active], float))
            shares = {at: written[at] / total for at in active}
            if kind == "concat":
                pick = active[0]
            elif kind == "round_robin":
                pick = next((at for at in active if at > pick), active[0])
            elif kind == "random_mix":
                edges = np.cumsum(list(shares.values()))
                pick = active[sum(uniform(key, turn) >= edge for edge in edges[:-1])]
            else:
                behind = [
                    base[at] + shares[at] * (max(given, 1) - since) - taken[at] for at in active
                ]
                pick = active[behind.index(max(behind))]
            for _ in range(options.get("run_length", 1)):
                item = next(streams[pick], None)
                if item is None:
                    if kind != "concat" and options.get("on_exhausted", "stop") == "stop":
                        return
                    for at in active:
                        base[at] += shares[at] * (given - since)
                    since = given
                    active.remove(pick)
                    break
                amount = tokens_in(item) if options.get("unit") == "tokens" else 1
                taken[pick] += amount
                given += amount
                yield item

    def shuffle(self, key, items):
        for number, window in enumerate(windows(items, self.options.get("window", "all"))):
            yield from shuffled(splitmix(key, number), window)

    def take(self, key, items):
        yield from islice(items, self.options["count"])

    def filter(self, key, items):
        low, high = self.options.get("min", 0), self.options.get("max", math.inf)
        yield from (item for item in items if low <= tokens_in(item) <= high)

    def batch(self, key, items):
        for window in windows(items, self.options["size"]):
            if len(window) == self.options["size"] or not self.options.get("drop_last"):
                yield tuple(window)

    def pack(self, key, items):
        options = self.options
        length, overlap = options["length"], options.get("overlap", 0)
        items = ([*item, options["eos"]] if "eos" in options else item for item in items)
        if options.get("method") == "best_fit":
            for window in windows(items, options["window"]):
                yield from self.best_fit(window, length, options["too_long"])
            return
        held = []
        for item in items:
            held += item
            while len(held) >= length + overlap:
                yield held[: length + overlap]
                held = held[length:]

    @staticmethod
    def best_fit(window, length, too_long):
        pieces = []
        for item in window:
            cut = [item[at : at + length] for at in range(0, len(item), length)]
            pieces += cut if too_long == "split" or len(cut) == 1 else cut[: too_long == "truncate"]
        rows = []
        for at in sorted(range(len(pieces)), key=lambda at: -len(pieces[at])):
            # Of equally full rows, the one that was added to last.
            fitting = [row for row in reversed(rows) if len(row[1]) + len(pieces[at]) <= length]
            row = max(fitting, key=lambda row: len(row[1]), default=(at, []))
            rows = [each for each in rows if each is not row] + [(row[0], row[1] + pieces[at])]
        return [tokens for _, tokens in sorted(rows)]

    def bucketize(self, key, items):
        options = self.options
        budget, size, multiple = (
            options["budget"],
            options["window"],
            options.get("pad_to_multiple", 1),
        )
        edge = min if options.get("mode") == "clipping" else max

        def fits(batch):
            width = math.ceil(max(edge(map(len, batch)), 1) / multiple) * multiple
            return width * len(batch) <= budget and len(batch) <= options.get(
                "max_samples", math.inf
            )

        def finished(batch):
            return tuple(item[: edge(map(len, batch))] for item in batch)

        held = []
        for number in count(1):
            fresh = list(islice(items, None if size == "all" else size))
            last = size == "all" or len(fresh) < size
            if options["too_long"] == "truncate":
                fresh = [item[: budget // multiple * multiple] for item in fresh]
            window = held + [item for item in fresh if fits([item]) and (item or edge is max)]
            batches = []
            for item in window if size == 1 else sorted(window, key=len):
                if batches and fits([*batches[-1], item]):
                    batches[-1].append(item)
                else:
                    batches.append([item])
            unfilled = batches and (size == 1 or fits([*batches[-1], batches[-1][-1]]))
            held = batches.pop() if unfilled and not last else []
            if size != 1 and options.get("shuffle_batches", True):
                batches = shuffled(splitmix(key_of(key, number), 0), batches)
            yield from map(finished, batches)
            if last:
                return
