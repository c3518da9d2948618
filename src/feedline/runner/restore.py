"""Find a saved position again, in the same graph or in an edited one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from feedline.builder import Graph
from feedline.contract.stage import Stage, planned_inputs
from feedline.errors import FeedlineError, StateError
from feedline.plan import codec as states
from feedline.plan.planner import Epoch, Era, Mark, Place, Point, Reader, Segment, drawn, settle
from feedline.runner.differences import Described, differences, latest, wired
from feedline.runner.removed import stand_in
from feedline.runner.schedule import Cursor, new_epoch, start_of

Node = dict[str, Any]


def restore(graph: Graph, state: Any, allow_changes: bool) -> tuple[Cursor, bool]:
    """Return the saved position, and whether the spec has been edited within its epoch."""
    body = states.opened(state)
    try:
        before = latest(body["top"])
        found = differences(graph, body["seed"], before)
        if refused := [each for each in found if not (allow_changes and each.allowed)]:
            lines = "".join(f"\n  - {each.text}" for each in refused)
            help = "Pass allow_changes=True to go on with these edits."
            if not all(each.allowed for each in refused):
                help = (
                    "With allow_changes=True, weights, schedules, inputs and batch sizes may "
                    "differ; the rest must be as it was."
                )
            raise StateError(f"the state was saved with another spec or other data:{lines}\n{help}")
        if state["position"] == 0 and not body["edited"]:
            return start_of(graph, state["epoch"]), False
        tree = _Tree(graph, body, before)
        place = tree.place(body["top"], new_epoch(graph, state["epoch"]))
        if found:
            tree.edit(place)
            for era, until, following in tree.endings:
                era.until, era.next = until, following
            place = tree.place(body["top"], new_epoch(graph, state["epoch"]))
        if found or body["edited"]:
            # Replay now, so that a window that cannot be found again fails here and not later.
            Reader(place).available(1)
    except FeedlineError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise StateError(f"the state does not fit this spec: {error!r}") from error
    return Cursor(state["epoch"], state["position"], place), bool(found or body["edited"])


class _Tree:
    """Rebuilds the eras and marks of a state, with each stage under the options that it had."""

    def __init__(self, graph: Graph, body: Node, before: dict[str, Described]) -> None:
        self.graph, self.before = graph, before
        self.present = {stage.name: stage for stage in graph.stages if stage.planned}
        self.known: dict[str, Stage] = {}
        """The last stage object made for each name."""
        self.ever: dict[str, dict[str, Stage]] = {}
        self.retired: dict[str, list[int]] = {}
        self.eras: dict[int, Era] = {}
        self.endings: list[tuple[Era, Point, Era]] = []
        self._era(body["top"])
        self.ids = [self.known[name].source_ids[0] for name in body["held"]]
        self._route(graph.output)

    def place(self, node: Node, epoch: Epoch) -> Place:
        mark = Mark(
            *(epoch, self.eras[id(node)], states.revived(node.get("state", {}), self.ids)),
            tuple(self.place(each, epoch) for each in node.get("inputs", ())),
            {(stage, why): (a, b) for stage, why, a, b in node.get("dropped", ())},
            *(node.get("pass", 0), node.get("lap", 0), node.get("position", 0)),
            ended=node.get("ended", False),
            reopened=node.get("reopened", 0),
        )
        return Place(Segment(settle(mark)), node.get("skip", 0))

    def edit(self, place: Place) -> bool:
        """End each changed stage's era at the point to which its output has been drawn.

        Return whether this stage had ended, and has been changed so that it may go on.
        """
        mark, _ = drawn(place)
        endings = len(self.endings)
        reopened = [self.edit(each) for each in mark.inputs]
        era, name = mark.era, mark.era.stage.name
        if name not in self.present:
            return any(reopened)
        gone = [each for each in self._sources_under(name) if each not in self.present]
        # An edit may change the size of an input, and with it where a fraction of a pass ends.
        sizes = sorted(mark.epoch.sizes.items()) if len(self.endings) > endings else []
        era.sizes = {key: size for key, size in sizes if key.partition(" ")[2] in era.inputs}
        changed = self.before[name] != Described.of(self.present[name])
        if gone or any(reopened) or changed or era.sizes:
            lost = frozenset(self.known[each].source_ids[0] for each in gone)
            self.endings.append((era, mark.at, self._new_era(self.present[name], lost)))
            return mark.ended
        return False

    def _sources_under(self, name: str) -> Iterator[str]:
        if not self.before[name].inputs:
            yield name
        for each in self.before[name].inputs:
            yield from self._sources_under(each)

    def _new_era(self, stage: Stage, gone: frozenset[int] = frozenset()) -> Era:
        inputs = planned_inputs(stage)
        fresh = {each.name: self._new_era(each) for each in inputs if each.name not in self.before}
        return Era(stage, tuple(each.name for each in inputs), fresh, gone)

    def _era(self, node: Node) -> Era:
        for each in node.get("inputs", ()):
            self._era(each)
        fresh = {each["name"]: self._era(each) for each in node.get("fresh", ())}
        gone = frozenset(
            self.known[name].source_ids[0] for name in node.get("gone", ()) if name in self.known
        )
        era = self.eras[id(node)] = Era(self._stage(node), wired(node), fresh, gone)
        era.sizes = node.get("sizes", {})
        if "next" in node:
            era.until, era.next = tuple(node["until"]), self._era(node["next"])
        return era

    def _stage(self, node: Node) -> Stage:
        name, options, names = node["name"], node["options"], wired(node)
        inputs = [self.known[each] for each in names]
        stage = self.present.get(name)
        if stage is not None and name not in self.before:
            raise StateError(
                f"{stage} was removed by an earlier edit whose windows are still open. Give the "
                "new stage another name, or add it at a later resume."
            )
        if stage is None:
            stage = stand_in(name, node["type"], options, inputs, self.graph.context)
        elif Described.of(stage) != Described(node["type"], options, names):
            values = stage.config.model_dump(exclude_unset=True, exclude=set(stage.editable))
            values.update({key: options[key] for key in stage.editable if key in options})
            stage = stage.variant(stage.Config.model_validate(values), inputs)
        self._link(stage, inputs)
        self.known[name] = stage
        return stage

    def _link(self, stage: Stage, inputs: list[Stage]) -> None:
        """Route the references of retired sources through the inputs that a stage has ever had."""
        ever = self.ever.setdefault(stage.name, {})
        ever.update({each.name: each for each in inputs})
        for name, each in ever.items():
            ids = self._retired_under(name)
            if stage.name not in self.present:
                stage.upstream.add(each, [*each.source_ids, *ids])
            elif ids and name not in self.present:
                stage.upstream.add(each, ids)
                self.retired.setdefault(stage.name, []).extend(ids)

    def _retired_under(self, name: str) -> list[int]:
        if not self.ever[name] and name not in self.present:
            return self.known[name].source_ids
        return [one for each in self.ever[name] for one in self._retired_under(each)]

    def _route(self, stage: Stage) -> list[int]:
        """Teach the present stages where the references of retired sources lead."""
        found = list(self.retired.get(stage.name, ()))
        for each in stage.inputs:
            if ids := self._route(each):
                stage.upstream.add(each, ids)
                found += ids
        return found
