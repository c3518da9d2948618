"""Find a saved position again, in the same graph or in an edited one."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

from feedline.builder import Graph
from feedline.contract.file_source import FileSource
from feedline.contract.hooks import excludes
from feedline.contract.order import StageOrder, planned
from feedline.contract.stage import Stage
from feedline.data.widths import WIDTH, tag
from feedline.errors import FeedlineError, StateError
from feedline.plan import codec
from feedline.plan.codec import Node, wired
from feedline.plan.cursor import Cursor, Steered, lane_batches
from feedline.plan.reader import Reader
from feedline.plan.snapshots import Epoch, Point, Position, Revision
from feedline.runner import corrections
from feedline.runner.differences import Described, check_edits, differences, latest, removals, under
from feedline.runner.ranks import Ranks
from feedline.runner.removed import no_files, stand_in
from feedline.runner.schedule import EVERY_LANE, epochs, start_of
from feedline.runner.steering import steered_graph, still_steered, warn_of_renamed
from feedline.stages.mixers._weighted import WeightedMixer
from feedline.util.keys import digest
from feedline.util.threads import in_parallel


def save(graph: Graph, cursor: Cursor) -> dict[str, Any]:
    laned = graph.output.stream.lanes
    top = Revision.of(StageOrder(steered_graph(graph, cursor.steered).top)) if laned else None
    newer = laned or cursor.steered or graph.output.stream.streamed
    version = 2 if newer or any(map(excludes, graph.stages)) else 1
    applied = corrections.applied(graph)
    return codec.save(cursor, graph.context.seed, _names(graph), top, version, applied)


def restore(
    graph: Graph,
    state: Any,
    allow_changes: bool,
    ranks: Ranks = EVERY_LANE,
    steered: Steered | None = None,
) -> Cursor:
    """Return the saved position in the lanes that a rank follows, under any new `steered`."""
    body = codec.opened(state)
    try:
        steered = steered or still_steered(graph, body.get("steered", {}))
        graph = steered_graph(graph, steered)
        before = latest(body["top"])
        with _listed_as(graph, before):
            found = differences(graph, body["seed"], before)
            check_edits(found, allow_changes)
            warn_of_renamed(graph, body.get("steered", {}))
            cursor = start_of(graph, state["epoch"], ranks)._replace(steered=steered)
            if state["position"] == 0 and not body["edited"]:
                return cursor
            edited = bool(found or body["edited"])
            bodies = codec.lanes_in(state, cursor.positions) if "lanes" in body else {0: body}
            positions = _replayed(graph, cursor, state["position"], bodies, edited)
            stand_ins: dict[str, Stage] = {}
            drawn_from: list[Position] = []
            for lane, epoch in epochs(graph, state["epoch"], ranks).items():
                if lane in bodies:
                    tree = _Tree(graph, bodies[lane], before, stand_ins)
                    positions[lane] = tree.position(epoch, bool(found), edited, allow_changes)
                    drawn_from += tree.streams()
            # Now, so that a file with other content fails the resume, and not a later step.
            in_parallel([partial(Reader(each).available, 1) for each in drawn_from])
            corrections.check(graph, body.get("corrected", {}), positions.values(), allow_changes)
            removed = removals(graph, before, body.get("removed", ()))
    except FeedlineError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise StateError(f"the state does not fit this spec: {error!r}") from error
    return cursor._replace(
        batches=state["position"], positions=positions, edited=edited, removed=removed
    )


@contextmanager
def _listed_as(graph: Graph, before: dict[str, Described]) -> Iterator[None]:
    """List streamed sources as the state's run did. If the resume fails, as they were."""
    with ExitStack() as undo:
        for source in graph.sources:
            if isinstance(source, FileSource) and source.streamed and source.name in before:
                undo.callback(source.list_as(before[source.name].options))
        yield
        undo.pop_all()


