"""Bring positions back from a forked process, in the form that a state has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from feedline.plan.codec import Decoder, Encoder, Node
from feedline.plan.order import Order
from feedline.plan.snapshots import Epoch, Position, Revision


class Handover(Encoder):
    """Made before the fork, from where planning starts. Both sides then know the same stages."""

    def __init__(self, sources: Sequence[str], starts: Iterable[Position]) -> None:
        super().__init__(sources)
        self._orders: dict[int, Order] = {}
        self._ids = {name: at for at, name in enumerate(sources)}
        for each in starts:
            self.position(each)

    def sent(self, position: Position) -> Node:
        return {**self.tree(position), "sizes": position.segment.snapshot.epoch.sizes}

    def received(self, sent: Node, epoch: Epoch) -> Position:
        decoder = Decoder(sent, lambda node: self._orders[node["order"]], self._ids.get)
        position = decoder.position(epoch)
        position.segment.snapshot.epoch.sizes.update(sent["sizes"])
        return position

    def _revision(self, revision: Revision, future: bool) -> Node:
        self._orders[id(revision.order)] = revision.order
        return {**super()._revision(revision, future), "order": id(revision.order)}
