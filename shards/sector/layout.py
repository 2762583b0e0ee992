"""Label each part of a screen with layout.onnx, a small U-Net that tools/screen_networks trains."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from itertools import cycle
from typing import NamedTuple

import cv2
import numpy as np

from shards.sector.network import run_network, shuffle_pixels

INPUT_SIZE = (256, 192)  # width and height; every screen is stretched to this
OUTPUT_SIZE = (128, 96)
BLACK_LEVEL = 8
# Square roots spread the dark levels, where dim tissue differs from the background.
SQUARE_ROOT = np.rint(np.sqrt(np.arange(256) * 255)).astype(np.uint8)


class Content(IntEnum):
    BACKGROUND = 0
    PANEL = 1  # banners, menus, gray bars and color bars
    TISSUE = 2
    M_MODE = 3
    SPECTRUM = 4
    RENDERING = 5
    NOT_ULTRASOUND = 6


class Layout(NamedTuple):
    """The arrays have OUTPUT_SIZE."""

    content: np.ndarray  # a probability for each Content, on the first axis
    flow: np.ndarray  # the logit of color Doppler
    is_lit: np.ndarray  # False where the last frame is black


def compute_layout(frames: Sequence[np.ndarray]) -> Layout:
    """From RGB frames of one clip: their mean content, and flow wherever any of them has it."""
    # Every other pass is mirrored, which evens out errors. A still gets one pass of each kind.
    passes = zip(frames if len(frames) > 1 else [*frames, *frames], cycle((1, -1)), strict=False)
    logits = np.stack([_compute_logits(frame, step) for frame, step in passes])
    odds = np.exp(logits[:, :-1] - logits[:, :-1].max(axis=1, keepdims=True))
    content = (odds / odds.sum(axis=1, keepdims=True)).mean(axis=0)
    is_lit = cv2.resize(frames[-1], OUTPUT_SIZE).max(axis=2) > BLACK_LEVEL
    # Black shows nothing, whatever the network takes it for.
    content[Content.NOT_ULTRASOUND] *= is_lit
    return Layout(content, logits[:, -1].max(axis=0), is_lit)


def _compute_logits(rgb: np.ndarray, column_step: int) -> np.ndarray:
    planes = normalize_layout_planes(make_layout_planes(rgb))[..., ::column_step]
    return shuffle_pixels(run_network("layout", np.ascontiguousarray(planes)))[..., ::column_step]


def make_layout_planes(rgb: np.ndarray) -> np.ndarray:
    """uint8, 192 x 256 x 5: luma, two chromas, and the grain along each axis, which resizing removes."""
    double_size = 2 * INPUT_SIZE[0], 2 * INPUT_SIZE[1]
    is_large = rgb.shape[1] > 2 * double_size[0]
    rgb = cv2.resize(rgb, double_size, interpolation=cv2.INTER_AREA if is_large else cv2.INTER_LINEAR_EXACT)
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    grain = [cv2.absdiff(gray, np.roll(gray, 1, axis)) for axis in (1, 0)]
    small, *grain = (cv2.resize(plane, INPUT_SIZE, interpolation=cv2.INTER_AREA) for plane in (rgb, *grain))
    return cv2.merge([cv2.cvtColor(small, cv2.COLOR_RGB2YCrCb), *grain])


def normalize_layout_planes(planes: np.ndarray) -> np.ndarray:
    """float32, 5 x 192 x 256, with a black screen at zero."""
    luma, red, blue, *grain = cv2.split(planes)
    luma, *grain = (cv2.LUT(plane, SQUARE_ROOT) for plane in (luma, *grain))
    offsets = np.array([0, 128, 128, 0, 0], np.float32)[:, None, None]
    scales = np.array([1 / 96, 1 / 24, 1 / 24, 1 / 48, 1 / 48], np.float32)[:, None, None]
    return (np.stack([luma, red, blue, *grain]) - offsets) * scales
