"""Random graphs of ordering stages, over small numbered corpora."""

import random

from support.helpers import numbered, write_megatron


def unpadded(item):
    """Return a delivered item as the reference has it: tokens, or a tuple of rows of tokens."""
    ids = item["input_ids"]
    rows = [
        [token for token in row if token] for row in (ids if ids.dim() == 2 else ids[None]).tolist()
    ]
    return tuple(rows) if ids.dim() == 2 else rows[0]


class RandomGraph:
    """With `whole`, every sample is read exactly once, so that all can be accounted for."""

    def __init__(self, folder, seed, whole=False):
        self.folder, self.random, self.whole = folder, random.Random(seed), whole
        self.stages, self.documents = {}, {}
        self.packing = self._packing()
        self.output = self.make(self.random.choice(["samples", "rows", "batches", "batches"]), 3)
        runner = {"workers": self.random.choice([0, 0, 2]), "uneven": "keep"}
        self.spec = {"seed": seed, "stages": self.stages, "runner": runner}

    def make(self, level, depth):
        draw = self.random.random()
        if depth and draw < 0.35:
            return self._mixer(level, depth)
        if depth and draw < 0.65:
            return self._permuter(level, depth)
        pick = self.random.choice
        if level == "samples":
            return self._source()
        if level == "rows":
            return self._add(**self.packing, input=self.make("samples", depth))
        if pick([True, False]):
            below = self.make(pick(["samples", "rows"]), depth)
            return self._add(
                type="batch", input=below, size=pick([1, 2, 5]), drop_last=pick([True, False])
            )
        shape = pick([{}, {"mode": "clipping"}, {"pad_to_multiple": 4}, {"max_samples": 3}])
        return self._add(
            type="bucketize",
            input=self.make("samples", depth),
            budget=pick([9, 16, 40]),
            window=pick([1, 4, 11, "all"]),
            too_long=pick(["drop", "truncate"]),
            shuffle_batches=pick([True, False]),
            **shape,
        )

    def _packing(self):
        pick = self.random.choice
        options = {"type": "pack", "length": pick([3, 8, 13]), **pick([{}, {"eos": 999}])}
        fitted = {"method": "best_fit", "window": pick([3, 10, "all"])}
        fitted["too_long"] = pick(["drop", "truncate", "split"])
        return {**options, **pick([{}, {"overlap": 1}, fitted])}

    def _source(self):
        pick, number = self.random.choice, len(self.documents) + 1
        lengths = [pick([0, 1, 2, 3, 5, 6, 8, 11, 19]) for _ in range(self.random.randint(14, 30))]
        documents = numbered(number, lengths)
        stage = write_megatron(self.folder / f"graph{number}", documents, "int64")
        name = self._add(
            **stage, shuffle=pick([True, False]), **pick([{}, {}, {"slice": [0.1, 0.85]}])
        )
        self.documents[name] = documents
        return name

    def _mixer(self, level, depth):
        pick = self.random.choice
        names = [self.make(level, depth - 1) for _ in range(pick([1, 2, 2, 3]))]
        options = {"type": pick(["concat", "round_robin", "random_mix", "blend", "blend"])}
        if options["type"] in ("concat", "round_robin"):
            options["inputs"] = names
        else:
            options["weights"] = {name: pick([1, 2, 0.3, 7]) for name in names}
            if len(names) == 3 and not self.whole:
                options["weights"][pick(names)] = pick([0, 1])
        if options["type"] == "blend":
            options["unit"] = pick(["items", "tokens"])
        options["on_exhausted"] = "continue" if self.whole else pick(["stop", "continue", "repeat"])
        if options["on_exhausted"] == "repeat":
            options["max_passes"] = pick([0.5, 1, 2, 2.25])
        return self._add(**options, run_length=pick([1, 1, 3]))

    def _permuter(self, level, depth):
        pick = self.random.choice
        choices = [{"type": "shuffle", "window": pick([2, 7, "all"])}]
        choices += [{"type": "filter", "field": "input_ids", "min": 2, "max": 60}]
        if not self.whole:
            choices += [
                {"type": "take", "count": pick([6, 17])},
                {"type": "repeat", "times": pick([2, 1.5])},
            ]
        return self._add(**pick(choices), input=self.make(level, depth - 1))

    def _add(self, **options):
        name = f"{options['type']}{len(self.stages)}"
        self.stages[name] = options
        return name
