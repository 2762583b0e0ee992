"""Synthetic pictures that are not ultrasound: scenes, portraits and scanned pages."""

import cv2
import numpy as np
from numpy.random import Generator

from tools.screen_networks.color_maps import apply_color_map, sample_tint
from tools.screen_networks.fields import (
    SIDE,
    blend_color,
    choose_item,
    clip_to_uint8,
    make_grain,
    make_smooth_field,
    sample_log_uniform,
    sample_white_noise,
)
from tools.screen_networks.lettering import render_lines


def make_photograph(rng: Generator) -> np.ndarray:
    """Occluding shapes of every size under uneven light, which gives the statistics of natural images."""
    base = rng.uniform(20, 200) + rng.normal(0, 25, 3)
    saturation = sample_log_uniform(rng, 5, 60)
    rgb = np.full((SIDE, SIDE, 3), clip_to_uint8(base * (rng.random() < 0.8)))
    for radius in np.sort(3 / rng.uniform(0.02, 1, int(sample_log_uniform(rng, 3, 300))))[::-1]:
        color = (base + rng.normal(0, 60) + rng.normal(0, saturation, 3)).clip(0, 255).tolist()
        center = rng.integers(SIDE, size=2)
        axes = radius * np.array([rng.uniform(0.5, 2), sample_log_uniform(rng, 0.1, 1.5)])
        angle = choose_item(rng, [0, 90, rng.uniform(0, 180)])
        if rng.random() < 0.5:
            cv2.ellipse(
                rgb, center.tolist(), axes.astype(int).tolist(), angle, 0, 360, color, -1, cv2.LINE_AA
            )
        else:
            corners = cv2.boxPoints((center.tolist(), (2 * axes).tolist(), angle))
            cv2.fillConvexPoly(rgb, corners.astype(np.int32), color, cv2.LINE_AA)
    if rng.random() < 0.4:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.5, 5))
    if rng.random() < 0.6:
        _draw_person(rng, rgb)
    for _ in range(rng.integers(4)):
        _draw_pattern(rng, rgb)
    y, x = np.mgrid[:SIDE, :SIDE].astype(np.float32)
    x, y = (axis + make_smooth_field(rng, 12, 12) * rng.uniform(0, 2.5) for axis in (x, y))
    rgb = cv2.remap(rgb, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    light = 1 + sum(
        make_smooth_field(rng, cells, cells) * rng.uniform(0, 0.35) / cells**0.5 for cells in (2, 8, 30)
    )
    is_textured = make_smooth_field(rng, 3, 3) > rng.uniform(-0.5, 2)  # hair, cloth and foliage
    light += is_textured * rng.uniform(0, 0.25) * make_grain(rng, *rng.uniform(0.3, 1.5, 2))
    light += sample_log_uniform(rng, 0.003, 0.06) * make_grain(rng, 0.4, 0.4)
    rgb = clip_to_uint8(rgb * light[..., None])
    shadow = max(0, rng.uniform(-80, 110))  # contrast, with shadows that are nearly black
    curve = np.interp(range(256), (0, shadow + 1, rng.uniform(190, 255)), (0, rng.uniform(1, 25), 255))
    rgb = cv2.LUT(rgb, curve.astype(np.uint8))
    if rng.random() < 0.45:
        return apply_color_map(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), sample_tint(rng, 0.15))
    return rgb


def _draw_pattern(rng: Generator, rgb: np.ndarray) -> None:
    """A cluster of stripes or spots, as on cloth, a badge or a building."""
    center = rng.integers(SIDE, size=2)
    spread = sample_log_uniform(rng, 6, 70)
    stroke = rng.normal(0, sample_log_uniform(rng, 1, 40), 2)
    color = choose_item(rng, [np.full(3, 240), np.full(3, 15), rng.uniform(0, 255, 3)])
    thickness = int(sample_log_uniform(rng, 1, 8))
    for start in center + rng.normal(0, spread, (rng.integers(3, 25), 2)):
        ends = np.array([start, start + stroke]).astype(int).tolist()
        cv2.line(rgb, ends[0], ends[1], (color * rng.uniform(0.6, 1)).tolist(), thickness, cv2.LINE_AA)


