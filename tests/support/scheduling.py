"""The reference and the random graphs, with schedules, `copies` and `balance`."""

import math
from itertools import chain, count, islice

from support.graphs import RandomGraph
from support.reference import Node, key_of, shuffled, splitmix
from support.streams import LanedGraph


class Row(list):
    """Packed tokens, with the stage and the length that they were packed by."""

    def __init__(self, tokens, stage, length):
        super().__init__(tokens)
        self.stage, self.length = stage, length


def of_one_length(items, sizes, any_stage=False):
    """Yield windows, each of which ends early at a row whose length is new."""
    held = []
    for size in sizes:
        window, lengths = [], {}
        for item in islice(chain(held, items), None if size == "all" else size):
            row, held = item[0] if isinstance(item, tuple) else item, []
            packed = isinstance(row, Row)
            if packed and lengths.setdefault(any_stage or row.stage, row.length) != row.length:
                held = [item]
                break
            window.append(item)
        if not window:
            return
        yield window


class ScheduledNode(Node):
    given = 0

    def now(self, option, ahead=0):
        """Return the option's value for the next item, or for one that is further ahead."""
        passed = [
            entry
            for entry in self.options.get("schedule", [])
            if math.ceil(entry["at"] / self.lanes) <= self.given + ahead
        ]
        return [self.options, *passed][-1][option]

    def start(self):
        items, copies = super().start(), self.options.get("copies", 1)
        return (item for item in items for _ in range(copies))

    def shuffle(self, key, items):
        sizes = (self.options.get("window", "all") for _ in count())
        for number, window in enumerate(of_one_length(items, sizes)):
            yield from shuffled(splitmix(key, number), window)

    def batch(self, key, items):
        for window in of_one_length(items, (self.now("size") for _ in count()), any_stage=True):
            if len(window) == self.now("size") or not self.options.get("drop_last"):
                self.given += 1
                yield tuple(window)

    def pack(self, key, items):
        options, name = self.options, self.identity[1]
        items = ([*item, options["eos"]] if "eos" in options else item for item in items)
        if options.get("method") == "best_fit":
            size = None if options["window"] == "all" else options["window"]
            while window := list(islice(items, size)):
                yield from self.regrouped(window, "length", self.fitted, lambda row: row.documents)
            return
        held, overlap = [], options.get("overlap", 0)
        for item in items:
            held += item
            while len(held) >= (length := self.now("length")) + overlap:
                self.given += 1
                yield Row(held[: length + overlap], name, length)
                held = held[length:]

    def fitted(self, window, length):
        pieces = []
        for item in window:
            cut = [item[at : at + length] for at in range(0, len(item), length)]
            rule = self.options["too_long"]
            pieces += cut if rule == "split" or len(cut) == 1 else cut[: rule == "truncate"]
        numbers = [[at] * len(piece) for at, piece in enumerate(pieces)]
        for found in self.best_fit(numbers, length, "error"):
            documents = [pieces[at] for at in dict.fromkeys(found)]
            row = Row(chain(*documents), self.identity[1], length)
            row.documents = documents
            yield row

    def regrouped(self, window, option, group, parts):
        """Group a window. At each entry, what is left of it is taken apart and grouped again."""
        made, left = [], list(group(window, self.now(option)))
        while left:
            made.append(left.pop(0))
            if (value := self.now(option, len(made))) != self.now(option, len(made) - 1):
                left = list(group([each for item in left for each in parts(item)], value))
        self.given += len(made)
        return made

    def balance(self, key, items):
        size, run = self.options["window"], self.options["run_length"] if self.lanes == 1 else 1
        given = 0

        def cost(batch):
            width = getattr(batch[0], "length", 0) + self.overlap(batch[0])
            width = width or max(map(len, batch))
            return len(batch) * width * (width + self.options.get("token_cost", 24_576))

        for window in of_one_length(items, (size - given % size for _ in count())):
            window.sort(key=cost)
            head = min(-given % run, len(window))
            stop = head + (len(window) - head) % run
            runs = [window[at : at + run] for at in range(stop, len(window), run)]
            runs = shuffled(splitmix(key_of(self.shared, given // size), 0), runs)
            given += len(window)
            yield from chain(window[:head], *runs, window[head:stop])

    @staticmethod
    def overlap(row):
        return len(row) - row.length if isinstance(row, Row) and len(row) > row.length else 0


class WithSchedules:
    """Adds the new options. Without `modelled`, also those that the reference does not have."""

    modelled = True

    def _packing(self):
        return {**super()._packing(), "schedule": schedule(self.random, "length", [4, 9, 16], 40)}

    def _permuter(self, level, depth):
        pick = self.random.choice
        if level == "batches" and pick([True, False]):
            run, below = pick([1, 2, 3]), self.make(level, depth - 1)
            return self._add(type="balance", input=below, run_length=run, window=run * pick([1, 4]))
        if not self.whole and pick([True, False, False]):
            below = self.make(level, depth - 1)
            return self._add(type="repeat", input=below, copies=pick([2, 3]), times=pick([1, 2]))
        return super()._permuter(level, depth)

    def _add(self, **options):
        if options["type"] == "batch":
            options["schedule"] = schedule(self.random, "size", [1, 3, 4, 6], 12)
        if options["type"] == "bucketize" and self.modelled:
            options.pop("pad_to_multiple", None)
        elif options["type"] == "bucketize":
            options["schedule"] = schedule(self.random, "budget", [8, 20, 50], 12)
        return super()._add(**options)


def schedule(draw, option, values, reach):
    points = sorted(draw.sample(range(reach), draw.choice([0, 1, 1, 2, 3])))
    return [
        {"at": at, option: value} for at, value in zip(points, draw.sample(values, 3), strict=False)
    ]


class ScheduledGraph(WithSchedules, RandomGraph):
    pass


class EditedGraph(ScheduledGraph):
    modelled = False


class ScheduledLanes(WithSchedules, LanedGraph):
    def make(self, level, depth):
        # Each lane plans all of it, so it is kept small.
        return super().make(level, max(depth - 1, 0))

    def _add(self, **options):
        options.pop("max", None)  # Or a filter might keep nothing of a later phase, for ever.
        if "copies" in options or options["type"] == "balance":
            return RandomGraph._add(self, **options)
        return super()._add(**options)
