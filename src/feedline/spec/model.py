"""The top level of a spec. Each stage's options are declared beside the stage."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

MOST_WORKERS = 10_000


class Options(BaseModel):
    """A group of options in which unknown keys and values of another type are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=False,
    )


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return _whole(value)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b", value.strip().lower())
    if not match:
        raise ValueError("write a number of bytes, or a size such as 500MB or 20GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


# Counts are often typed as 1e9, which YAML reads as a float.
Natural = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(_whole)]
Size = Annotated[Count | str, BeforeValidator(_bytes)]


class RunnerOptions(Options):
    """How batches are fetched. On valid data, none of this changes the plan."""

    workers: Natural | None = Field(
        None, description="Fetching threads; 0 fetches inline. Default: as many as are needed."
    )
    prefetch: Count | None = Field(
        None,
        description="Most batches fetched ahead. Default: as many as fill about 256 MB, or fewer.",
    )
    uneven: Literal["drop", "pad", "keep"] = Field(
        "drop", description="What happens to a last step that has too few batches for all ranks."
    )
    on_error: Literal["raise", "skip"] = Field(
        "raise", description="Whether a bad sample stops the run or is replaced by filler."
    )
    max_errors: Natural = Field(100, description="Most bad samples that one rank skips.")
    stall_seconds: float = Field(
        120, gt=0, description="Warn when a transform takes longer than this on one sample."
    )
    missing_lanes: Literal["error", "replay"] = Field(
        "error",
        description="For a state that lacks lanes of this rank: stop, or plan them from the start.",
    )
    cache_limit: Size | None = Field(
        None, description="Most bytes of remote files kept on this machine, such as 200GB."
    )

    @field_validator("workers")
    @classmethod
    def _check_workers(cls, count: int | None) -> int | None:
        if count and count > MOST_WORKERS:
            raise ValueError(f"the limit is {MOST_WORKERS:,} threads; one for each core is enough")
        return count


class Runner(RunnerOptions):
    outputs: dict[str, RunnerOptions] = Field({}, description="One output's own values.")

    def for_output(self, name: str) -> RunnerOptions:
        own = self.outputs.get(name, RunnerOptions())
        return self.model_copy(update=own.model_dump(exclude_unset=True))


class Bounds(Options):
    min: float | None = Field(None, description="The least value allowed.")
    max: float | None = Field(None, description="The greatest value allowed.")


class ExpectedDrops(Options):
    samples: Bounds | None = None
    tokens: Bounds | None = None


class ExpectedSource(ExpectedDrops):
    share: Bounds | None = None
    passes: Bounds | None = None


class Expect(Options):
    """Bounds on the figures of `feedline plan`."""

    steps: Count | None = Field(
        None, description="How many steps to plan. An endless output needs it."
    )
    world_size: Annotated[int, Field(gt=0, le=2**20), BeforeValidator(_whole)] | None = Field(
        None, description="The ranks of the real run, for commands that are given no --world-size."
    )
    batches: Bounds | None = None
    samples: Bounds | None = None
    tokens: Bounds | None = None
    padding: Bounds | None = None
    dropped: ExpectedDrops | None = None
    sources: dict[str, ExpectedSource] = {}


class Spec(Options):
    """A Feedline pipeline."""

    version: Literal[1] = Field(1, description="The version of the spec format.")
    seed: Annotated[int, BeforeValidator(_whole)] = Field(
        0, description="The seed of every random choice, shared by all ranks."
    )
    stages: dict[str, Any] = Field(min_length=1, description="The stages, by name.")
    output: str | None = Field(
        None, description="The stage to iterate. Default: the only one with no consumer."
    )
    runner: Runner = Field(default_factory=Runner, description="How batches are fetched.")
    root: str | None = Field(None, description="The folder where relative paths start.")
    vars: dict[str, Any] = Field({}, description="Free values, for use as ${vars.NAME}.")
    each: dict[str, list[str | float | None] | dict[str, dict[str, Any] | None] | None] = Field(
        {}, description="Sets. A stage with <SET> in its name is written once for each member."
    )
    ignore: list[str] = Field([], description="The codes of warnings not to give.")
    plugins: list[str] = Field(
        [], description="Modules to import, which register stages and export formats."
    )
    expect: Expect | None = Field(None, description="Checks on the plan.")

    @field_validator("vars", "ignore", mode="before")
    @classmethod
    def _allow_nothing(cls, value: Any, info: ValidationInfo) -> Any:
        """A key whose entries are all commented out is null."""
        return cls.model_fields[str(info.field_name)].default if value is None else value
