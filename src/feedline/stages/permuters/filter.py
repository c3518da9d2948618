from __future__ import annotations

import math
from collections.abc import Collection, Coroutine, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np
import pydantic

from feedline.contract import (
    Chunk,
    InputConfig,
    LeftOut,
    Lookups,
    Stage,
    Step,
    Stream,
    Target,
    register,
)
from feedline.contract.bad_samples import bisected, sifted, skip_or_raise
from feedline.contract.declared import is_plugin
from feedline.contract.expression import Expression
from feedline.contract.lengths import check_path, check_values
from feedline.contract.options import imported, need_key
from feedline.contract.order import feeding
from feedline.contract.rounded import ROUNDED, OnceRounded
from feedline.contract.sieving import sieve
from feedline.contract.stalls import followed, watched
from feedline.contract.transform import may_refill
from feedline.data import columns
from feedline.data.copies import RefillError, copied
from feedline.data.fields import ANY, Field, find
from feedline.data.offsets import Array, Mask
from feedline.data.values import EXACT, as_named, is_tensor
from feedline.errors import DataError
from feedline.stages.permuters._excluded import Listed, fitting, read_list

_HASHED = frozenset({str, bytes, int, float, bool, type(None)})
_READ_AT_ONCE = 32
_DIGEST = "a list with the digest "


