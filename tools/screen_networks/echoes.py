"""Synthetic ultrasound textures of SIDE x SIDE pixels. They vary more than those of scanners do."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from shards.phantom import VIEWS, Scan, draw_patient
from tools.screen_networks.fields import (
    COLUMNS,
    ROWS,
    SIDE,
    clip_to_uint8,
    make_grain,
    make_smooth_field,
    make_speckle,
    sample_log_uniform,
)

PHANTOM_SEED = 7000
PHANTOM_COUNT = 60


def _make_anatomy(rng: Generator) -> np.ndarray:
    """The log of echo strength: chambers, walls, bright layers and point reflectors."""
    cells = sample_log_uniform(rng, 2, 9)
    shape = make_smooth_field(rng, cells, cells * sample_log_uniform(rng, 0.6, 2.5))
    strength = rng.uniform(0.1, 1.3) * np.tanh(shape * sample_log_uniform(rng, 1, 8))
    strength += rng.uniform(0, 1.8) * np.exp(
        -(((shape - rng.normal()) * sample_log_uniform(rng, 3, 14)) ** 2)
    )
    fine = make_smooth_field(rng, sample_log_uniform(rng, 4, 40), sample_log_uniform(rng, 10, 70))
    strength += rng.uniform(0, 0.6) * fine
    if rng.random() < 0.35:
        spots = make_smooth_field(rng, sample_log_uniform(rng, 20, 70), sample_log_uniform(rng, 40, 110))
        strength += rng.uniform(1, 3) * np.maximum(spots + 0.4 * shape - rng.uniform(1, 2), 0)
    if rng.random() < 0.3:  # fascia and muscle fibers
        layers = make_smooth_field(rng, sample_log_uniform(rng, 2, 12), sample_log_uniform(rng, 40, 130))
        layers = cv2.remap(
            layers, COLUMNS, ROWS + rng.uniform(0, 8) * shape, 1, borderMode=cv2.BORDER_REFLECT
        )
        strength += rng.uniform(0.4, 1.3) * np.maximum(layers, 0) * (rng.uniform(80, 400) > ROWS)
    if rng.random() < 0.3:  # specular interfaces: thin, bright and nearly across the beams
        for _ in range(rng.integers(1, 5)):
            offset = ROWS - rng.uniform(0, SIDE) - rng.uniform(0, 12) * make_smooth_field(rng, 2, 0)[0]
            extent = np.exp(-(((COLUMNS[0] - rng.uniform(0, SIDE)) / rng.uniform(15, 150)) ** 2))
            strength += rng.uniform(2, 6) * extent / (1 + (offset / rng.uniform(0.6, 2.5)) ** 4)
    if rng.random() < 0.2:  # shadows along the beams
        strength += rng.uniform(0.1, 0.6) * make_smooth_field(rng, sample_log_uniform(rng, 8, 120), 1)
    return strength


def _compress_dynamic_range(rng: Generator, strength: np.ndarray) -> np.ndarray:
    """Gain, compression, and the scanner's smoothing or sharpening."""
    if rng.random() < 0.45:
        smooth = cv2.GaussianBlur(strength, (0, 0), rng.uniform(0.7, 2.5))
        strength = smooth + sample_log_uniform(rng, 0.1, 1.8) * (strength - smooth)
    if rng.random() < 0.5:
        return clip_to_uint8(rng.uniform(-10, 150) + sample_log_uniform(rng, 14, 70) * strength)
    gain = sample_log_uniform(rng, 25, 150)
    return clip_to_uint8(gain * np.exp(rng.uniform(0.2, 0.75) * strength) - rng.uniform(0, 25))


def make_tissue(rng: Generator) -> np.ndarray:
    """B-mode before scan conversion: depth x beam."""
    sigma = sample_log_uniform(rng, 0.4, 1.6)
    speckle = make_speckle(rng, sigma * sample_log_uniform(rng, 0.8, 3), sigma)
    strength = _make_anatomy(rng) * (rng.random() < 0.9) + speckle * min(1, rng.uniform(0.4, 1.6))
    if rng.random() < 0.5:  # reverberation in the chest wall
        rings = make_smooth_field(rng, sample_log_uniform(rng, 1, 50), sample_log_uniform(rng, 40, 150))
        decay = np.exp(-ROWS / sample_log_uniform(rng, 8, 50))
        strength += rng.uniform(0.5, 2) * decay * (rings + rng.uniform(-0.5, 1.5))
    return _compress_dynamic_range(rng, strength)


