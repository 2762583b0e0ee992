"""Segmentation masks: read from a file or drawn from outlines, then placed like their frames."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ImageSequence

from shards.geometry import Placement, turn, turn_back
from shards.location import Location
from shards.sources import format_by_name, judged
from shards.sources.clip import Rejected
from shards.sources.image import open_image
from shards.sources.volume import data_file, read_volume

UNLABELLED = 255
SUBPIXEL_BITS = 4
MOST_VALUES = 64
BLANK_MEANINGS = ("unlabelled", "background")


@dataclass(frozen=True, slots=True)
class MaskSource:
    file: Location | None = None
    outlines: dict[int, np.ndarray] | None = None  # frame number -> N x 2 points (x, y)
    blank: str | None = None  # what a frame of zeros means, if that is known: one of BLANK_MEANINGS
    read_stored: Callable[[], dict[int, np.ndarray]] | None = None  # gives masks in source pixels


def mask_digest(source: MaskSource) -> str:
    """Changes whenever the mask does."""
    digest = hashlib.sha256(b"unlabelled" if source.blank == "unlabelled" else b"")
    if source.file:
        with _blamed(source.file):
            digest.update(content := source.file.read())
            if source.file.name.lower().endswith(".mhd"):
                digest.update(data_file(source.file, content).read())
    for number, points in sorted((source.outlines or {}).items()):
        digest.update(b"%d:%b" % (number, points.tobytes()))
    return digest.hexdigest()[:16]


def placed_masks(source: MaskSource, frames: int, placement: Placement) -> dict[int, np.ndarray]:
    """Frame number -> stored labels, for the labelled frames."""
    upright = placement.source_height, placement.source_width
    shape = turn_back(np.empty(upright, bool), placement.orientation).shape
    if source.file:
        masks = _read(source.file, frames, source.blank)
    elif source.read_stored:
        masks = {index: mask for index, mask in source.read_stored().items() if index < frames}
    else:
        masks = {n: _fill(points, shape) for n, points in (source.outlines or {}).items() if n < frames}
    placed = {}
    for number, mask in sorted(masks.items()):
        if mask.shape == shape:
            mask = turn(mask, placement.orientation)
        elif mask.shape != upright:
            found = f"{mask.shape[1]} x {mask.shape[0]}"
            raise Rejected("mask does not fit", f"it is {found}, and the frames are {shape[1]} x {shape[0]}")
        placed[number] = placement.fit(mask[placement.crop], labels=True)
    return placed


@contextmanager
def _blamed(file: Location) -> Iterator[None]:
    try:
        with judged(file):
            yield
    except Rejected as error:
        raise Rejected("unreadable mask", f"{file.name}: {error}") from error


def _read(file: Location, frames: int, blank: str | None) -> dict[int, np.ndarray]:
    with _blamed(file):
        stack = read_volume(file)[0] if format_by_name(file.name) == "volume" else _read_image(file)
    labels = stack.astype(np.uint8)
    if stack.ndim != 3 or (labels != stack).any():
        raise Rejected("unreadable mask", f"{file.name} must hold one whole number from 0 to 255 a pixel")
    if len(labels) != frames:
        raise Rejected("mask does not fit", f"it has {len(labels)} frames, and the clip has {frames}")
    masks = {number: labels[number] for number in _labelled_frames(labels, blank, file)}
    values = np.flatnonzero(sum(np.bincount(mask.ravel(), minlength=256) for mask in masks.values()))
    if len(values) > MOST_VALUES:
        raise Rejected("unreadable mask", f"{file.name} has {len(values)} values: save it without smoothing")
    # White on black is how drawing programs save a mask of one structure.
    return {number: mask // 255 for number, mask in masks.items()} if list(values) == [0, 255] else masks


def _labelled_frames(labels: np.ndarray, blank: str | None, file: Location) -> list[int]:
    zeros, marked = ~labels.any((1, 2)), labels.min((1, 2)) == UNLABELLED
    # Tracing programs save an untraced frame as zeros, and so a frame that the structure has left.
    if blank is None and 0.5 < zeros.mean() < 1 and not marked.any():
        raise Rejected(
            "mostly blank mask needs --blank-masks",
            f"{zeros.sum()} of the {len(labels)} frames of {file.name} are all zeros. Give --blank-masks "
            "unlabelled if they were not traced, or --blank-masks background if nothing is there",
        )
    return np.flatnonzero(~(marked | zeros if blank == "unlabelled" else marked)).tolist()


def _read_image(file: Location) -> np.ndarray:
    with open_image(file) as image:
        if image.format == "JPEG":
            raise Rejected("a JPEG", "compression changes labels, so save masks as PNG")
        stack = np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])
    return stack[..., 0] if stack.ndim == 4 and (stack[..., :3] == stack[..., :1]).all() else stack


def _fill(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    corners = np.rint(points * (1 << SUBPIXEL_BITS)).astype(np.int32)
    return cv2.fillPoly(np.zeros(shape, np.uint8), [corners], (1,), shift=SUBPIXEL_BITS)
