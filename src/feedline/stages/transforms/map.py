from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self

import pydantic

from feedline.contract import Chunk, Natural, Target, Transform, register
from feedline.contract.options import imported
from feedline.contract.stalls import follow, followed
from feedline.contract.transform import may_refill, takes_rng
from feedline.data import samples
from feedline.data.columns import Table
from feedline.stages.transforms._calls import Call, Values
from feedline.stages.transforms._processes import Pool
from feedline.util.code import code_digest
from feedline.util.keys import without_args


@register("map")
class Map(Transform):
    """Call a function on each sample, a dict, and go on with the dict that it returns.

    A function with a parameter `rng` is handed a NumPy generator that follows the seed, the epoch
    and the sample. It runs on the fetching threads, or in `processes`.
    """

    class Config(Transform.Config):
        fn: Target = pydantic.Field(description="The function, as module:name.")
        args: dict[str, Any] = pydantic.Field({}, description="Keyword arguments for it.")
        batched: bool = pydantic.Field(
            False, description="Give it many samples at once, as a dict of lists."
        )
        reads: list[str] | None = pydantic.Field(
            None,
            min_length=1,
            description="The only fields that it is given, and that are read for it. With writes, "
            "the others pass by; without, its result is the whole sample.",
        )
        writes: list[str] | None = pydantic.Field(
            None,
            min_length=1,
            description="The only fields that it adds or changes. The plan can then use the "
            "others without running it.",
        )
        processes: Natural = pydantic.Field(
            0, le=1024, description="Processes to run it in, for code that holds the GIL."
        )
        seed_globals: bool = pydantic.Field(
            False,
            description="Seed the global generators of torch, NumPy and random before each call, "
            "so that code which draws from them replays. It needs processes.",
        )

        @pydantic.model_validator(mode="after")
        def _check_seeding(self) -> Self:
            if self.seed_globals and not self.processes:
                raise ValueError(
                    "seed_globals needs processes: 1 or more, since threads share the global "
                    "generators with each other and with the model"
                )
            return self

    incidental = frozenset({"processes"})
    examples = ({"fn": "builtins:dict"}, {"fn": "builtins:dict", "batched": True})

    _call: Call | None = None
    _pool: Pool | None = None

    def reads(self) -> Collection[str] | None:
        return self.config.reads  # type: ignore[no-any-return]

    def writes(self) -> Collection[str] | None:
        return self.config.writes  # type: ignore[no-any-return]

    @property
    def random(self) -> bool:
        return self.config.seed_globals or (self._call is not None and self._call.random)

    def fingerprint(self) -> Any:
        assert self._call is not None
        return code_digest(self.config.fn, self._call.function, self._call.folder)

    def signature(self) -> dict[str, Any]:
        return without_args(super().signature())

    def open(self) -> None:
        config = self.config
        if not callable(function := imported(self, config.fn, "fn")):
            raise self.fault("bad-import", f"cannot call {config.fn}", "name a function", "fn")
        random, folder = takes_rng(function), self.context.folder(("stages", self.name, "fn"))
        self._call = Call(
            config.fn, config.args, config.batched, config.writes, random, function, folder
        )
        if config.processes:
            sent = replace(self._call, function=None, seed_globals=config.seed_globals)
            self._pool = Pool(config.processes, sent)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def compute(self, table: Table, chunk: Chunk) -> Table:
        assert self._call is not None
        count = chunk.row_count
        seeds = self.seeds(chunk) if self.random else [0] * count
        tasks: list[tuple[Values, int]]
        if self.config.batched:
            lists = {name: samples.values(name, column) for name, column in table.items()}
            tasks = [
                ({name: each[start:stop] for name, each in lists.items()}, seeds[start])
                for start, stop in pairwise(self._groups(chunk))
            ]
        else:
            tasks = list(zip(samples.of(table, count), seeds, strict=True))
        copy, pool = not may_refill(self), self._pool
        found = pool.map(tasks, follow, copy) if pool else self._call(followed(tasks), copy)
        made = samples.table(found)
        if self.config.batched:
            return {name: [v for part in parts for v in part] for name, parts in made.items()}  # type: ignore[union-attr]
        return made

    def _option_naming(self, name: str) -> list[str]:
        return ["reads"] if self.config.reads else []

    def _groups(self, chunk: Chunk) -> list[int]:
        """Return the bounds of the rows in each call. A generator serves a batch or a sample."""
        if chunk.batches is not None:
            return list(chunk.batches.tolist())
        count = chunk.row_count
        size = 1 if self.random else max(-(-count // max(self.config.processes, 1)), 1)
        return [*range(0, count, size), count]
