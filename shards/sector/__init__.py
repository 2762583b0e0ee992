"""Find the imaged region of a clip, and what is drawn over it. docs/privacy.md has the limits.

views (a few pictures that stand for the clip) -> layout -> panes -> overlays, through cine if it moves
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

from shards.sector.cine import find_cine_overlays
from shards.sector.layout import compute_layout
from shards.sector.overlays import Overlays, count_scales, find_overlays
from shards.sector.panes import find_panes
from shards.sector.views import Views, box, compute_views, pad_bounds
from shards.sources.clip import NOT_FOUND, Clip, Rejected, Skipped

PUBLISHED_SIDE = 128
ALREADY_CROPPED = 0.9  # of the frame's width and height
RIM_FRACTION = 0.03  # of the frame's longer side
CONTEXT = 24  # pixels around the region, so that letters on its edge are seen whole
FLOW_LOGIT = 2
MIN_FLOW_CELLS = 2
MAX_TEXT_FRACTION = 0.5
MAX_UNIFORM_FRACTION = 0.99  # of the kept pixels, within four gray levels
MAX_MASK_LEVELS = 8


@dataclass(frozen=True)
class Sector:
    outline: np.ndarray  # what the stored frame is fitted around
    kept: np.ndarray  # the imaged region, less its overlays
    interior: np.ndarray  # the imaged region with its overlays, and without a margin
    mode: str
    colour: bool

    @property
    def to_scale(self) -> bool:
        """A strip's axes are time and depth or speed, and a rendering has perspective."""
        return self.mode in ("b-mode", "colour")


def find_sector(clip: Clip, cropped: bool) -> Sector:
    """`cropped` says that the file is from a public data set. Its small frames are then kept whole."""
    shape = clip.grey[0].shape
    views = compute_views(clip)
    layout = compute_layout(views.frames)
    if cropped and max(shape) <= PUBLISHED_SIDE:
        whole = np.full(shape, 255, np.uint8)
        has_flow = _has_flow(layout.flow, whole)
        return Sector(whole, whole, whole, "colour" if has_flow else "b-mode", has_flow)
    if 1 < np.count_nonzero(cv2.calcHist([views.peak.gray], [0], None, [256], (0, 256))) <= MAX_MASK_LEVELS:
        raise Skipped("mask or drawing")
    outline, interior, panels, mode = find_panes(layout, shape, clip.regions)
    region = outline
    if min(np.divide(cv2.boundingRect(outline)[2:], shape[::-1])) > ALREADY_CROPPED:
        # Such frames keep their publishers' geometry, and the faint rim that compression gives a fan.
        region = cv2.dilate(outline, box(int(RIM_FRACTION * max(shape)) | 1))
        outline = np.full_like(outline, 255)
    text, graphics = _find_overlays_in_region(clip, views, region)
    if np.count_nonzero(region & text) > MAX_TEXT_FRACTION * np.count_nonzero(region):
        raise Rejected(NOT_FOUND, "the picture is mostly text")
    kept = cv2.subtract(region, text | graphics | panels)
    levels = cv2.calcHist([views.peak.gray], [0], kept, [64], (0, 256))
    if levels.max() >= MAX_UNIFORM_FRACTION * levels.sum():
        raise Rejected(NOT_FOUND, "the picture is blank")
    has_flow = _has_flow(layout.flow, kept)
    return Sector(outline, kept, interior, "colour" if has_flow and mode == "b-mode" else mode, has_flow)


def _find_overlays_in_region(clip: Clip, views: Views, region: np.ndarray) -> Overlays:
    """The overlay network is the costliest step, so it sees only the bounding box of `region`."""
    area = pad_bounds(cv2.boundingRect(region), CONTEXT)
    scale_count = count_scales(region[area].shape)
    if len(clip.grey) > 1:
        found = find_cine_overlays(clip, views, area, region, scale_count)
    else:
        found = find_overlays(views.peak.crop(area), scale_count)
    whole = Overlays(np.zeros_like(region), np.zeros_like(region))
    whole.text[area], whole.graphics[area] = found
    return whole


def _has_flow(logits: np.ndarray, region: np.ndarray) -> bool:
    is_inside = cv2.resize(region, logits.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) > 0
    return int(np.count_nonzero(logits[is_inside] > FLOW_LOGIT)) >= MIN_FLOW_CELLS