def _replayed(
    graph: Graph, start: Cursor, batches: int, saved: Collection[int], edited: bool
) -> dict[int, Position]:
    """Plan the lanes that a state lacks from the start, if that is allowed."""
    missing = [lane for lane in start.positions if lane not in saved]
    if missing and (edited or graph.context.runner.missing_lanes != "replay"):
        replay = "; or set runner.missing_lanes: replay, which plans them again from the start."
        if edited:
            replay = ". They cannot be planned again, since the spec was edited."
        raise StateError(
            f"the state lacks {codec.lane_names(missing)}, which this rank follows. Save the state "
            "that feedline.integrations.gather_state gives, or join all ranks' states with "
            f"feedline.merge_states{replay}"
        )
    positions = dict(start.positions)
    for lane in missing:
        reader = Reader(positions.pop(lane).detached())
        reader.skip(lane_batches(batches, lane, start.lanes))
        positions[lane] = reader.position
    return positions


def _names(graph: Graph) -> list[str]:
    return [source.name for source in graph.context.sources]


def _tell_widths(graph: Graph, body: Node, before: dict[str, Described]) -> None:
    """Have rows tell their length, if a saved tree has rows of another than the spec's."""
    nodes = list(codec.revisions_in(body["top"]))
    packs = [(each["name"], each["options"]) for each in nodes if each["type"] == "pack"]
    packs += [(each.name, each.signature()) for each in graph.stages if each.type_name == "pack"]
    edited = len({(name, options["length"]) for name, options in packs}) > len(dict(packs))
    held = [each.get("state", {}).get("carry") for each in nodes]
    rows = [each for each in held if isinstance(each, dict) and each.get("packs")]
    graph.context.widths_vary |= (
        edited or any("schedule" in each for _, each in packs) or any(WIDTH in r for r in rows)
    )
    if graph.context.widths_vary and rows:
        # Rows that were saved with no length have the one that their stage had then.
        tags = {
            source: tag(name, each.options["length"])
            for name, each in before.items()
            if each.type == "pack"
            for source in under(before, name)
        }
        for each in rows:
            sources = [body["held"][origin & 0xFFFFFFFF] for origin in each["$refs"][::4]]
            each.setdefault(WIDTH, [tags.get(name, 0) for name in sources])


