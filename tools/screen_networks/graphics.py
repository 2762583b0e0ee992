"""The line graphics that scanners draw over a picture. Each function draws into a uint8 alpha mask."""

import cv2
import numpy as np
from numpy.random import Generator

from tools.screen_networks.fields import choose_item, sample_log_uniform


def draw_polyline(rng: Generator, alpha: np.ndarray, points: np.ndarray) -> None:
    thickness = choose_item(rng, [1, 1, 1, 2, 2, 3])
    line_type = choose_item(rng, [cv2.LINE_8, cv2.LINE_AA])
    cv2.polylines(alpha, [np.rint(points).astype(np.int32)], False, (255,), thickness, line_type)


def draw_dotted_polyline(rng: Generator, alpha: np.ndarray, points: np.ndarray) -> None:
    """Dots or dashes at even distances along `points`."""
    distances = np.r_[0, np.cumsum(np.hypot(*np.diff(points, axis=0).T))]
    thickness = choose_item(rng, [1, 2, 2, 3])
    dash_length = 1 if rng.random() < 0.6 else rng.integers(2, 9)
    steps = np.arange(int(distances[-1]))
    steps = steps[steps % (dash_length + thickness + int(sample_log_uniform(rng, 2, 16))) < dash_length]
    x, y = (np.interp(steps, distances, axis).astype(int) for axis in points.T)
    for offset_y, offset_x in np.ndindex(thickness, thickness):
        rows, columns = y + offset_y, x + offset_x
        is_inside = (rows >= 0) & (rows < alpha.shape[0]) & (columns >= 0) & (columns < alpha.shape[1])
        alpha[rows[is_inside], columns[is_inside]] = 255


def draw_calipers(rng: Generator, alpha: np.ndarray, ends: np.ndarray) -> None:
    """Crosses at the two `ends`, usually joined by a dotted line or a traced outline."""
    kind = rng.random()
    if kind < 0.55:
        draw_dotted_polyline(rng, alpha, ends)
    elif kind < 0.8:
        angles = np.linspace(0, np.pi * rng.integers(1, 3), 30)[:, None]
        radius = (ends[0] - ends[1]) / 2
        normal = radius[::-1] * (1, -1) * rng.uniform(0.4, 1.5)
        outline = ends.mean(axis=0) + radius * np.cos(angles) + normal * np.sin(angles)
        choose_item(rng, [draw_polyline, draw_dotted_polyline])(rng, alpha, outline)
    marker = choose_item(rng, [cv2.MARKER_CROSS, cv2.MARKER_CROSS, cv2.MARKER_TILTED_CROSS])
    size = int(rng.integers(7, 21))
    thickness = choose_item(rng, [1, 1, 2])
    line_type = choose_item(rng, [cv2.LINE_8, cv2.LINE_AA])
    for end in ends.astype(int).tolist():
        cv2.drawMarker(alpha, end, (255,), marker, size, thickness, line_type)


def draw_ecg(
    rng: Generator, alpha: np.ndarray, left: int, right: int, baseline: float, copies: int = 1
) -> None:
    """`copies` above 1 superimposes the positions of a trace that scrolls."""
    x = np.arange(left, right)
    period = rng.integers(50, 220)
    widths = np.array([3, rng.uniform(1, 3), 1.5, 5]) * (stretch := max(1, period / 90))
    amplitudes = rng.uniform(0.2, 1.5, 4) * (4, 28, -8, 7) * choose_item(rng, [1, 1, 1, -1])
    step = rng.integers(2, 16)
    style_seed = rng.integers(1 << 30)
    for shift in rng.integers(period) + step * np.arange(copies):
        phase = (x + shift)[:, None] % period - np.array([8, 20, 23, 42]) * stretch
        y = baseline - np.exp(-((phase / widths) ** 2)) @ amplitudes
        draw_polyline(np.random.default_rng(style_seed), alpha, np.stack([x, y], axis=1))


def draw_ruler(rng: Generator, alpha: np.ndarray, ends: np.ndarray) -> None:
    """Evenly spaced ticks between the two `ends`."""
    direction = ends[1] - ends[0]
    tick = np.array([1, 0] if abs(direction[1]) > abs(direction[0]) else [0, 1]) * rng.integers(1, 7)
    count = int(np.hypot(*direction) / sample_log_uniform(rng, 9, 50)) + 2
    thickness = int(rng.integers(1, 3))
    for index, point in enumerate(np.linspace(ends[0], ends[1], count).astype(int)):
        cv2.line(alpha, point.tolist(), (point + tick * (1 + (index % 5 == 0))).tolist(), (255,), thickness)


def draw_marker(rng: Generator, alpha: np.ndarray, center: np.ndarray) -> None:
    """A focus or orientation marker: an arrowhead, a triangle or a ring."""
    corner_count = choose_item(rng, [3, 3, 12])
    angles = np.linspace(0, 2 * np.pi, corner_count + 1) + rng.integers(4) * np.pi / 2
    points = center + rng.uniform(4, 9) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    if corner_count == 3 and rng.random() < 0.6:
        cv2.fillConvexPoly(alpha, points.astype(np.int32), (255,))
    else:
        draw_polyline(rng, alpha, points[: len(points) - rng.integers(2)])