def make_flow(rng: Generator) -> np.ndarray:
    """Three planes: the index into a flow map, the variance (shown in green), and 255 where flow is shown."""
    cells = sample_log_uniform(rng, 3, 22)
    turbulence = np.clip(make_smooth_field(rng, 4, 4) + rng.normal(-0.3), 0, 1.5)
    eddies = make_grain(rng, sample_log_uniform(rng, 0.7, 3), sample_log_uniform(rng, 0.5, 2))
    speed = sample_log_uniform(rng, 0.3, 1.3) * make_smooth_field(rng, min(cells, 12), min(cells, 12))
    speed += eddies * (0.06 + turbulence * rng.random())
    variance = turbulence * np.maximum(make_grain(rng, 1.5, 1) + 0.5, 0) * max(0, rng.uniform(-130, 130))
    power = make_smooth_field(rng, cells, cells) + rng.uniform(-0.3, 0.4) * eddies
    is_shown = (power > rng.uniform(-1, 1.7)) & (abs(speed) > rng.uniform(0, 0.15))
    planes = np.dstack([(speed * 128 + 128).astype(int) % 256, variance.clip(0, 255), is_shown * 255])
    scale = sample_log_uniform(rng, 0.4, 1)
    coarse = cv2.resize(
        planes.astype(np.uint8), None, fx=scale, fy=scale**0.5, interpolation=cv2.INTER_NEAREST
    )
    return cv2.resize(coarse, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST)


def paint_flow(rgb: np.ndarray, flow: np.ndarray, table: np.ndarray, opacity: float = 1) -> None:
    """Draw the planes of `make_flow` on `rgb` in place."""
    colors = table[flow[..., 0]]
    colors[..., 1] = cv2.add(colors[..., 1], flow[..., 1])
    cv2.copyTo(cv2.addWeighted(colors, opacity, rgb, 1 - opacity, 0), flow[..., 2], rgb)


def _make_waveform(rng: Generator, period: float) -> np.ndarray:
    """A periodic function of the column, within about -1 and 1."""
    phase = (COLUMNS[0] + rng.uniform(0, 3) * make_smooth_field(rng, 4, 0)[0]) / period + rng.random()
    if rng.random() < 0.4:
        harmonics = range(1, rng.integers(2, 6))
        wave = sum(
            np.sin(2 * np.pi * (n * phase + rng.random())) * rng.uniform(0.3, 1) / n for n in harmonics
        )
        return np.asarray(wave, np.float32)
    wave = np.zeros(SIDE, np.float32)
    for pulse in range(rng.integers(1, 4)):
        position = ((phase + rng.random()) % 1 / rng.uniform(0.12, 0.8)).clip(0, 1) ** rng.uniform(0.5, 1.1)
        amplitude = rng.uniform(-0.9, 0.9) if pulse else 1
        wave += amplitude * abs(np.sin(np.pi * position)) ** rng.uniform(0.6, 2)
    return (wave / max(1, abs(wave).max())).astype(np.float32)


