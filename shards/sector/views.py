"""The few pictures that stand for a whole clip when its screen is analysed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from shards.sources.clip import Clip

SEGMENTS = 4
COLOR_SAMPLES = 5
LAYOUT_SAMPLES = 2

Area = tuple[slice, slice]


class View(NamedTuple):
    gray: np.ndarray
    rgb: np.ndarray | None  # only its chroma is used

    def crop(self, area: Area) -> View:
        return View(self.gray[area], None if self.rgb is None else self.rgb[area])


class Views(NamedTuple):
    """For a still, each is the frame itself."""

    peak: View  # each pixel at its brightest: whatever is ever drawn shows here
    held: View  # what stays lit for a quarter of the clip: overlays stand out, and speckle and flow fade
    frames: list[np.ndarray]  # a few RGB frames, the most colorful one among them


def compute_views(clip: Clip) -> Views:
    read_rgb = clip.rgb or (lambda index: cv2.cvtColor(clip.grey[index], cv2.COLOR_GRAY2RGB))
    samples = [read_rgb(index) for index in _sample_indices(len(clip.grey), COLOR_SAMPLES)]
    segments = np.array_split(np.arange(len(clip.grey)), min(SEGMENTS, max(1, len(clip.grey) // 4)))
    floors = (reduce(cv2.min, (clip.grey[index] for index in segment)) for segment in segments)
    peak = View(reduce(cv2.max, clip.grey), reduce(cv2.max, samples) if clip.rgb else None)
    held = View(reduce(cv2.max, floors), reduce(cv2.min, samples) if clip.rgb else None)
    return Views(peak, held, sorted(samples, key=_rank_frame)[-LAYOUT_SAMPLES:])


def _rank_frame(rgb: np.ndarray) -> tuple[int, int]:
    """Color first, then brightness, so that blank frames come last."""
    red, green, blue = cv2.split(np.ascontiguousarray(rgb[::4, ::4]))
    return int(np.count_nonzero(cv2.absdiff(red, blue) > 48)), int(green.sum())


def _sample_indices(frame_count: int, count: int) -> list[int]:
    """Unevenly spaced, so that they cannot all fall at one phase of the heartbeat."""
    if frame_count <= count:
        return list(range(frame_count))
    return [int((index + 0.618 * index % 1) * frame_count / count) for index in range(count)]


def pad_bounds(bounds: Sequence[int], padding: int) -> Area:
    """`bounds` are left, top, width and height."""
    left, top, width, height = bounds
    return np.s_[
        max(0, top - padding) : top + height + padding, max(0, left - padding) : left + width + padding
    ]


def shrunk(image: np.ndarray, factor: int) -> np.ndarray:
    """By a whole factor, which is OpenCV's fast case. A remainder at the edge is dropped."""
    if factor == 1:
        return image
    height, width = (max(1, side // factor) for side in image.shape[:2])
    return cv2.resize(
        image[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA
    )


def enlarged(mask: np.ndarray, factor: int | tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """Undoes `shrunk`."""
    down, across = (factor, factor) if isinstance(factor, int) else factor
    mask = cv2.resize(mask, None, fx=across, fy=down, interpolation=cv2.INTER_NEAREST)[: shape[0], : shape[1]]
    return cv2.copyMakeBorder(
        mask, 0, shape[0] - mask.shape[0], 0, shape[1] - mask.shape[1], cv2.BORDER_REPLICATE
    )


def box(width: int, height: int | None = None) -> np.ndarray:
    return np.ones((height or width, width), np.uint8)


def above(image: np.ndarray, level: float) -> np.ndarray:
    """Masks here are 0 or 255, as OpenCV wants them."""
    return cv2.threshold(image, level, 255, cv2.THRESH_BINARY)[1]


def parts(mask: np.ndarray) -> list[tuple[np.ndarray, tuple[int, int, int, int]]]:
    """Each connected part's outer contour, and its left, top, width and height."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [(contour, cv2.boundingRect(contour)) for contour in contours]  # type: ignore[misc]


def select_components(is_weak: np.ndarray, is_strong: np.ndarray) -> np.ndarray:
    """A mask of the connected components of `is_weak` that hold a pixel of `is_strong`."""
    count, labels = cv2.connectedComponents(is_weak.view(np.uint8))
    values = np.zeros(count, np.uint8)
    values.put(labels[is_strong & is_weak].astype(np.intp), 255)
    return values.take(labels.astype(np.intp))
