"""The stages that feed one output."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from feedline.batching.branches import Branch, branches
from feedline.builder.absent import without_absent
from feedline.builder.blueprint import Blueprint, crashed
from feedline.builder.jobs import is_remote, run_jobs
from feedline.builder.levels import check_levels
from feedline.builder.stand_in import CERTAIN, stand_in
from feedline.contract.declared import check_name, described
from feedline.contract.hooks import Demands, Job, jobs_of
from feedline.contract.options import check_held
from feedline.contract.order import planned
from feedline.contract.source import Source, check_opened
from feedline.contract.stage import Consumer, Context, Stage
from feedline.contract.upstream import Lookups, Upstream, lookups
from feedline.contract.windowed import Windowed
from feedline.errors import DataError, Diagnostic, SpecError, Warnings
from feedline.util.threads import in_parallel


@dataclass
class Graph:
    blueprint: Blueprint
    context: Context
    stages: list[Stage]
    """Each stage comes after its inputs, and the last is the output."""
    sources: list[Source]
    branches: list[Branch]
    chunk: int = 1 << 17
    """About how many references to plan at a time. It never changes the result."""
    tell: Callable[[Diagnostic], None] | None = None
    """Shows a warning to the user."""
    left_out: frozenset[str] = frozenset()
    """The sources that `open` left out, because they have no weight and no files."""
    _reported = 0
    _told = 0

    def __post_init__(self) -> None:
        self.context.announce, self.context.stages = self.announce, self.stages

    @property
    def output(self) -> Stage:
        return self.stages[-1]

    @property
    def top(self) -> Stage:
        """The last stage that takes part in the plan."""
        return planned(self.output)

    @property
    def lookups(self) -> Lookups | Upstream:
        """Answers questions about the output's items, such as their lengths."""
        return lookups(self.output)

    def open(self, run: Callable[[Sequence[Job]], None] = run_jobs) -> None:
        """Open the data, and check the graph again with what that tells.

        `run` does the stages' slow work. Warnings are added to the blueprint's diagnostics.
        """
        self._leave_out_absent()
        heights: dict[str, int] = {}
        for stage in self.stages:
            heights[stage.name] = 1 + max((heights[each.name] for each in stage.inputs), default=0)
        try:
            # All stages of one height at once, so that many small sources are indexed in parallel.
            for height in range(1, heights[self.output.name] + 1):
                ready = [stage for stage in self.stages if heights[stage.name] == height]
                run(_listed_jobs(ready))
                for stage in ready:
                    with _blamed(stage):
                        open_stage(stage)
            self.branches = branches(self.output)
        except SpecError as error:
            raise self.located(error) from error.__cause__
        finally:
            self.blueprint.report(self.context.warnings.values())
        self.announce()

    def _leave_out_absent(self) -> None:
        if (pruned := without_absent(self.blueprint, self.stages)) is None:
            return
        graph = checked_graph(pruned, self.output.name)
        self.left_out = frozenset({s.name for s in self.sources} - {s.name for s in graph.sources})
        graph.context.world_size, graph.context.heads = self.context.world_size, self.context.heads
        self.context, self.stages, self.sources = graph.context, graph.stages, graph.sources
        self._reported = 0
        self.__post_init__()

    def close(self) -> None:
        for stage in self.stages:
            stage.close()
        self.announce()

    def run_on(self, world_size: int | None) -> None:
        """Set the number of ranks that warnings go by: as given, or as `expect` says, or 1."""
        expect = self.blueprint.spec.expect
        self.context.world_size = world_size or (expect and expect.world_size) or 1

    def tell_from_now(self, tell: Callable[[Diagnostic], None]) -> None:
        self.tell, self._told = tell, len(self.blueprint.diagnostics)

    def announce(self, elsewhere: Warnings | None = None) -> None:
        """Add the stages' new warnings to the blueprint's diagnostics, and `tell` of them.

        `elsewhere` has those of the same stages in another process.
        """
        for key, warning in (elsewhere or {}).items():
            self.context.warnings.setdefault(key, warning)
        if len(found := list(self.context.warnings.values())) > self._reported:
            self.blueprint.report(found[self._reported :])
            self._reported = len(found)
        while self.tell and self._told < len(self.blueprint.diagnostics):
            self._told += 1
            self.tell(self.blueprint.diagnostics[self._told - 1])

    def located(self, error: SpecError) -> SpecError:
        return SpecError(*map(self.blueprint.document.located, error.diagnostics))


