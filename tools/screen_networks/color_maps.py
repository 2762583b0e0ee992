"""Lookup tables (256 x 3) for tissue tints, flow and surface renderings, and overlay colors."""

import cv2
import numpy as np
from numpy.random import Generator

from tools.screen_networks.fields import choose_item, clip_to_uint8

Stops = list[tuple[int, int, int]]
GRAY = np.repeat(np.arange(256, dtype=np.uint8)[:, None], 3, axis=1)

# From the fastest flow away from the probe to the fastest toward it.
FLOW_MAPS: list[Stops] = [
    [(0, 255, 255), (0, 110, 255), (0, 0, 110), (110, 0, 0), (255, 40, 0), (255, 255, 0)],
    [(90, 150, 255), (10, 20, 240), (10, 10, 130), (130, 10, 10), (230, 15, 15), (255, 130, 60)],
    [(200, 240, 255), (30, 120, 210), (20, 40, 130), (130, 20, 40), (210, 40, 60), (255, 210, 140)],
    [(255, 230, 90), (240, 120, 10), (130, 20, 0), (130, 20, 0), (240, 120, 10), (255, 230, 90)],
    [(30, 60, 230), (20, 50, 220), (20, 50, 200), (200, 30, 20), (215, 35, 20), (230, 40, 30)],
]
HELD_OUT_FLOW_MAPS: list[Stops] = [
    [(60, 255, 170), (20, 150, 200), (30, 20, 150), (150, 0, 50), (240, 70, 70), (255, 240, 200)],
    [(230, 230, 255), (90, 70, 255), (40, 0, 140), (120, 30, 0), (250, 110, 0), (250, 200, 30)],
]
# The colors at a third, two thirds and all of the brightness range.
TINTS: list[Stops] = [
    [(100, 80, 55), (190, 165, 125), (255, 245, 220)],
    [(130, 65, 15), (225, 150, 70), (255, 235, 190)],
    [(72, 84, 96), (155, 172, 186), (240, 250, 255)],
    [(40, 75, 130), (110, 165, 220), (225, 245, 255)],
    [(110, 90, 10), (205, 180, 50), (255, 250, 170)],
    [(150, 30, 10), (250, 150, 30), (255, 255, 210)],
    [(135, 60, 35), (220, 140, 95), (255, 225, 185)],
    [(50, 100, 90), (130, 195, 175), (225, 255, 245)],
]
HELD_OUT_TINTS: list[Stops] = [
    [(105, 70, 85), (195, 150, 170), (255, 235, 245)],
    [(115, 75, 40), (205, 135, 80), (255, 200, 130)],
    [(70, 70, 125), (150, 155, 210), (245, 245, 255)],
]


def _interpolate_stops(rng: Generator, levels: tuple[int, ...], stops: Stops, jitter: float) -> np.ndarray:
    colors = np.array(stops) + rng.normal(0, jitter, (len(stops), 3)) * np.any(stops, axis=1)[:, None]
    return clip_to_uint8(np.stack([np.interp(range(256), levels, channel) for channel in colors.T], -1))


def sample_flow_map(rng: Generator, held_out: bool = False) -> np.ndarray:
    stops = choose_item(rng, HELD_OUT_FLOW_MAPS if held_out else FLOW_MAPS)
    return _interpolate_stops(rng, (0, 64, 127, 128, 192, 255), stops, 14)


def sample_tint(rng: Generator, probability: float, held_out: bool = False) -> np.ndarray:
    """A tinted table with the given `probability`, otherwise GRAY."""
    if rng.random() >= probability:
        return GRAY
    stops = [(0, 0, 0), *choose_item(rng, HELD_OUT_TINTS if held_out else TINTS)]
    table = _interpolate_stops(rng, (0, 85, 170, 255), stops, 7)
    saturation = min(1, rng.uniform(0.3, 1.6))
    return cv2.addWeighted(table, saturation, GRAY, 1 - saturation, 0)


def apply_color_map(gray: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), table[None])


def sample_overlay_color(rng: Generator) -> tuple[float, ...]:
    """White, gray or a bright hue, as scanners draw on black."""
    kind = rng.random()
    if kind < 0.5:
        return (min(255, rng.uniform(150, 290)),) * 3
    if kind < 0.7:
        return (rng.uniform(0, 130), rng.uniform(160, 255), rng.uniform(0, 230))
    if kind < 0.82:
        return (rng.uniform(210, 255), rng.uniform(180, 255), rng.uniform(0, 130))
    return tuple(rng.permutation([rng.uniform(190, 255), rng.uniform(0, 255), rng.uniform(0, 160)]))
