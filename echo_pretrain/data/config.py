"""The `data` section of a config."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from echo_pretrain.settings import Section

Reads = Literal["frames", "masks", "clips", "pairs"]
"""What a method trains on.

`masks` are the frames that have one. `pairs` are clips that alternate: normal, abnormal, normal...
"""

MOVING: tuple[Reads, ...] = ("clips", "pairs")

DecoderName = Literal["auto", "dali", "torchvision"]


class Inputs(Section):
    """How stored frames become a network's input. An encoder file carries these."""

    size: PositiveInt = Field(224, description="Side of the network's input, in pixels.")
    resize: PositiveInt | None = Field(None, description="Side before cropping to `size`; null: no crop.")
    channels: Literal[1, 3] = Field(1, description="1 or 3; 3 keeps colour.")
    frames: PositiveInt = Field(16, description="Frames in a clip, for video methods.")
    window: PositiveInt = Field(48, description="Stored frames that a training clip is spread over.")
    eval_window: PositiveInt | None = Field(None, description="The same in evaluation; null: `window`.")
    seconds: PositiveFloat | None = Field(None, description="Replaces both windows where timing is known.")

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.resize and self.resize < self.size:
            raise ValueError(f"data.resize={self.resize} must be at least data.size={self.size}, or null.")
        return self


class AugmentConfig(Section):
    """The largest change of each kind. All the frames of a clip get the same one."""

    zoom: NonNegativeFloat = Field(0.0, description="Scale by up to 1 + zoom, in or out.")
    rotate: NonNegativeFloat = Field(0.0, description="Degrees, either way.")
    shift: NonNegativeFloat = Field(0.0, description="Share of the side, in each direction.")
    flip_x: bool = Field(False, description="Mirror half the samples left to right.")
    flip_y: bool = Field(False, description="Mirror half the samples top to bottom.")
    gain: NonNegativeFloat = Field(0.0, description="Multiply or divide brightness by up to 1 + gain.")
    gamma: NonNegativeFloat = Field(0.0, description="Raise to a power of up to 1 + gamma, or its inverse.")


class MixEntry(Section):
    path: str
    weight: PositiveFloat = 1.0
    where: str | None = None


class DataConfig(Inputs):
    path: str | None = Field(None, description="The data set that `shard` wrote: a folder or an fsspec URL.")
    mix: tuple[MixEntry, ...] = Field((), description="In place of `path`: [{path, weight, where}, ...].")
    where: str | None = Field(None, description="A filter on index columns, such as `view == A4C`.")
    draws: int = Field(1, ge=1, le=1024, description="Samples taken from each clip in an epoch.")
    domain: str | None = Field(None, description="The column that tells normal clips from abnormal ones.")
    normal: str = Field("0", description="The value or rule (`>=55`) of normal clips.")
    abnormal: str = Field("1", description="The value or rule (`<=50`) of abnormal clips.")
    augment: AugmentConfig = AugmentConfig()
    decoder: DecoderName = Field("auto", description="dali, torchvision, or auto: DALI if installed.")
    prefetch: PositiveInt = Field(4, description="Micro-batches decoded ahead of need.")
    cache_dir: str | None = Field(None, description="For remote shards; null: in the temporary folder.")
    cache_gb: NonNegativeFloat = Field(50, description="The most that a node's cache holds; 0: no cache.")
    max_damaged: float = Field(0.01, ge=0, le=1, description="Share of damaged samples that stops the job.")

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.path and not self.mix:
            raise ValueError("data.path is not set. Add data.path=..., the folder that `shard` wrote.")
        if self.path and self.mix:
            raise ValueError("data.path and data.mix are both set. Put every data set in data.mix.")
        return self

    @property
    def entries(self) -> tuple[MixEntry, ...]:
        return (MixEntry(path=self.path),) if self.path else self.mix