def make_m_mode(rng: Generator) -> np.ndarray:
    """Depth x time: layers that move with the beat, under a chest wall that does not."""
    period = sample_log_uniform(rng, 18, 130)
    depth_profile = make_smooth_field(rng, 0, sample_log_uniform(rng, 4, 16))[:, :1]
    layers = rng.uniform(0.1, 1.5) * np.tanh(depth_profile * sample_log_uniform(rng, 1, 6))
    layers = layers + rng.uniform(0, 0.8) * make_smooth_field(rng, 0, sample_log_uniform(rng, 20, 120))
    layers += rng.uniform(0, 2) * np.exp(-(((ROWS - rng.uniform(60, 230)) / rng.uniform(2, 9)) ** 2))
    layers += make_speckle(rng, sample_log_uniform(rng, 1.5, 25), sample_log_uniform(rng, 0.35, 1.2))
    onset = np.clip((ROWS[:, :1] - rng.uniform(-60, 70)) / 50, 0, 1)
    rows = ROWS.copy()
    for _ in range(rng.integers(1, 3)):
        amplitude = make_smooth_field(rng, 0, int(rng.integers(1, 6)))[:, :1] * sample_log_uniform(rng, 2, 16)
        rows += onset * amplitude * _make_waveform(rng, period)
    strength = cv2.remap(layers, COLUMNS, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    if is_static := rng.random() < 0.25:  # speckle that does not follow the walls
        strength = make_speckle(rng, sample_log_uniform(rng, 0.8, 5), rng.uniform(0.3, 0.7))
    if is_static or rng.random() < 0.3:  # a valve leaflet
        leaflet = rng.uniform(90, 190) - rng.uniform(8, 45) * _make_waveform(rng, period)
        strength += rng.uniform(1.5, 4) * np.exp(
            -(((ROWS - leaflet) / rng.uniform(1, 4 + 5 * is_static)) ** 2)
        )
    noise = make_grain(rng, rng.uniform(0.3, 0.8), sample_log_uniform(rng, 0.4, 2))
    strength += noise * (rng.uniform(0, 0.4) + rng.uniform(0, 0.4) * onset)
    strength += rng.uniform(0, 0.2) * make_grain(rng, rng.uniform(0.4, 3), 0.3)[0] * onset
    return _compress_dynamic_range(rng, strength)


def make_spectrum(rng: Generator) -> tuple[np.ndarray, int, np.ndarray]:
    """Velocity x time, the row of the baseline, and the row of the envelope in each column."""
    baseline = int(rng.integers(110, SIDE - 8))
    period = sample_log_uniform(rng, 16, 130)
    wave = _make_waveform(rng, period)
    if rng.random() < 0.4:  # flow that never stops
        offset = rng.uniform(0.1, 0.9)
        wave = offset + (1 - offset) * abs(wave)
    envelope = wave * baseline * rng.uniform(0.25, 1)
    power: np.ndarray = np.zeros((SIDE, SIDE), np.float32)
    reverse = -abs(_make_waveform(rng, period)) * sample_log_uniform(rng, 5, 110)
    for peak in (envelope, reverse)[: rng.integers(1, 3)]:
        peak = peak + rng.uniform(0, 4) * make_grain(rng, 0.6, 0.3)[0]
        fraction = (baseline - ROWS) / (peak + np.copysign(4, peak))
        window = np.clip(1 - rng.uniform(-0.6, 1.8) * (1 - fraction), 0.05, 1.3)
        power = np.maximum(power, ((fraction >= 0) & (fraction < 1)) * window)
    if rng.random() < 0.4:  # wall motion, and valve clicks
        power += rng.uniform(0.3, 1.5) * np.exp(-(((ROWS - baseline) / rng.uniform(3, 22)) ** 2))
        clicks = (COLUMNS + rng.uniform(0, period)) % period < rng.uniform(0, 2)
        power += clicks * np.exp(-abs(ROWS - baseline) / rng.uniform(20, 120))
    power = cv2.GaussianBlur(power, (0, 0), 0.5, sigmaY=sample_log_uniform(rng, 0.5, 8))
    power = np.maximum(power, sample_log_uniform(rng, 0.005, 0.3))
    speckle = make_speckle(rng, sample_log_uniform(rng, 0.3, 1.1), sample_log_uniform(rng, 0.5, 4))
    gray = power * rng.uniform(80, 250) * np.exp(sample_log_uniform(rng, 0.08, 0.6) * speckle)
    gray += sample_log_uniform(rng, 0.5, 14) * speckle - rng.uniform(0, 15)
    gap = max(0, int(rng.integers(-4, 5)))  # the wall filter
    gray[baseline - gap : baseline + gap] = 0
    return clip_to_uint8(gray), baseline, baseline - envelope


def make_rendering(rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """A shaded surface, as 3D ultrasound draws it, and its depth (0 is near, 1 is far)."""
    cells = sample_log_uniform(rng, 2, 7)
    shape = make_smooth_field(rng, cells, cells)
    height = np.tanh(shape * sample_log_uniform(rng, 0.6, 4)) * rng.uniform(4, 30)
    for scale in (14, 35, 80):
        height += make_smooth_field(rng, scale, scale) * rng.uniform(3, 45) / scale
    slope_y, slope_x = np.gradient(height)
    light = (1 + rng.normal(0, 0.5) * slope_x + rng.normal(0, 0.5) * slope_y) / np.sqrt(
        1 + slope_x**2 + slope_y**2
    )
    depth = cv2.normalize(-height, None, 0, 1, cv2.NORM_MINMAX)
    ambient = rng.uniform(0.1, 0.7)
    gray = rng.uniform(170, 260) * (ambient + (1 - ambient) * light) * (1 - rng.uniform(0.2, 0.9) * depth)
    distance = (abs(COLUMNS / 128 - 1) ** (power := rng.uniform(1.7, 6)) + abs(ROWS / 128 - 1) ** power) ** (
        1 / power
    )
    edge = (
        rng.uniform(0.75, 1) - distance + rng.uniform(0, 0.2) * shape + 0.04 * make_smooth_field(rng, 20, 20)
    )
    return clip_to_uint8(gray * np.clip(edge * sample_log_uniform(rng, 6, 60), 0, 1)), depth


@cache
def _render_phantom(index: int) -> np.ndarray:
    return Scan(draw_patient(PHANTOM_SEED, index), VIEWS[index % len(VIEWS)]).frames()


def sample_phantom_cine(rng: Generator) -> np.ndarray:
    """T x 300 x 400 frames of a synthetic heart, already scan-converted."""
    return _render_phantom(int(rng.integers(PHANTOM_COUNT)))