def add_camera_detail(rng: Generator, rgb: np.ndarray) -> np.ndarray:
    """Sharpening and sensor noise, at the final resolution."""
    amount = max(0, rng.uniform(-1, 2.5))
    rgb = cv2.addWeighted(rgb, 1 + amount, cv2.blur(rgb, (5, 5)), -amount, 0)
    noise = sample_white_noise(rng, *rgb.shape[:2]) * sample_log_uniform(rng, 0.7, 20)
    return cv2.add(rgb, cv2.merge([noise] * 3), dtype=cv2.CV_8U)


def _draw_person(rng: Generator, rgb: np.ndarray) -> None:
    center = rng.uniform((90, 80), (166, 140))
    unit = rng.uniform(22, 75) * np.array([rng.uniform(0.7, 1.2), 1])
    skin = np.array([1, rng.uniform(0.68, 0.85), rng.uniform(0.5, 0.75)]) * rng.uniform(90, 255)
    hair = skin * sample_log_uniform(rng, 0.05, 1)

    def draw_ellipse(x: float, y: float, width: float, height: float, color: np.ndarray, blur: float) -> None:
        alpha = np.zeros((SIDE, SIDE), np.uint8)
        position = (center + unit * (x, y)).astype(int).tolist()
        cv2.ellipse(alpha, position, (unit * (width, height)).astype(int).tolist(), 0, 0, 360, (255,), -1)
        blend_color(rgb, cv2.blur(alpha, (int(blur * unit[1]) + 2,) * 2), color.tolist())

    draw_ellipse(0, 3.2, 2.1, 1.9, sample_log_uniform(rng, 8, 210) * rng.uniform(0.5, 1.2, 3), 0)
    draw_ellipse(0, -0.3, rng.uniform(0.9, 1.3), rng.uniform(1.1, 1.5), hair, 0.05)
    draw_ellipse(0, 1.2, 0.5, 0.6, skin * 0.7, 0)
    draw_ellipse(0, 0.1, 0.9, 1.15, skin * 0.8, 0)
    draw_ellipse(rng.normal(0, 0.2), 0, 0.6, 0.85, skin, 0.5)
    for side in (-0.38, 0.38):
        draw_ellipse(side, -0.12, 0.27, 0.17, skin * 0.65, 0.15)
        draw_ellipse(side, -0.32, 0.24, 0.04, hair, 0.03)
        draw_ellipse(side, -0.1, 0.16, 0.06, np.full(3, skin[0]), 0)
        draw_ellipse(side, -0.1, 0.08, 0.08, hair * 0.3, 0)
    draw_ellipse(0, 0.35, 0.18, 0.06, skin * 0.5, 0.08)
    draw_ellipse(0, 0.68, 0.3, 0.08, skin * (0.7, 0.45, 0.5), 0.03)


def make_page(rng: Generator) -> np.ndarray:
    """A form or a report, as a scanner or a camera sees it: uneven paper, grain and skew."""
    side = 2 * SIDE
    alpha: np.ndarray = np.zeros((side, side), np.uint8)
    lines = render_lines(rng, size=int(rng.integers(8, 20)), line_count=6)
    pitch = int(len(lines[0]) * rng.uniform(1.3, 4))
    for top in range(rng.integers(60), rng.integers(side // 4, side), pitch):
        left = int(rng.integers(20, 50))
        while left < side and rng.random() < 0.8:
            line = choose_item(rng, lines)[: side - top, : side - left]
            alpha[top : top + len(line), left : left + line.shape[1]] = line
            left += line.shape[1] + int(sample_log_uniform(rng, 5, 120))
    for _ in range(max(0, int(rng.integers(-4, 8)))):
        corners = rng.integers(side, size=(2, 2)).tolist()
        cv2.rectangle(alpha, corners[0], corners[1], (int(rng.integers(60, 256)),), int(rng.integers(1, 3)))
    alpha = cv2.warpAffine(alpha, cv2.getRotationMatrix2D((SIDE, SIDE), rng.normal(0, 1.5), 1), (side, side))
    paper = rng.uniform(70, 255) + rng.uniform(0, 25) * make_smooth_field(rng, 2, 2)
    paper += sample_log_uniform(rng, 0.3, 16) * make_grain(rng, sigma := rng.uniform(0.3, 1), sigma)
    rgb = apply_color_map(cv2.resize(clip_to_uint8(paper), (side, side)), sample_tint(rng, 0.15))
    blend_color(rgb, alpha, (rng.uniform(0, 50),) * 3)
    return rgb
