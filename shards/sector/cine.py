"""Find the overlays of a cine, without running the network on every frame.

The cine's two views propose text. Moving valves and walls leave patterns like letters in those views, so
a proposal counts only as far as a single frame confirms it, unless it is static and beyond doubt.
"""

from __future__ import annotations

import cv2
import numpy as np

from shards.sector.overlays import (
    GRAPHICS,
    Overlays,
    Thresholds,
    add_large_text,
    compute_overlay_logits,
    select_graphics,
    select_text,
)
from shards.sector.views import Area, View, Views, box, pad_bounds, parts, select_components
from shards.sources.clip import Clip

STATIC_TEXT = Thresholds(5, -1.5)
HELD_PROPOSAL = Thresholds(1, 0)
PEAK_PROPOSAL = Thresholds(2, 1)
CONFIRMED_TEXT = Thresholds(1.5, -1.5)
MOVING_GRAPHICS = Thresholds(5, 0)
MOVING_LINE_CONTRAST = 40  # levels
MIN_PROPOSAL_SIDE = 9  # pixels; anything thinner is the rim of known text
CONTEXT = 32  # pixels around a proposal


def find_cine_overlays(
    clip: Clip, views: Views, area: Area, region: np.ndarray, scale_count: int
) -> Overlays:
    """Masks for `area` of the frame. Proposals outside the mask `region` are not worth confirming."""
    peak = views.peak.crop(area)
    held = views.held.crop(area)
    shape = peak.gray.shape
    peak_logits = compute_overlay_logits(*peak)
    held_logits = compute_overlay_logits(*held)
    text = select_text(held_logits, STATIC_TEXT, shape)
    proposals = select_text(held_logits, HELD_PROPOSAL, shape) | select_text(
        peak_logits, PEAK_PROPOSAL, shape
    )
    proposals = cv2.subtract(add_large_text(proposals, peak, scale_count), text) & region[area]
    for _, bounds in parts(cv2.morphologyEx(proposals, cv2.MORPH_OPEN, box(MIN_PROPOSAL_SIDE))):
        window = pad_bounds(bounds, max(CONTEXT, min(bounds[2:])))
        is_proposed = proposals[window] > 0
        for index in _select_frames(clip, area, window, peak.gray[window] * is_proposed):
            frame = View(clip.grey[index], clip.rgb(index) if clip.rgb else None).crop(area).crop(window)
            found = select_text(compute_overlay_logits(*frame), CONFIRMED_TEXT, is_proposed.shape)
            text[window] |= select_components(add_large_text(found, frame, scale_count) > 0, is_proposed)
    graphics = select_graphics(held_logits, GRAPHICS, held) | select_graphics(
        peak_logits, MOVING_GRAPHICS, peak, MOVING_LINE_CONTRAST
    )
    return Overlays(text, graphics)


def _select_frames(clip: Clip, area: Area, window: Area, peak: np.ndarray) -> list[int]:
    """Transient text is in the frames that reach `peak` most. Faint text shows best in the darkest."""
    scores = [int(peak[frame[area][window] >= peak].sum()) for frame in clip.grey]
    return list(dict.fromkeys(np.argsort(scores, kind="stable")[[-1, -2, 0]].tolist()))
