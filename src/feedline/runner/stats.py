"""What a loader has delivered, and where its time went."""

from __future__ import annotations

from feedline.builder import Graph
from feedline.contract.hooks import Counts
from feedline.data.chunk import Chunk
from feedline.plan.order import Drops, add_drops
from feedline.runner.tally import Tally


class Stats:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tally = Tally.empty(graph)
        self.dropped: Drops = {}
        """In the epochs before this one."""
        self.waited = 0.0
        self.skipped = 0
        self.repeats = 0

    def flat(self, pending: Chunk, dropped: Drops, collating: float) -> dict[str, float]:
        """`pending` and `dropped` are what the present block and epoch add to the totals."""
        graph = self.graph
        tally = self.tally + Tally.of(graph, pending)
        dropped = add_drops(self.dropped, dropped)
        out: dict[str, float] = {
            "batches": tally.batches + self.repeats,
            "samples": int(tally.samples.sum()),
            "tokens": int(tally.tokens.sum()),
            "padding": tally.padding,
            "skipped": self.skipped,
            "dropped/samples": sum(samples for samples, _ in dropped.values()),
            "dropped/tokens": sum(tokens for _, tokens in dropped.values()),
            "wait_seconds": self.waited,
            "collate_seconds": collating,
        }
        for (stage, reason), (samples, tokens) in dropped.items():
            out[f"dropped/{stage}/{reason}/samples"] = samples
            out[f"dropped/{stage}/{reason}/tokens"] = tokens
        for source in graph.sources:
            out[f"sources/{source.name}/samples"] = int(tally.samples[source.id])
            out[f"sources/{source.name}/tokens"] = int(tally.tokens[source.id])
        for each in graph.stages:
            out[f"stages/{each.name}/seconds"] = each.clock.seconds
            if isinstance(each, Counts):
                out |= {f"stages/{each.name}/{key}": n for key, n in each.counts().items()}
        return out


def bad_rows(graph: Graph) -> Drops:
    """Return the rows that were left out at indexing."""
    return {(each.name, "bad"): (each.bad_rows, 0) for each in graph.sources if each.bad_rows}


def left_over(graph: Graph, chunk: Chunk) -> Drops:
    """Count the batches of a last step that was incomplete."""
    if not len(chunk):
        return {}
    tally = Tally.of(graph, chunk)
    return {(graph.output.name, "uneven"): (int(tally.samples.sum()), int(tally.tokens.sum()))}
