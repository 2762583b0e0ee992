"""One source file -> the frames that are stored: upright, masked, square. Prediction uses this too."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from shards.geometry import TURNS, Placement, turn
from shards.location import Location
from shards.redaction import describe_redaction
from shards.sector import find_sector
from shards.sources import read_clip
from shards.sources.clip import WRONG_COLORS, Clip, Rejected
from shards.sources.color_space import has_false_background

WIDEST_ASPECT = 20

Pick = Callable[[int, float | None], Sequence[int]]
"""From a clip's length and frame rate to the numbers of the frames that are wanted."""


@dataclass(frozen=True)
class Prepared:
    frames: np.ndarray  # uint8, T x size x size x 1 or 3
    times: list[float] | None  # seconds after the first frame
    mode: str
    spacing: float | None  # mm for each stored pixel
    placement: Placement  # `.restore(mask)` gives a mask in the source's own pixels
    kept: np.ndarray  # which pixels of the upright source frame were not blanked
    redacted_fraction: float = 0.0  # of the imaged region
    redaction_mask: bytes = b""

    @property
    def colour(self) -> bool:
        return self.frames.shape[3] == 3

    @property
    def fps(self) -> float | None:
        return _rate(self.times)


def prepare(path: str | os.PathLike[str], size: int = 256, *, cropped: bool = False) -> Prepared:
    """A DICOM, video, image or volume file as `shard` would store it, before compression.

    Raises `Rejected`, with the reason, for a file that `shard` would not store.
    """
    return prepare_clip(read_clip(Location(path)), size, cropped=cropped)


def prepare_clip(
    source: Clip, size: int, *, cropped: bool = False, fps: float | None = None, pick: Pick | None = None
) -> Prepared:
    """`fps` is the frame rate that a data set states beside a file, and overrides the file's.

    With `pick`, the result has only those frames, though every frame decides what is blanked.
    """
    clip = upright(source)
    if not 1 / WIDEST_ASPECT < clip.aspect < WIDEST_ASPECT:
        raise Rejected("unreadable", f"its pixels are said to be {clip.aspect:g} times as high as wide")
    if clip.rgb and has_false_background(clip.rgb(0)):
        raise Rejected(
            WRONG_COLORS, "black is green or teal, as after a wrong YBR conversion; export it again"
        )
    sector = find_sector(clip, cropped)
    placement = Placement.around(sector.outline, clip.aspect, source.orientation, size)
    kept = sector.kept[placement.crop]
    read = clip.rgb if sector.colour and clip.rgb else clip.grey.__getitem__
    length = len(clip.grey)
    times = [number / fps for number in range(length)] if fps else clip.times
    times = [round(time, 6) for time in times] if times and times[-1] > 1e-5 else None
    numbers = pick(length, _rate(times)) if pick else range(length)
    frames = np.empty((len(numbers), size, size, 3 if sector.colour else 1), np.uint8)
    for number, target in zip(numbers, frames, strict=True):
        # Blank first: resizing would smear what lies outside into the edge.
        target[...] = placement.fit(cv2.copyTo(read(number)[placement.crop], kept)).reshape(target.shape)
    spacing = clip.spacing if sector.to_scale else None
    return Prepared(
        frames,
        times,
        sector.mode,
        round(spacing * placement.crop_width / placement.stored_width, 6) if spacing else None,
        placement,
        sector.kept > 0,
        *describe_redaction(sector.interior, sector.kept, placement),
    )


def _rate(times: list[float] | None) -> float | None:
    return round((len(times) - 1) / times[-1], 3) if times else None


def upright(clip: Clip) -> Clip:
    orientation, rgb = clip.orientation, clip.rgb
    if orientation == 1:
        return clip
    transposed = TURNS[orientation][0]
    return replace(
        clip,
        grey=[turn(frame, orientation) for frame in clip.grey],
        rgb=(lambda number: turn(rgb(number), orientation)) if rgb else None,
        spacing=clip.spacing * clip.aspect if clip.spacing and transposed else clip.spacing,
        aspect=1 / clip.aspect if transposed else clip.aspect,
        orientation=1,
    )