def assemble(blueprint: Blueprint, output: str) -> Graph | None:
    """Build an output without opening data. On faults, add them to the blueprint and give None."""
    spec = blueprint.spec
    context = Context(spec.seed, spec.runner.for_output(output), blueprint.folder)
    built: dict[str, Stage] = {}
    consumers: dict[str, str] = {}

    def build(name: str) -> Stage | None:
        if name in blueprint.tangled:
            return None
        inputs: list[Stage | None] = []
        for key, other in blueprint.wires.get(name, ()):
            if other in consumers or other == output:
                if other in consumers and other in spec.stages:
                    blueprint.report([_shared(other, consumers[other], name, key)])
                inputs.append(None)
            else:
                consumers[other] = name
                if node := blueprint.nodes.get(name):
                    context.consumers[other] = Consumer(name, node.stage.type_name, node.config)
                inputs.append(build(other))
        if (node := blueprint.nodes.get(name)) is None or None in inputs:
            return stand_in(blueprint, name, inputs, context)
        sound = all(each and each.name in built for each in inputs)
        warned = len(context.warnings)
        try:
            stage = node.stage(name, node.config, list(filter(None, inputs)), context)
            check_name(stage, name)
            check_levels(stage)
            _check_window(stage)
            stage.stream = described(stage)
        except SpecError as error:
            blueprint.report(each for each in error.diagnostics if sound or each.code in CERTAIN)
            return stand_in(blueprint, name, inputs, context)
        except Exception as error:
            blueprint.report([crashed(name, node.stage, error)] if sound else [])
            return stand_in(blueprint, name, inputs, context)
        if sound:
            built[name] = stage
        else:
            context.warnings = dict(list(context.warnings.items())[:warned])
        return stage

    graph = None
    if (last := build(output)) and output in built:
        stages = list(built.values())
        try:
            _demand(last, set())
            if last.stream.lanes:
                # Each rank runs them on its own lanes only.
                context.warnings = {
                    k: v for k, v in context.warnings.items() if k[1] != "forced-transform"
                }
            graph = Graph(blueprint, context, stages, list(context.sources), branches(last))
        except SpecError as error:
            blueprint.report(error.diagnostics)
    blueprint.report(context.warnings.values())
    return graph


def checked_graph(blueprint: Blueprint, output: str) -> Graph:
    """As `assemble`, but raise the blueprint's faults."""
    graph = assemble(blueprint, output)
    blueprint.raise_errors()
    assert graph is not None
    return graph


def open_stage(stage: Stage) -> None:
    name = stage.name
    stage.open()
    check_name(stage, name)
    if isinstance(stage, Source):
        check_opened(stage)
    stage.stream = described(stage)


def _check_window(stage: Stage) -> None:
    """Here, since a plugin's `describe` need not call its base class's."""
    size = getattr(stage.config, "window", None)
    if isinstance(stage, Windowed) and isinstance(size, int):
        if stage.window < 1:
            raise stage.fault("bad-value", f"has a window of {size}", "use 1 or more", "window")
        check_held(stage, size, "window")


def _demand(stage: Stage, names: set[str]) -> None:
    if isinstance(stage, Demands):
        names = stage.demand(names)
    else:
        names = names | ({asked} if isinstance(asked := stage.asks(), str) else set(asked))
    for each in stage.inputs:
        _demand(each, names)


def _shared(name: str, first: str, second: str, key: tuple[str | int, ...]) -> Diagnostic:
    readers = f'twice by "{first}"' if first == second else f'by both "{first}" and "{second}"'
    message = f'stage "{name}" is read {readers}, but within an output it can have one consumer'
    help = "define it twice, under two names"
    return Diagnostic("shared-input", message, help, ("stages", second, *key), key[-1] == name)


def _do(stage: Stage, job: Job) -> None:
    with _blamed(stage):
        job()


def _listed_jobs(stages: Sequence[Stage]) -> list[Job]:
    """Ask each stage for its jobs. Those that list files on servers do so at the same time."""

    def ask(stage: Stage) -> list[Job]:
        with _blamed(stage):
            if stage.inputs:
                _check_window(stage)
                stage.stream = described(stage)
            return [partial(_do, stage, job) for job in jobs_of(stage)]

    remote = {stage.name: partial(ask, stage) for stage in stages if is_remote(stage)}
    listed = dict(zip(remote, in_parallel([*remote.values()]), strict=True))
    return [job for s in stages for job in (listed[s.name] if s.name in listed else ask(s))]


@contextmanager
def _blamed(stage: Stage) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise error.at(str(stage), stage.name) from error.__cause__