class _Tree:
    """Rebuilds the plan of a state, with each stage under the options that it had."""

    def __init__(
        self, graph: Graph, body: Node, before: dict[str, Described], stand_ins: dict[str, Stage]
    ) -> None:
        self.graph, self.before, self.stand_ins = graph, before, stand_ins
        self.present = {stage.name: stage for stage in graph.stages if stage.planned}
        self.known: dict[str, Stage] = {}
        """The last stage object made for each name."""
        self.ever: dict[str, dict[str, Stage]] = {}
        self.removed: dict[str, list[int]] = {}
        self.endings: list[tuple[Revision, Point, Revision]] = []
        if held := graph.left_out.intersection(body["held"]):
            raise no_files(min(held))
        _tell_widths(graph, body, before)
        self.decoder = codec.Decoder(body, self._order, self._source_id)
        self._route(graph.output)

    def position(self, epoch: Epoch, changed: bool, edited: bool, allow_changes: bool) -> Position:
        graph = self.graph
        position = self.decoder.position(epoch)
        if name := self.decoder.differing(_names(graph)):
            message = (
                "now gets other samples in the window that was open when the state was saved, so "
                "some samples come twice and some never"
            )
            help = "a function or plugin before it gives other results now: undo what changed them"
            corrections.replay_differs(self.known[name], message, help, allow_changes)
        if changed:
            self.edit(position)
            for revision, until, following in self.endings:
                revision.until, revision.next = until, following
            position = self.decoder.position(epoch, edited=True)
        if edited:
            # Replay now, so that a window that cannot be found again fails here and not later.
            Reader(position).available(1)
        return position

    def streams(self) -> list[Position]:
        """Return the positions of the streamed sources that have open blocks."""
        found = {name: each for name, each in self.decoder.leaves.items() if name in self.present}
        return [
            each
            for name, each in found.items()
            if self.present[name].stream.streamed and each.segment.snapshot.state["round"]
        ]

    def edit(self, position: Position) -> bool:
        """End each changed stage's revision at the point to which its output has been drawn.

        Return whether this stage had ended, and has been changed so that it may go on.
        """
        snapshot, _ = position.drawn()
        endings = len(self.endings)
        reopened = [self.edit(each) for each in snapshot.inputs]
        revision, name = snapshot.revision, snapshot.revision.order.name
        if name not in self.present:
            return any(reopened)
        before = self.before
        gone = [n for n in under(before, name) if not before[n].inputs and n not in self.present]
        # An edit may change the size of an input, and with it where a fraction of a pass ends.
        sizes = sorted(snapshot.epoch.sizes.items()) if len(self.endings) > endings else []
        revision.sizes = {k: size for k, size in sizes if k.partition(" ")[2] in revision.inputs}
        changed = before[name] != Described.of(self.present[name])
        if changed and not (gone or any(reopened)) and self._outdone(revision, snapshot.at):
            revision.order = StageOrder(self.present[name])
        elif gone or any(reopened) or changed or revision.sizes:
            lost = frozenset(self.known[each].source_ids[0] for each in gone)
            self.endings.append((revision, snapshot.at, self._revised(self.present[name], lost)))
            return snapshot.ended
        return False

    def _outdone(self, revision: Revision, at: Point) -> bool:
        """Whether `set_weights` replaces weights that nothing was drawn under.

        Or each call within one window would add to the state.
        """
        if (earlier := self.decoder.before(revision)) is None or earlier.until != at:
            return False
        first, second = (cast(StageOrder, each.order).stage for each in (earlier, revision))
        later = second, self.present[first.name]
        return isinstance(first, WeightedMixer) and all(
            cast(WeightedMixer, each).only_steers(first) for each in later
        )

    def _source_id(self, name: str) -> int | None:
        return self.known[name].source_ids[0] if name in self.known else None

    def _revised(self, stage: Stage, gone: frozenset[int] = frozenset()) -> Revision:
        inputs = [planned(each) for each in stage.inputs]
        fresh = {each.name: self._revised(each) for each in inputs if each.name not in self.before}
        return Revision(StageOrder(stage), tuple(each.name for each in inputs), fresh, gone)

    def _order(self, node: Node) -> StageOrder:
        name, options, names = node["name"], node["options"], wired(node)
        inputs = [self.known[each] for each in names]
        stage = self.present.get(name)
        if stage is not None and name not in self.before:
            raise StateError(
                f"{stage} was removed by an earlier edit whose windows are still open. Give the "
                "new stage another name, or add it at a later resume."
            )
        if stage is None:
            # One for all lanes, since each removed source takes a number.
            if (key := digest([name, options, names])) not in self.stand_ins:
                self.stand_ins[key] = stand_in(name, node["type"], options, inputs, self.graph)
            stage = self.stand_ins[key]
        elif Described.of(stage) != Described(node["type"], options, names):
            values = stage.config.model_dump(exclude_unset=True, exclude=set(stage.editable))
            values.update({key: options[key] for key in stage.editable if key in options})
            stage = copy.copy(stage)
            stage.config, stage.inputs = stage.Config.model_validate(values), inputs
            if isinstance(stage, WeightedMixer):
                stage.steered = options.get("steered")
        self._link(stage, inputs)
        self.known[name] = stage
        carry = node.get("state", {}).get("carry")
        grouped = inputs and inputs[0].stream.level != "samples"
        if grouped and isinstance(carry, dict) and carry.get("$refs") and len(carry) == 1:
            raise StateError(
                f"{stage} was holding {inputs[0].stream.level} back, which Feedline 0.1.0 saved as "
                "single samples. Use loader.set_epoch and loader.seek to go to that step instead."
            )
        return StageOrder(stage)

    def _link(self, stage: Stage, inputs: list[Stage]) -> None:
        """Route the references of removed sources through the inputs that a stage has ever had."""
        ever = self.ever.setdefault(stage.name, {})
        ever.update({each.name: each for each in inputs})
        for name, each in ever.items():
            ids = self._removed_under(name)
            if stage.name not in self.present:
                stage.upstream.add(each, [*each.source_ids, *ids])
            elif ids and name not in self.present:
                stage.upstream.add(each, ids)
                self.removed.setdefault(stage.name, []).extend(ids)

    def _removed_under(self, name: str) -> list[int]:
        if not self.ever[name] and name not in self.present:
            return self.known[name].source_ids
        return [one for each in self.ever[name] for one in self._removed_under(each)]

    def _route(self, stage: Stage) -> list[int]:
        """Teach the present stages where the references of removed sources lead."""
        found = list(self.removed.get(stage.name, ()))
        for each in stage.inputs:
            if ids := self._route(each):
                stage.upstream.add(each, ids)
                found += ids
        return found
