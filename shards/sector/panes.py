"""Turn the layout network's labels into the outline of the panes that hold echoes, and the clip's mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from shards.sector.layout import OUTPUT_SIZE, Content, Layout
from shards.sector.views import above, box, parts, select_components
from shards.sources.clip import NOT_FOUND, Region, Rejected

SIGNAL = slice(Content.TISSUE, Content.RENDERING + 1)
STRIPS = {"m-mode": Content.M_MODE, "spectral": Content.SPECTRUM}
MODES = {Content.M_MODE: "m-mode", Content.SPECTRUM: "spectral", Content.RENDERING: "3d"}
WORKING_SIZE = (384, 288)
MARGIN = 2  # pixels at WORKING_SIZE
DEEP_INSIDE = 25  # the side of the erosion kernel
WEAK_SIGNAL = 0.3  # probabilities
STRONG_SIGNAL = 0.8
WEAK_PANEL = 0.05
CERTAIN_PANEL = 0.98
MIN_PIECE = 0.003  # fractions of the frame
MIN_PANE = 0.01
MIN_MODE_FRACTION = 0.2  # of the signal
MAX_FOREIGN_FRACTION = 0.3  # of signal and non-ultrasound together


class Panes(NamedTuple):
    """Masks of the frame's size."""

    outline: np.ndarray  # with a margin
    interior: np.ndarray  # without it
    panels: np.ndarray  # bars, menus and photographs, which may overlap the outline
    mode: str


def find_panes(layout: Layout, shape: tuple[int, ...], regions: Sequence[Region]) -> Panes:
    """`layout` is of frames of `shape`, and `regions` are from the file's tags."""
    content = layout.content
    areas = (content * layout.is_lit).mean(axis=(1, 2))
    foreign_area = areas[Content.NOT_ULTRASOUND]
    if foreign_area > max(MIN_PANE, MAX_FOREIGN_FRACTION * (foreign_area + areas[SIGNAL].sum())):
        raise Rejected(NOT_FOUND, "it is not an ultrasound image, but looks like a photograph or a document")
    content = _apply_regions(content, shape, regions)
    kind = _select_content(content)
    signal = _upsample(content[SIGNAL].sum(axis=0))
    is_strip = (
        _upsample(content[kind]) > signal / 2 if kind in STRIPS.values() else np.zeros_like(signal, bool)
    )
    outline = np.zeros(signal.shape, np.uint8)
    for contour, _ in _find_pieces(signal * ~is_strip):
        cv2.fillConvexPoly(outline, cv2.convexHull(contour), (255,))
    for _, bounds in _find_pieces(signal * is_strip):
        cv2.rectangle(outline, bounds, (255,), cv2.FILLED)
    if np.count_nonzero(outline) < MIN_PANE * outline.size:
        raise Rejected(NOT_FOUND, "too little of the picture looks like tissue")
    # A solid patch of flow can look like a color bar, but bars are rare deep inside a pane.
    panel = _upsample((content[Content.PANEL] + content[Content.NOT_ULTRASOUND]) * (layout.flow < 0))
    is_deep = cv2.erode(outline, box(DEEP_INSIDE), borderValue=(0,)) > 0
    is_panel = panel > np.where(is_deep, CERTAIN_PANEL, STRONG_SIGNAL)
    masks = (
        cv2.dilate(outline, box(2 * MARGIN + 1)),
        cv2.erode(outline, box(2 * MARGIN + 1)),
        cv2.dilate(select_components(panel > np.maximum(WEAK_PANEL, signal / 2), is_panel), box(5)),
    )
    outline, interior, panels = (above(cv2.resize(mask, (shape[1], shape[0])), 127) for mask in masks)
    return Panes(outline, interior, panels, MODES.get(kind, "b-mode"))


def _apply_regions(content: np.ndarray, shape: tuple[int, ...], regions: Sequence[Region]) -> np.ndarray:
    """Tags say what kind of signal a region holds. They go stale, so the pixels say where signal is."""
    content = content.copy()
    scale_y, scale_x = np.divide(OUTPUT_SIZE[::-1], shape)
    for region in sorted(regions, key=lambda region: region.mode in STRIPS):
        rows = slice(round(region.top * scale_y), round(region.bottom * scale_y))
        columns = slice(round(region.left * scale_x), round(region.right * scale_x))
        area = content[:, rows, columns]
        for source in (Content.TISSUE, Content.M_MODE, Content.SPECTRUM):
            probability = area[source].copy()
            area[source] = 0
            area[STRIPS.get(region.mode, Content.TISSUE)] += probability
    return content


def _select_content(content: np.ndarray) -> Content:
    """A strip or a rendering decides the mode, though it usually shares the screen with a B-mode pane."""
    areas = np.bincount(content.argmax(axis=0).ravel(), minlength=len(Content))
    kind = max(MODES, key=areas.__getitem__)
    return kind if areas[list(MODES)].sum() > MIN_MODE_FRACTION * areas[SIGNAL].sum() else Content.TISSUE


def _upsample(probability: np.ndarray) -> np.ndarray:
    return cv2.resize(probability, WORKING_SIZE)


def _find_pieces(probability: np.ndarray) -> list[tuple[np.ndarray, tuple[int, int, int, int]]]:
    mask = cv2.morphologyEx(above(probability, WEAK_SIGNAL).astype(np.uint8), cv2.MORPH_OPEN, box(5))
    mask = select_components(mask > 0, probability > STRONG_SIGNAL)
    return [piece for piece in parts(mask) if cv2.contourArea(piece[0]) > MIN_PIECE * mask.size]
