from __future__ import annotations

from typing import Literal, Self

import pydantic

from feedline.batching.delivery import Delivers, Delivery
from feedline.contract import InputConfig, Options, Size, Stage, Stream, register
from feedline.contract.order import feeding
from feedline.stages.loaders._shards import group_keys


class Normalize(Options):
    mean: list[float] = pydantic.Field(min_length=1, description="For each channel, from 0 to 1.")
    std: list[pydantic.PositiveFloat] = pydantic.Field(
        min_length=1, description="For each channel."
    )
    field: str = pydantic.Field("image", description="A field of uint8 images, channels first.")
    dtype: Literal["float32", "float16", "bfloat16"] = pydantic.Field(
        "float32", description="The type of the result."
    )

    @pydantic.model_validator(mode="after")
    def _check_channels(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std need one value each for every channel")
        return self


@register("to_device")
class ToDevice(Delivers, Stage):
    """Deliver batches on a device, copying ahead on streams of its own. It is the last stage.

    Narrow integers cross the link narrow, and are widened on the device. With `resident`, the
    data stays there and only indexes cross. The order is the same either way.
    """

    class Config(InputConfig):
        device: str = pydantic.Field(
            "auto",
            description="auto is this rank's GPU, else the CPU. cuda must find a GPU. Or cpu, "
            "cuda:N.",
        )
        normalize: Normalize | None = pydantic.Field(
            None, description="Turn images into (value / 255 - mean) / std, on the device."
        )
        resident: Literal["all", "shard"] | None = pydantic.Field(
            None,
            description="Keep all the data on the device, or only the files now being read. "
            "Every field must be numeric, and stored or cached.",
        )
        memory_limit: Size | None = pydantic.Field(
            None,
            description="The most that resident data may take. Default: what is free. Batches in "
            "flight come on top, and padding them briefly takes as much again.",
        )

        @pydantic.field_validator("device")
        @classmethod
        def _check_device(cls, device: str) -> str:
            kind, colon, number = device.partition(":")
            if device not in ("auto", "cpu") and (
                kind != "cuda" or (colon and not number.isdecimal())
            ):
                raise ValueError("write auto, cpu, cuda, or cuda:N")
            return device

    kind = "loader"
    planned = False
    examples = ({"device": "cpu"},)

    def describe(self) -> Stream:
        if normalize := self.config.normalize:
            field = self.need(normalize.field, "normalize")
            fits = field.dtype == "uint8" and len(field.shape) == 3
            if field.kind != "unknown" and not (
                fits and len(normalize.mean) in (1, field.shape[0])
            ):
                message = f'cannot normalize "{normalize.field}", which is {field}'
                help = "it takes uint8 images, channels first, with a mean for each channel"
                raise self.fault("bad-field", message, help, "normalize")
        if self.config.resident:
            self._check_resident()
        return self.inputs[0].stream

    def delivery(self) -> Delivery | None:
        from feedline.stages.loaders._device import DeviceDelivery, find_device
        from feedline.stages.loaders._resident import Resident

        config = self.config
        device = find_device(self)
        if device.type == "cpu" and not (config.resident or config.normalize):
            return None
        return DeviceDelivery(self, device, config.resident and Resident(self, device))

    def _check_resident(self) -> None:
        if self.inputs[0].stream.streamed:
            help = "leave resident out; or read the files without stream: true"
            raise self.fault("not-resident", "cannot keep a stream on the device", help, "resident")
        stages = list(feeding(self))
        # A group's name is one value for a whole batch, and stays on the host.
        singles = group_keys(self)
        for name, field in self.inputs[0].stream.fields.items():
            if field.computed_by:
                message = f'cannot keep on the device what "{field.computed_by}" computes at fetch'
                raise self.fault("not-resident", message, "put a cache stage after it", "resident")
            if field.kind not in ("array", "unknown") and name not in singles:
                message = f'cannot keep "{name}" on the device, since it is {field}'
                help = "leave it out, with `fields` on the source or `keep` on a collate stage"
                raise self.fault("not-resident", message, help, "resident")
        cached = {one for each in stages if each.type_name == "cache" for one in feeding(each)}
        for stage in stages:
            if stage.type_name == "python" and stage not in cached:
                message = f'cannot keep on the device what "{stage.name}" computes at fetch'
                raise self.fault("not-resident", message, "put a cache stage after it", "resident")
            scatters = getattr(stage.config, "shuffle", False) is True or (
                getattr(stage.config, "window", None) == "all" and stage.type_name != "group_batch"
            )
            if scatters and self.config.resident == "shard":
                message = (
                    f'keeps only a few files on the device, but "{stage.name}" mixes all of them'
                )
                help = "use shuffle: {blocks: N} and windows of a set size; or resident: all"
                raise self.fault("not-resident", message, help, "resident")
