"""What every input format is turned into, and the ways in which a file can fall short."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from shards.errors import UserError

MAX_FRAMES = 10_000
MAX_SIDE = 8192
MAX_PIXELS = 2_000_000_000  # over all frames
MAX_FILE_BYTES = 8 << 30

# The reasons for rejecting a file that decodes, but whose picture must not be stored.
NOT_FOUND = "imaged region not found"
WRONG_COLORS = "wrong colors"
CONTENT_REASONS = (NOT_FOUND, WRONG_COLORS)

Frames = np.ndarray | list[np.ndarray]


class Rejected(UserError):
    """An echo file that cannot be stored. `reason` is one of a few phrases, by which files are counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Skipped(Rejected):
    """A file that is not an echocardiogram at all."""


class Header(NamedTuple):
    """What planning needs to know of a file. It identifies people, so it stays in the private folder."""

    format: str
    digest: str = ""
    frames: int = 1  # a guess, good enough to size shards
    patient: str = ""
    study_uid: str = ""
    accession: str = ""
    date: str = ""
    scanner: str = ""
    identifiers: Sequence[str] = ()  # names and other numbers, to keep out of labels


class Region(NamedTuple):
    """A part of the screen as the scanner's tags describe it. Right and bottom are exclusive."""

    mode: str
    left: int
    top: int
    right: int
    bottom: int


@dataclass
class Clip:
    """Decoded frames. Most clips need colour for a few frames only, so it is made on request."""

    grey: Frames  # each H x W uint8
    rgb: Callable[[int], np.ndarray] | None = None
    times: Sequence[float] | None = None  # seconds after the first frame
    spacing: float | None = None  # a pixel's width in mm
    aspect: float = 1.0  # a pixel's height over its width
    orientation: int = 1  # what makes the frames upright, as an EXIF code
    regions: Sequence[Region] = ()

    @classmethod
    def from_array(cls, pixels: np.ndarray) -> Clip:
        """From T x H x W (x 3) values of any depth."""
        pixels = to_uint8(pixels)
        if pixels.ndim == 3:
            return cls(pixels)
        grey = [cv2.cvtColor(interleaved(frame), cv2.COLOR_RGB2GRAY) for frame in pixels]
        return cls(grey, lambda number: interleaved(pixels[number]))


def interleaved(frame: np.ndarray) -> np.ndarray:
    """OpenCV joins colour planes twenty times faster than NumPy does."""
    return frame if frame.flags.c_contiguous else cv2.merge([frame[..., plane] for plane in range(3)])


def check_limits(frames: int, height: int, width: int) -> None:
    if frames > MAX_FRAMES or max(height, width) > MAX_SIDE or frames * height * width > MAX_PIXELS:
        raise Rejected(
            "too large",
            f"{frames} frames of {width} x {height}; the limits are {MAX_FRAMES:,} frames, "
            f"{MAX_SIDE} pixels a side and {MAX_PIXELS:,} pixels in all",
        )


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """One scale for the whole clip: the smallest of 0-1, 8, 10, 12, 14 and 16 bits that holds it.

    Values that fit none of these are stretched from the clip's lowest to its highest.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        pixels = np.nan_to_num(pixels, nan=0, posinf=0, neginf=0)
    low, high = float(pixels.min()), float(pixels.max())
    tops = [top for top in (1, 255, 1023, 4095, 16383, 65535) if round(high, 2) <= top]
    if low >= 0 and tops:
        low, high = 0, tops[0]
    scale = 255 / ((high - low) or 1)
    scaled = np.empty(pixels.shape, np.uint8)
    for frame, target in zip(pixels, scaled, strict=True):
        target[...] = np.rint((frame.astype(np.float32) - low) * scale).clip(0, 255)
    return scaled


def even_times(count: int, fps: float | None) -> list[float] | None:
    return [number / fps for number in range(count)] if fps and 0 < fps < float("inf") else None
