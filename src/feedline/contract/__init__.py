"""All that a stage imports: the base classes, the registry, and what their methods are given."""

from feedline.contract.indexed import IndexedSource
from feedline.contract.mixer import Mixer
from feedline.contract.registry import register
from feedline.contract.source import Source
from feedline.contract.stage import InputConfig, Stage, StageConfig
from feedline.contract.transform import Transform
from feedline.contract.upstream import Lookups
from feedline.contract.windowed import Window, Windowed
from feedline.data.chunk import Chunk
from feedline.data.stream import Layout, Stream
from feedline.plan.left_out import LeftOut
from feedline.plan.order import State, add_drops
from feedline.plan.step import Step
from feedline.spec.model import Count, Natural, Options, Size
from feedline.util.imports import Target

__all__ = [
    "Chunk", "Count", "IndexedSource", "InputConfig", "Layout", "LeftOut", "Lookups", "Mixer",
    "Natural", "Options", "Size", "Source", "Stage", "StageConfig", "State", "Step", "Stream",
    "Target", "Transform", "Window", "Windowed", "add_drops", "register",
]  # fmt: skip
