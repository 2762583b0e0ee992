"""Check what tags say about color against the pixels. An ultrasound screen is mostly black and gray."""

from __future__ import annotations

import numpy as np

STEP = 4  # every fourth row is enough evidence
TOLERANCE = 6  # levels
MIN_GRAY_FRACTION = 0.2
EVIDENCE_RATIO = 4  # by which another reading must be better than the tagged one


def detect_ybr(frame: np.ndarray, is_tagged_ybr: bool) -> bool:
    """Whether the uint8 components of `frame` are Y, Cb and Cr. The tag decides if the pixels do not."""
    first, second, third = np.moveaxis(frame[::STEP, ::STEP].astype(np.int16), 2, 0)
    is_decisive = abs(first - 128) > 3 * TOLERANCE  # mid-gray is the same in both spaces
    ybr_fraction, rgb_fraction = (
        np.mean(is_decisive & (abs(second - neutral) <= TOLERANCE) & (abs(third - neutral) <= TOLERANCE))
        for neutral in (128, first)
    )
    tagged, other = (ybr_fraction, rgb_fraction) if is_tagged_ybr else (rgb_fraction, ybr_fraction)
    return is_tagged_ybr != bool(other > max(MIN_GRAY_FRACTION, EVIDENCE_RATIO * tagged))


def select_reading(readings: list[np.ndarray]) -> int:
    """The index of the right one among several readings of the same bytes. The first is the tagged one.

    In gray the last two components are equal, in RGB and in YBR. A wrong reading makes them differ.
    """
    noise = []
    for frame in readings:
        difference = frame[::STEP, :, 1].astype(np.int32) - frame[::STEP, :, 2]
        noise.append(np.abs(np.diff(difference, axis=1)).sum())
    best = int(np.argmin(noise))
    return best if EVIDENCE_RATIO * noise[best] < noise[0] else 0


def has_false_background(rgb: np.ndarray) -> bool:
    """Whether black has become the green or teal of a wrong conversion between RGB and YBR."""
    pixels = rgb[::STEP, ::STEP].astype(np.int16)
    return any(
        (abs(pixels - color) <= TOLERANCE).all(axis=2).mean() > MIN_GRAY_FRACTION
        for color in ((0, 135, 0), (0, 128, 128))
    )
