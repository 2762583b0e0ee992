"""Find burned-in text and line graphics, on black or over echoes, with overlays.onnx. No text is read."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from shards.sector.network import run_network, shuffle_pixels
from shards.sector.views import View, above, box, enlarged, select_components, shrunk

STRIDE = 8  # of the network's coarsest layer
TEXT_CELL = 4  # pixels a side
GRAPHICS_CELL = 2
TEXT_MARGIN = (5, 3)  # the dilation kernel's width and height, in cells
EXTENSION_CELLS = 12
MIN_WORD_CELLS = 9  # shorter text, such as an axis numeral, is not extended
LARGE_TEXT_CELLS = 3  # the least height of text that counts in a downscaled copy
MIN_DOWNSCALED_SIDE = 100
MAX_LINE_WIDTH = 8  # pixels
MIN_LINE_CONTRAST = 30  # levels
MAX_PIXELS = 1 << 21  # Larger pictures are scored in strips, to bound the memory.
STRIP_OVERLAP = 64


class Thresholds(NamedTuple):
    """Logits. A cell above `weak` counts only if it is connected to one above `strong`."""

    strong: float
    weak: float


FRAME_TEXT = Thresholds(2, -1.5)
EXTENSION = Thresholds(4, -4)
LARGE_TEXT = Thresholds(6, 1)
GRAPHICS = Thresholds(3, 0)


class Overlays(NamedTuple):
    text: np.ndarray  # whole lines, with a margin: blanking only the strokes would write them in black
    graphics: np.ndarray  # calipers, cursors, traces and ticks


def make_overlay_input(gray: np.ndarray, rgb: np.ndarray | None) -> np.ndarray:
    """6 x H/2 x W/2: the four lumas of each 2 x 2 block of `gray`, and the two chromas of `rgb`."""
    planes = np.full((6, gray.shape[0] // 2, gray.shape[1] // 2), 128, np.uint8)
    planes[:4] = [gray[y::2, x::2] for y in (0, 1) for x in (0, 1)]
    if rgb is not None:
        planes[4:] = cv2.split(cv2.cvtColor(shrunk(rgb, 2), cv2.COLOR_RGB2YCrCb))[1:]
    return (planes - np.float32(128)) / 64


def count_scales(shape: tuple[int, ...]) -> int:
    """The network knows text of up to 38 pixels. Larger text is looked for in ever smaller copies."""
    return max(1, (min(shape) // MIN_DOWNSCALED_SIDE).bit_length())


def find_overlays(view: View, scale_count: int) -> Overlays:
    """Search one frame. `scale_count` is from `count_scales`."""
    logits = compute_overlay_logits(*view)
    text = add_large_text(select_text(logits, FRAME_TEXT, view.gray.shape), view, scale_count)
    return Overlays(text, select_graphics(logits, GRAPHICS, view))


def add_large_text(known: np.ndarray, view: View, scale_count: int) -> np.ndarray:
    """The mask `known`, and the text that downscaled copies of `view` show."""
    gray, rgb = view
    for scale in range(1, scale_count):
        gray = shrunk(gray, 2)
        rgb = None if rgb is None else shrunk(rgb, 2)
        cell = TEXT_CELL << scale
        logits = compute_overlay_logits(gray, rgb)[0]
        # Downscaled speckle can look like small text, and known text would only get a wider margin.
        is_strong = cv2.erode(logits, box(1, LARGE_TEXT_CELLS), borderValue=(0,)) > LARGE_TEXT.strong
        is_strong &= enlarged(known[cell // 2 :: cell, cell // 2 :: cell], 1, logits.shape) == 0
        known = known | _add_margin(select_components(logits > LARGE_TEXT.weak, is_strong), cell, known.shape)
    return known


def compute_overlay_logits(gray: np.ndarray, rgb: np.ndarray | None) -> np.ndarray:
    """5 x H/4 x W/4, rounded up: the text logit, then the graphics logits of the cell's four quarters."""
    bottom, right = (-side % STRIDE for side in gray.shape)
    gray = cv2.copyMakeBorder(gray, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    rgb = None if rgb is None else cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    height = MAX_PIXELS // gray.shape[1] // STRIDE * STRIDE
    strips = []
    for top in range(0, len(gray), height):
        rows = slice(max(0, top - STRIP_OVERLAP), top + height + STRIP_OVERLAP)
        logits = run_network("overlays", make_overlay_input(gray[rows], None if rgb is None else rgb[rows]))
        strips.append(logits[:, (top - rows.start) // TEXT_CELL :][:, : height // TEXT_CELL])
    return np.concatenate(strips, axis=1)


def select_text(logits: np.ndarray, thresholds: Thresholds, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of `shape`, from the result of `compute_overlay_logits`."""
    cells = select_components(logits[0] > thresholds.weak, logits[0] > thresholds.strong)
    # A line may run on through tissue or flow of its own color, where its letters hardly show.
    is_certain = (cells > 0) & (logits[0] > EXTENSION.strong)
    words = cv2.morphologyEx(is_certain.view(np.uint8), cv2.MORPH_OPEN, box(MIN_WORD_CELLS, 1))
    is_in_line = cv2.dilate(words, box(2 * EXTENSION_CELLS + 1, 1)) > 0
    cells[is_in_line & (logits[0] > EXTENSION.weak)] = 255
    return _add_margin(cells, TEXT_CELL, shape)


def _add_margin(cells: np.ndarray, cell: int, shape: tuple[int, ...]) -> np.ndarray:
    return enlarged(cv2.dilate(cells, box(*TEXT_MARGIN)), cell, shape)


def select_graphics(
    logits: np.ndarray, thresholds: Thresholds, view: View, min_contrast: int = MIN_LINE_CONTRAST
) -> np.ndarray:
    """The network's cells, narrowed to the pixels that form a thin line in luma or in saturation."""
    logits = shuffle_pixels(logits[1:])[0]
    cells = select_components(logits > thresholds.weak, logits > thresholds.strong)
    mask = enlarged(cells, GRAPHICS_CELL, view.gray.shape)
    if not cells.any():
        return mask
    planes = [view.gray]
    if view.rgb is not None:
        # A colored line may be darker than the tissue under it, but is more saturated.
        channels = cv2.split(view.rgb)
        planes.append(cv2.subtract(reduce(cv2.max, channels), reduce(cv2.min, channels)))
    ridges = (cv2.morphologyEx(plane, cv2.MORPH_TOPHAT, box(MAX_LINE_WIDTH + 1)) for plane in planes)
    is_line = above(reduce(cv2.max, ridges), min_contrast)
    return cv2.dilate(cv2.dilate(mask, box(3)) & is_line, box(3))
