"""One pane of a synthetic screen: a scan-converted fan, a strip or a rendering."""

from dataclasses import dataclass, field
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from shards.sector.layout import Content
from tools.screen_networks import echoes, graphics
from tools.screen_networks.color_maps import apply_color_map, sample_flow_map, sample_tint
from tools.screen_networks.fields import (
    COLUMNS,
    ROWS,
    SIDE,
    Pool,
    choose_item,
    clip_to_uint8,
    make_grain,
    make_smooth_field,
    sample_log_uniform,
    sample_white_noise,
)


@dataclass
class Pane:
    rgb: np.ndarray
    mask: np.ndarray  # 255 where the scanner draws, even if it draws black
    flow: np.ndarray | None = None
    graphics: list[np.ndarray] = field(default_factory=list)  # alpha masks


class PaneGenerator:
    """`uses` is how many panes share a texture on average; `held_out` selects the color maps."""

    def __init__(self, uses: float, held_out: bool) -> None:
        self._held_out = held_out
        self._tissues = Pool(echoes.make_tissue, uses)
        self._flows = Pool(echoes.make_flow, uses)
        self._m_modes = Pool(echoes.make_m_mode, uses)
        self._spectra = Pool(echoes.make_spectrum, uses)
        self._renderings = Pool(echoes.make_rendering, uses)

    def make_pane(self, rng: Generator, content: Content, width: int, height: int, probe_seed: int) -> Pane:
        """`probe_seed` fixes the shape of a fan, which all panes of a screen share."""
        make = {
            Content.TISSUE: self._make_phantom
            if probe_seed % 10 == 0
            else partial(self._make_fan, probe_seed=probe_seed),
            Content.M_MODE: self._make_m_mode,
            Content.SPECTRUM: self._make_spectrum,
            Content.RENDERING: self._make_rendering,
        }[content]
        return make(rng, width, height)

    def make_crop(self, rng: Generator, width: int, height: int) -> np.ndarray:
        texture = self._tissues.sample(rng)[rng.integers(SIDE // 2) :, rng.integers(SIDE // 2) :]
        if rng.random() < 0.4:  # uniform tissue, such as liver
            sigma = rng.uniform(0.6, 1.6)
            grain = make_grain(rng, sigma * rng.uniform(1.3, 3), sigma) * rng.uniform(12, 30)
            texture = clip_to_uint8(
                rng.uniform(50, 120) + grain + rng.uniform(5, 30) * make_smooth_field(rng, 5, 5)
            )
        return self._colorize(rng, cv2.resize(texture, (width, height)), 0.05)

    def _colorize(self, rng: Generator, gray: np.ndarray, tint_probability: float) -> np.ndarray:
        # An operator turns the gain up until the brightest echoes show.
        gain = rng.uniform(70, 230) / max(8, np.percentile(gray[::5, ::5], 99.5))
        gray = cv2.convertScaleAbs(gray, alpha=max(1, gain))
        if rng.random() < 0.3:  # grain as fine as a pixel
            grain = sample_log_uniform(rng, 0.03, 0.3) * sample_white_noise(rng, *gray.shape)
            gray = cv2.multiply(gray, 1 + grain, dtype=cv2.CV_8U)
        return apply_color_map(gray, sample_tint(rng, tint_probability, self._held_out))

    def _make_phantom(self, rng: Generator, width: int, height: int) -> Pane:
        frames = echoes.sample_phantom_cine(rng)
        points = cv2.convexHull(cv2.findNonZero(frames[0]))
        left, top, crop_width, crop_height = cv2.boundingRect(points)
        mask = cv2.fillConvexPoly(np.zeros_like(frames[0]), points, (255,))
        gray, mask = (
            cv2.resize(image[top : top + crop_height, left : left + crop_width], (width, height))
            for image in (choose_item(rng, frames), mask)
        )
        return Pane(self._colorize(rng, gray, 0.1), _select_range(mask, 128, 255))

    def _make_fan(self, rng: Generator, width: int, height: int, probe_seed: int) -> Pane:
        beam, depth = _sample_scan_geometry(np.random.default_rng(probe_seed), width, height)
        mask = _select_range(beam, 0, SIDE - 1) & _select_range(depth, 0, SIDE - 1)
        gain = cv2.remap(_make_gain(rng), beam, depth, cv2.INTER_NEAREST)
        zoom = sample_log_uniform(rng, 0.5, 1.8) * height / 350
        source = (beam * zoom * sample_log_uniform(rng, 0.6, 1.5), depth * zoom)
        if rng.random() < 0.12:  # grain that does not follow the beams
            source = tuple(np.mgrid[:height, :width][::-1].astype(np.float32) * rng.uniform(0.6, 2))
        gray = cv2.remap(self._tissues.sample(rng), *source, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        gray = cv2.multiply(gray, gain, dtype=cv2.CV_8U) & mask
        gray = cv2.subtract(gray, np.full_like(gray, max(0, rng.uniform(-0.6, 0.4)) * float(gray.max()) / 2))
        if rng.random() < 0.15:  # a chamber with a bright wall
            center = (rng.normal(0.5, 0.08, 2) * (width, height)).tolist()
            ellipse = (center, (rng.uniform(0.12, 0.45, 2) * (width, height)).tolist(), rng.normal(0, 20))
            cavity = cv2.ellipse(
                np.full_like(gray, 100), ellipse, (int(rng.integers(100, 220)),), width // 12
            )
            cv2.ellipse(cavity, ellipse, (int(rng.integers(25)),), -1)
            gray = cv2.multiply(gray, cv2.blur(cavity, (width // 40 + 1,) * 2), scale=0.01)
        pane = Pane(self._colorize(rng, gray, 0.2), mask)
        if rng.random() < 0.36:
            self._add_flow(rng, pane, beam, depth)
        if rng.random() < 0.3:  # the cursor of an M-mode or Doppler line
            cursor = _select_range(beam, (x := rng.uniform(60, 196)), x + 2.5) & mask
            if (points := cv2.findNonZero(cursor)) is not None:
                pane.graphics.append(np.zeros_like(mask))
                graphics.draw_dotted_polyline(rng, pane.graphics[-1], points.reshape(-1, 2)[[0, -1]])
        return pane

    def _add_flow(self, rng: Generator, pane: Pane, beam: np.ndarray, depth: np.ndarray) -> None:
        left, top = rng.uniform(0, 125, 2)
        right, bottom = np.array([left, top]) + rng.uniform(50, 190, 2)
        box = _select_range(beam, left, right) & _select_range(depth, top, bottom) & pane.mask
        flow: np.ndarray = cv2.remap(self._flows.sample(rng), beam, depth, cv2.INTER_NEAREST)
        if rng.random() < 0.25:  # a few separate patches of one velocity each
            flow[:] = 0
            points = np.argwhere(box[::4, ::4])[:, ::-1] * 4
            radius = int(len(box) * sample_log_uniform(rng, 0.007, 0.08)) + 1
            for _ in range(min(len(points), int(rng.integers(1, 4 + 40 // radius)))):
                velocity = 128 + rng.choice([-1, 1]) * rng.uniform(25, 100)
                cv2.circle(flow, choose_item(rng, points).tolist(), radius, (velocity, 0, 255), -1)
        flow[..., 2] &= box
        echoes.paint_flow(pane.rgb, flow, sample_flow_map(rng, self._held_out), min(1, rng.uniform(0.5, 4)))
        pane.flow = flow[..., 2].copy()
        if rng.random() < 0.8:
            pane.graphics.append(
                cv2.morphologyEx(box, cv2.MORPH_GRADIENT, np.ones((rng.integers(2, 4),) * 2))
            )

    def _make_m_mode(self, rng: Generator, width: int, height: int) -> Pane:
        texture = self._m_modes.sample(rng)[: rng.integers(150, SIDE + 1)]
        texture = cv2.multiply(
            texture, _make_gain(rng)[: len(texture), 128:129].repeat(SIDE, 1), dtype=cv2.CV_8U
        )
        texture = np.hstack([texture, texture[:, ::-1]])[:, : rng.integers(180, 2 * SIDE)]
        pane = self._make_strip(rng, cv2.resize(texture, (width, height)), 0.25)
        if rng.random() < 0.1:  # color M-mode
            flow = cv2.resize(
                np.tile(self._flows.sample(rng), (1, int(rng.integers(2, 6)), 1)),
                (width, height),
                interpolation=0,
            )
            flow[: int(height * rng.uniform(0.1, 0.5))] = 0
            flow[int(height * rng.uniform(0.7, 1)) :] = 0
            echoes.paint_flow(pane.rgb, flow, sample_flow_map(rng, self._held_out))
            pane.flow = flow[..., 2].copy()
        return pane

    def _make_spectrum(self, rng: Generator, width: int, height: int) -> Pane:
        texture, baseline, envelope = self._spectra.sample(rng)
        repeats = choose_item(rng, [1, 1, 2])
        margin = int(height * max(0, rng.uniform(-1, 0.6)) * (texture[0].mean() < 8))  # a wide velocity scale
        gray = cv2.resize(np.tile(texture, repeats), (width, height - margin))
        top = int(rng.integers(margin + 1))
        gray = cv2.copyMakeBorder(gray, top, margin - top, 0, 0, cv2.BORDER_CONSTANT)
        lines = [np.zeros_like(gray), np.zeros_like(gray)]
        rows = top + np.tile(envelope, repeats) * (height - margin) / SIDE
        if rng.random() < 0.85:
            lines[0][top + baseline * (height - margin) // SIDE :][: rng.integers(1, 3)] = 255
        if rng.random() < 0.2:
            graphics.draw_polyline(
                rng, lines[1], np.c_[np.linspace(0, width, len(rows)), rows][: rng.integers(30, 400)]
            )
        if rng.random() < 0.5:
            gray, *lines = (image[::-1].copy() for image in (gray, *lines))
        pane = self._make_strip(rng, gray, 0.45)
        pane.graphics += lines
        return pane

    def _make_strip(self, rng: Generator, gray: np.ndarray, tint_probability: float) -> Pane:
        height, width = gray.shape
        if rng.random() < 0.3:  # the gap at the sweep's position
            gray[:, rng.integers(width) :][:, : rng.integers(2, 14)] = 0
        pane = Pane(self._colorize(rng, gray, tint_probability), np.full_like(gray, 255))
        if rng.random() < 0.25:
            pane.graphics.append(np.zeros_like(gray))
            for x in range(rng.integers(60), width, rng.integers(60, 250)):
                graphics.draw_ruler(
                    np.random.default_rng(width), pane.graphics[-1], np.array([[x, 0], [x, height]])
                )
        return pane

    def _make_rendering(self, rng: Generator, width: int, height: int) -> Pane:
        gray, depth = self._renderings.sample(rng)
        rgb = apply_color_map(gray, sample_tint(rng, 0.95, self._held_out))
        if rng.random() < 0.45:  # depth shown as a shift from bronze to blue
            near, far = (
                gray[..., None] * rng.normal(color, 0.06) for color in ((1.1, 0.8, 0.5), (0.5, 0.75, 1.2))
            )
            weight = np.clip(2 * depth - rng.uniform(0.4, 1), 0, 1)[..., None]
            rgb = clip_to_uint8(near + (far - near) * weight)
        inner_width = min(width, int(height * rng.uniform(0.7, 1.5)))
        left = (width - inner_width) // 2
        rgb = cv2.resize(np.rot90(rgb, int(rng.integers(4))), (inner_width, height))
        rgb = cv2.copyMakeBorder(rgb, 0, 0, left, width - inner_width - left, cv2.BORDER_CONSTANT)
        mask = _select_range(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), 4, 255)
        return Pane(rgb, cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8)))


def _select_range(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return cv2.inRange(values, np.array([float(low)]), np.array([float(high)]))


def _sample_scan_geometry(rng: Generator, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's beam and depth, from 0 to SIDE inside the imaged region."""
    y, x = (
        grid.astype(np.float32)
        for grid in np.meshgrid(np.arange(height), np.arange(width) - width / 2, indexing="ij")
    )
    kind = rng.random()
    if kind < 0.16:  # a linear probe, or a zoomed box
        return (x / (width * min(1, rng.uniform(0.4, 1.8))) + 0.5) * (SIDE - 1), y * ((SIDE - 1) / height)
    half_angle = rng.uniform(0.25, 0.85) if rng.random() < 0.4 else rng.uniform(0.6, 0.8)
    inner = height * (sample_log_uniform(rng, 0.04, 0.7) if kind < 0.5 else 0)
    offset = inner * np.cos(half_angle) + height * max(0, rng.uniform(-1, 0.15))
    outer = (height + offset) * max(1, rng.uniform(0.5, 1.25))
    squeeze = max(1, outer * np.sin(half_angle) / (width / 2) * min(1, rng.uniform(0.45, 1.5)))
    radius, angle = cv2.cartToPolar(y + float(offset), x * float(squeeze))
    angle[angle > np.pi] -= 2 * np.pi
    beam = (angle * float(0.5 / half_angle) + 0.5) * SIDE
    depth = (radius - float(inner)) * float(SIDE / (outer - inner))
    return (beam[::-1].copy(), depth[::-1].copy()) if rng.random() < 0.07 else (beam, depth)


def _make_gain(rng: Generator) -> np.ndarray:
    """Attenuation with depth, a dim near field, dim sides and shadows."""
    gain = np.full((SIDE, SIDE), sample_log_uniform(rng, 0.45, 1.3), np.float32)
    if rng.random() < 0.35:
        gain *= np.exp(-((ROWS / sample_log_uniform(rng, 50, 350)) ** 2))
    elif rng.random() < 0.25:
        gain *= np.clip((ROWS / rng.uniform(30, 110)) ** rng.uniform(1, 4), rng.uniform(0.03, 0.2), 1)
    if rng.random() < 0.3:
        gain *= np.exp(-(((COLUMNS - rng.normal(128, 20)) / rng.uniform(60, 160)) ** 4))
    if rng.random() < 0.3:
        gain *= np.clip(rng.uniform(0.6, 1.6) + make_smooth_field(rng, 3, 3), 0, 1)
    return gain