@register("filter")
class Filter(Lookups, OnceRounded):
    """Keep the items that pass a test, and count the rest as dropped.

    Bounds, values, `where` and `exclude` read only the fields that they name. A function reads
    every sample, on every rank.
    """

    class Config(InputConfig):
        field: str | None = pydantic.Field(None, description="The field to test.")
        min: float | None = pydantic.Field(
            None, description="The least value kept, or length for a sequence or text."
        )
        max: float | None = pydantic.Field(None, description="The greatest value or length kept.")
        values: list[bool | int | float | str | None] | None = pydantic.Field(
            None, min_length=1, description="The values kept."
        )
        fn: Target | None = pydantic.Field(
            None, description="module:function, given a sample, which returns whether to keep it."
        )
        where: str | None = pydantic.Field(
            None, description="An expression, in quotes. Samples for which it holds are kept."
        )
        exclude: str | None = pydantic.Field(
            None,
            description="A local text file, of up to 1 GiB, of samples to leave out: on each line "
            "a value of field, or with no field FILE:ROW, as `feedline peek` shows them. The end "
            "of a path is enough. It may be edited before a resume with allow_changes.",
        )

        @pydantic.model_validator(mode="after")
        def _check_test(self) -> Self:
            tests = (self.min, self.max, self.values) != (None, None, None)
            others = [each is not None for each in (self.fn, self.where, self.exclude)]
            if tests + sum(others) != 1 or (tests != (self.field is not None) and not others[2]):
                raise ValueError(
                    "give either field with min, max or values; or fn alone; or where alone; or "
                    "exclude, with or without field. For two of these, write two filters"
                )
            if self.min is not None and self.max is not None and self.min > self.max:
                raise ValueError("min is greater than max, so nothing would be kept")
            return self

    editable = frozenset({"exclude"})
    examples = (
        {"field": "input_ids", "min": 4},
        {"field": "label", "values": [0, 2]},
        {"where": "label != 1 and len(input_ids) > 3"},
    )

    _looked = False
    _where: Expression | None = None
    _listed = Listed()

    def describe(self) -> Stream:
        stream, config = self.inputs[0].stream, self.config
        for option, what in ("fn", "a function"), ("where", "where"), ("exclude", "exclude"):
            if getattr(config, option) is not None and stream.level != "samples":
                message = f"can give only single samples to {what}"
                raise self.fault("wrong-level", message, "put it before pack and batching", option)
        if config.where is not None:
            self._where = Expression(self, config.where, "where", test=True).like(self._where)
        if config.field is not None and config.exclude is not None:
            need_key(self, config.field, "field")
        elif config.field is not None:
            field = self.need(config.field, "field")
            if (config.min, config.max) != (None, None):
                check_path(self, config.field, "field")
                self._warn_of_rounding(field.filled or field)
            for at, value in enumerate(config.values or ()):
                if (field.kind == "text" or field.is_number) and (
                    value is not None and isinstance(value, str) == field.is_number
                ):
                    message = f'can never find {value!r} in "{config.field}", which is {field}'
                    help = "write text in quotes, and numbers without"
                    raise self.fault("bad-value", message, help, "values", at)
        return replace(stream if config.fn is None else stream.computed(), size=None)

    def asks(self) -> Collection[str]:
        if self.config.fn is not None:
            return list(self.stream.fields) or [ANY]
        if self._where:
            return list(self._where.fields)
        return [] if self.config.field is None else [self.config.field]

    def open(self) -> None:
        if self.config.fn is not None:
            self._function = imported(self, self.config.fn, "fn")
            self._makers = [each for each in feeding(self) if _runs_users_code(each)]
            self._together = not self._makers
        if self._where:
            self._where.open()
        if self.config.exclude is not None:
            self._listed = read_list(self)

    def signature(self) -> dict[str, Any]:
        found = super().signature()
        # A stage that replays a state has, in place of a path, the digest that was saved.
        if not found.get("exclude", _DIGEST).startswith(_DIGEST):
            found["exclude"] = _DIGEST + self._listed.digest
        return found

    def corrections(self) -> Mapping[int, str]:
        if self.config.field is None or self.config.exclude is not None:
            return {}
        if (field := self._key_field()).is_number and field.dtype == "bfloat16":
            return {1: "it compared the bits of bfloat16, and not the numbers"}
        if self._inexact and field.kind in ("object", "unknown") and not field.filled:
            return {1: "it did not find decimals such as 0.1 among its values"}
        return {1: ROUNDED} if self._large else {}

    def touched(self, held: Sequence[Chunk], asked: Collection[str]) -> str | None:
        field = self._key_field()
        decimals = self._inexact and field.kind == "object" and not field.filled
        self._note(decimals or field.dtype == "bfloat16")
        return super().touched(held, asked)

    @cached_property
    def _numbers(self) -> list[float]:
        return [each for each in self.config.values or () if isinstance(each, int | float)]

    @cached_property
    def _large(self) -> bool:
        return any(abs(each) >= EXACT for each in self._numbers)

    @cached_property
    def _values(self) -> frozenset[Any]:
        return frozenset(self.config.values)

    @cached_property
    def _inexact(self) -> list[float]:
        """The values that no decimal equals as they are written, such as 0.1 but not 0.5."""
        floats = (n for n in self._numbers if isinstance(n, float) and math.isfinite(n))
        return [n for n in floats if Decimal(str(n)) != n]

    def plan(self, step: Step, count: int) -> Chunk | None:
        if self.config.exclude is None:
            return sieve(self, step, count, self._test, "filtered")

        def unlisted(ahead: Chunk) -> tuple[Mask, Mask]:
            keep, bad = self._test(ahead)
            record = step.epoch.left_out.setdefault(self.name, LeftOut())
            return ~(record.decided(step.pass_, seen, ~(keep | bad)) | bad), bad

        seen = step.state.get("seen", 0)
        if (kept := sieve(self, step, count, unlisted, "excluded")) is not None:
            step.state["seen"] = seen + step.input.consumed
        return kept

    def candidates(self) -> Iterator[Chunk]:
        if not self.stream.costly and self.stream.level == "samples":
            for chunk in self.upstream.candidates():
                yield chunk.take(self._test(chunk)[0].nonzero()[0])

    def _warn_of_rounding(self, field: Field) -> None:
        """Saved states know the bounds as floats, so they cannot become exact."""
        whole = field.kind in ("object", "unknown") or (field.is_number and "int64" in field.dtype)
        for option in "min", "max":
            if whole and EXACT <= abs(getattr(self.config, option) or 0) < 2**64:
                message = f"rounds its {option} and the values near it, since it compares floats"
                help = "write the comparison in where, which is exact for whole numbers"
                self.warn("rounded-bound", message, help, option)

    def _test(self, chunk: Chunk) -> tuple[Mask, Mask]:
        """Return which items pass, and which could not be tested and are skipped."""
        if self._where:
            return sifted(self, chunk, self._where.values)
        if self.config.exclude is not None:
            return sifted(self, chunk, lambda part: ~self._listed.holds(part))
        if self.config.fn is None:
            return sifted(self, chunk, self._compare)
        keep, bad = np.zeros((2, len(chunk)), bool)
        for first, run, found in self._runs(chunk):
            if isinstance(found, DataError):
                skip_or_raise(self, run, found)
                bad[first] = True
                continue
            with watched(self, run):
                for at, sample in enumerate(followed(found), first):
                    try:
                        keep[at] = self._call(sample)
                    except DataError as error:
                        skip_or_raise(self, chunk[at : at + 1], error)
                        bad[at] = True
        return keep, bad

    def _compare(self, chunk: Chunk) -> Mask:
        config, keep = self.config, np.ones(len(chunk), bool)
        if config.values is not None:
            keep = self._among(chunk.firsts(self.upstream.values(chunk, config.field)))
        if config.min is not None or config.max is not None:
            sizes = chunk.totals(self._measure(chunk))
            keep &= sizes >= (-np.inf if config.min is None else config.min)
            keep &= sizes <= (np.inf if config.max is None else config.max)
        return keep

    def _among(self, keys: Array) -> Mask:
        values, numbers = self.config.values, self._numbers
        if keys.dtype != object:
            keep = np.isin(keys, fitting(numbers, keys.dtype))
        elif _HASHED.issuperset(map(type, keys)):
            keep = np.fromiter(map(self._values.__contains__, keys), bool, len(keys))
        else:
            keep = np.array([_is_in(key, values) for key in keys.tolist()], bool)
            if self._inexact and (named := as_named(keys)) is not keys:
                near = np.array([_is_in(key, self._inexact) for key in named], bool)
                self._note((near & ~keep).any())
                keep |= near
        if self._large and (old := self._as_released(keys)).dtype != object:
            kept = np.isin(old, np.array(numbers, old.dtype if old.dtype.kind == "f" else None))
            self._note((kept != keep).any())
        return keep

    def _measure(self, chunk: Chunk) -> Array:
        name = self.config.field
        field = find(self.inputs[0].stream.fields, name)
        if chunk.packs is not None or (field and field.shape):
            return self.upstream.sizes(chunk, name)
        if not self._looked:
            self._looked = True
            check_values(self, chunk, name, "field")
        keys = as_named(self.upstream.values(chunk, name))
        if keys.dtype != object:
            return keys
        try:
            # A null is within no bounds.
            sizes = [
                k if k is None or isinstance(k, int | float) else len(k) for k in keys.tolist()
            ]
            return np.array(sizes, float)
        except (TypeError, OverflowError) as error:
            raise DataError(f'{self} cannot compare "{name}" with bounds: {error}') from None

    def _runs(self, chunk: Chunk) -> Iterator[tuple[int, Chunk, list[dict[str, Any]] | DataError]]:
        """Read samples together, unless users' code may have put them all in one buffer."""
        for first in range(0, len(chunk), _READ_AT_ONCE):
            part = chunk[first : first + _READ_AT_ONCE]
            try:
                runs = list(bisected(self._samples, part, first)) if self._together else []
            except RefillError:
                runs = []
            if runs and not any(map(may_refill, self._makers)):
                yield from runs
                continue
            for at in range(len(part)):
                yield from bisected(self._samples, part[at : at + 1], first + at)
            self._together = not any(map(may_refill, self._makers))

    def _samples(self, chunk: Chunk) -> list[dict[str, Any]]:
        table = {name: columns.to_list(it) for name, it in self.upstream.read(chunk, None).items()}
        return [{name: copied(it[at]) for name, it in table.items()} for at in range(len(chunk))]

    def _call(self, sample: dict[str, Any]) -> bool:
        try:
            kept = self._function(sample)
            if type(kept) is bool or not isinstance(kept, Coroutine | Generator):
                return bool(kept)
        except Exception as error:
            raise DataError(f"{self}: {self.config.fn} raised {error!r}") from error
        # Either would count as true, whatever the function's answer.
        kept.close()
        message = f"got a {type(kept).__name__} from {self.config.fn}"
        raise self.fault("bad-import", message, "use a plain def that returns True or False", "fn")


def _runs_users_code(stage: Stage) -> bool:
    """Whether users' code makes its samples one by one."""
    return stage.type_name in ("python", "map") or (is_plugin(stage) and hasattr(stage, "apply"))


def _is_in(key: Any, values: list[Any]) -> bool:
    several = isinstance(key, np.ndarray) or (is_tensor(key) and key.numel() != 1)
    return not several and key in values
