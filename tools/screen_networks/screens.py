"""Whole synthetic screens with their ground truth: training examples for layout.onnx, and a test set."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from shards.sector.layout import INPUT_SIZE, OUTPUT_SIZE, Content, make_layout_planes, normalize_layout_planes
from tools.screen_networks import graphics
from tools.screen_networks.color_maps import sample_flow_map, sample_overlay_color, sample_tint
from tools.screen_networks.degradation import degrade_image, sample_blur
from tools.screen_networks.fields import (
    Pool,
    blend_color,
    choose_item,
    clip_to_uint8,
    sample_log_uniform,
    sample_white_noise,
)
from tools.screen_networks.layouts import FULL_FRAME, sample_layout
from tools.screen_networks.lettering import place_line, render_lines
from tools.screen_networks.panes import PaneGenerator
from tools.screen_networks.photographs import add_camera_detail, make_page, make_photograph

MIN_SIGNAL_CONTRAST = 6  # gray levels from the background
SCREEN_USES = 8


@dataclass
class Screen:
    """The masks are uint8, of the size of `rgb`."""

    rgb: np.ndarray
    content: np.ndarray  # a Content for each pixel
    signal: np.ndarray  # tissue and Doppler signal that differs from the background
    flow: np.ndarray
    text: np.ndarray  # alpha
    graphics: np.ndarray  # alpha

    def draw_graphic(self, alpha: np.ndarray, color: tuple[float, ...], left: int = 0, top: int = 0) -> None:
        self._paste(self.graphics, alpha, color, left, top)

    def draw_text(self, alpha: np.ndarray, color: tuple[float, ...], left: int, top: int) -> None:
        self._paste(self.text, alpha, color, left, top)

    def _paste(
        self, layer: np.ndarray, alpha: np.ndarray, color: tuple[float, ...], left: int, top: int
    ) -> None:
        area = np.s_[max(0, top) : max(0, top + len(alpha)), max(0, left) : max(0, left + alpha.shape[1])]
        height, width = layer[area].shape
        if height and width:
            alpha = alpha[max(0, -top) :, max(0, -left) :][:height, :width]
            blend_color(self.rgb[area], alpha, color)
            np.maximum(layer[area], alpha, out=layer[area])

    def draw_panel(self, pixels: np.ndarray, left: int, top: int, width: int, height: int) -> None:
        """Stretch the RGB `pixels` over a box, hiding what was there."""
        area = np.s_[max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
        if self.content[area].size:
            self.rgb[area] = cv2.resize(pixels.astype(np.uint8), self.content[area].shape[::-1])
            self.content[area] = Content.PANEL
            for layer in (self.signal, self.flow, self.text, self.graphics):
                layer[area] = 0


class ScreenGenerator:
    """`held_out` selects layouts, fonts and color maps that training never uses."""

    def __init__(self, held_out: bool = False, uses: float = 5) -> None:
        self._held_out = held_out
        self._panes = PaneGenerator(uses, held_out)
        self._photographs = Pool(make_photograph, min(uses, 2))
        self._pages = Pool(make_page, uses)
        self._blocks = Pool(partial(_render_menu, held_out=held_out), 8 * uses)

    def make_screen(self, rng: Generator, width: int, height: int) -> Screen:
        """An ultrasound screen, before blur and compression."""
        screen = _make_blank_screen(rng, width, height)
        layout = sample_layout(rng, self._held_out)
        probe_seed = int(rng.integers(1 << 30))
        strips = []
        for content, box in layout:
            left, top, right, bottom = (np.clip(box, 0, 1) * (width, height, width, height)).astype(int)
            if min(right - left, bottom - top) > 24:
                self._draw_pane(rng, screen, content, np.s_[top:bottom, left:right], probe_seed)
            if content in (Content.M_MODE, Content.SPECTRUM):
                strips.append((left, top, right, bottom))
        if rng.random() < (0.25 if layout[0][1] == FULL_FRAME else 0.88):
            self._draw_interface(rng, screen, strips)
        return screen

    def make_crop(self, rng: Generator, width: int, height: int) -> Screen:
        """Tissue that fills the frame, as in research data that was cropped inside the sector."""
        screen = _make_blank_screen(rng, width, height)
        screen.rgb = self._panes.make_crop(rng, width, height)
        screen.content[:] = Content.TISSUE
        screen.signal[:] = 255
        for line in self._blocks.sample(rng)[: choose_item(rng, [0, 0, 1, 2])]:
            screen.draw_text(line, sample_overlay_color(rng), *rng.integers((width, height)))
        return screen

    def make_other_picture(self, rng: Generator, width: int, height: int) -> Screen:
        """A worksheet, or a photograph or a page, alone or in a screen's frame."""
        screen = _make_blank_screen(rng, width, height)
        if rng.random() < 0.15:  # a worksheet: text and menus without a picture
            lines = self._blocks.sample(rng)
            color = sample_overlay_color(rng)
            for top in range(20, height, int(max(map(len, lines)) * rng.uniform(1.2, 3))):
                screen.draw_text(
                    np.tile(choose_item(rng, lines), rng.integers(1, 5)), color, width // 20, top
                )
            self._draw_interface(rng, screen, [])
            return screen
        picture = (self._photographs if rng.random() < 0.65 else self._pages).sample(rng)
        left, top = (rng.uniform(0, 0.25, 2) * (width, height) * (rng.random(2) < 0.3)).astype(int)
        area = np.s_[top : height - top, left : width - left]
        screen.rgb[area] = add_camera_detail(rng, cv2.resize(picture, screen.content[area].shape[::-1]))
        screen.content[area] = Content.NOT_ULTRASOUND
        screen.signal[area] = 255
        if rng.random() < 0.2:
            self._draw_interface(rng, screen, [])
        return screen

    def _draw_pane(
        self, rng: Generator, screen: Screen, content: Content, area: tuple[slice, slice], probe_seed: int
    ) -> None:
        background = screen.rgb[area].copy()
        pane = self._panes.make_pane(rng, content, background.shape[1], background.shape[0], probe_seed)
        rgb = cv2.max(pane.rgb, background) if rng.random() < 0.5 else pane.rgb
        contrast = cv2.cvtColor(cv2.subtract(rgb, background), cv2.COLOR_RGB2GRAY)
        screen.rgb[area] = cv2.copyTo(rgb, pane.mask, background)
        screen.content[area] = pane.mask & int(content)
        screen.signal[area] = pane.mask & cv2.inRange(contrast, MIN_SIGNAL_CONTRAST, 255)
        if pane.flow is not None:
            screen.flow[area] = pane.flow
        if rng.random() < 0.2:
            pane.graphics.append(np.zeros_like(pane.mask))
            graphics.draw_calipers(
                rng, pane.graphics[-1], rng.uniform(0.3, 0.7, (2, 2)) * pane.mask.shape[::-1]
            )
        for alpha in pane.graphics:
            screen.draw_graphic(alpha, sample_overlay_color(rng), area[1].start, area[0].start)

    def _draw_interface(
        self, rng: Generator, screen: Screen, strips: list[tuple[int, int, int, int]]
    ) -> None:
        height, width = screen.content.shape
        lines = self._blocks.sample(rng)
        _draw_panels(rng, screen)
        _draw_scales(rng, screen, self._held_out)

        def draw_column(left: float, top: float, count: int, max_width: float, pitch: float = 0) -> None:
            color = sample_overlay_color(rng)
            pitch = pitch or max(map(len, lines)) * rng.uniform(1.1, 1.8)
            for row in range(count):
                line = choose_item(rng, lines)[:, : int(max_width)]
                screen.draw_text(line, color, int(left), int(top + row * pitch))

        for left in rng.uniform(0, 0.85 * width, rng.integers(5)):
            draw_column(left, rng.uniform(0, 0.02) * height, int(rng.integers(1, 3)), 0.3 * width)
        for left in (rng.uniform(0, 0.03), rng.uniform(0.8, 0.9)):
            draw_column(left * width, rng.uniform(0.03, 0.3) * height, int(rng.integers(13)), 0.16 * width)
        if rng.random() < 0.5:  # an annotation at any slant
            line = cv2.resize(choose_item(rng, lines), None, fx=(zoom := rng.uniform(1, 2)), fy=zoom)
            origin = rng.uniform(0.15, 0.7, 2) * (width, height)
            alpha = place_line(line, origin, rng.normal(0, 0.6), (height, width))[0]
            screen.draw_text(alpha, sample_overlay_color(rng), 0, 0)
        if rng.random() < 0.35:  # a measurement, sometimes in an opaque box
            left, top = (rng.uniform(0, 0.8, 2) * (width, height)).astype(int)
            count = int(rng.integers(1, 6))
            pitch = 1.4 * max(map(len, lines))
            if rng.random() < 0.4:
                color = rng.uniform(20, 70) + rng.uniform(-15, 15, (1, 1, 3))
                screen.draw_panel(color, left - 4, top - 4, width // 5 + 8, int(pitch * count) + 6)
            draw_column(left, top, count, width // 5, pitch)
        for left, top, right, bottom in strips:
            for x in (left - rng.integers(24, 40), right + rng.integers(3, 16))[rng.integers(2) :]:
                count = int(rng.integers(3, 9))
                draw_column(float(x), top, count, 20, (bottom - top) / count)
        for _ in range(rng.integers(4)):
            screen.draw_graphic(_make_screen_graphic(rng, width, height, strips), sample_overlay_color(rng))
        if rng.random() < 0.12:  # thumbnails of earlier pictures, or an icon
            side = int(width * rng.uniform(0.04, 0.1))
            left, top = choose_item(rng, [0, width - side]), int(rng.integers(height))
            for index in range(rng.integers(1, 5)):
                thumbnail = cv2.resize(screen.rgb, (side, side)) if index else self._photographs.sample(rng)
                screen.draw_panel(thumbnail, left, top + index * (side + 4), side, side)


def _render_menu(rng: Generator, held_out: bool) -> list[np.ndarray]:
    return render_lines(rng, held_out, round(sample_log_uniform(rng, 8, 19)), 8)


def _make_blank_screen(rng: Generator, width: int, height: int) -> Screen:
    level = choose_item(rng, [0, 0, 0, 0, rng.uniform(0, 20), rng.uniform(10, 55)])
    color = level * (1 + rng.uniform(-0.4, 0.4, 3) * (rng.random() < 0.2))
    rgb: np.ndarray = cv2.add(np.zeros((height, width, 3), np.uint8), np.append(color, 0))
    if rng.random() < 0.12:  # the noise of a video capture, over all or part of the background
        corners = np.sort(rng.uniform(-0.6, 1.6, (2, 2)).clip(0, 1), axis=1) * [[height], [width]]
        rows, columns = (slice(*limits) for limits in corners.astype(int))
        noise = cv2.blur(sample_white_noise(rng, height, width), (int(rng.integers(1, 8)), 1))
        noise = clip_to_uint8((noise + rng.uniform(0, 1.5)) * rng.uniform(2, 8))
        rgb[rows, columns] += noise[rows, columns, None]
    return Screen(rgb, *np.zeros((5, height, width), np.uint8))


def _draw_panels(rng: Generator, screen: Screen) -> None:
    """Banners and menus along the edges."""
    height, width = screen.content.shape
    band_height, band_width = (rng.uniform(0.03, 0.14, 2) * (height, width)).astype(int)
    for probability, box in (
        (0.45, (0, 0, width, band_height)),
        (0.2, (0, height - band_height, width, band_height)),
        (0.1, (0, 0, band_width, height)),
        (0.12, (width - band_width, band_height, band_width, height - 2 * band_height)),
    ):
        if rng.random() < probability:
            color = sample_log_uniform(rng, 25, 170) * (1 + rng.uniform(-0.5, 0.5, 3) * (rng.random() < 0.6))
            shading = rng.uniform(0.7, 1, choose_item(rng, [(1, 1, 1), (2, 1, 1), (1, 40, 1), (24, 1, 1)]))
            screen.draw_panel(color * shading, *box)


def _draw_scales(rng: Generator, screen: Screen, held_out: bool) -> None:
    """Gray bars and color bars, which may touch or cover a pane."""
    height, width = screen.content.shape
    for _ in range(rng.integers(4)):
        table = sample_flow_map(rng, held_out) if rng.random() < 0.45 else sample_tint(rng, 0.2, held_out)
        step = choose_item(rng, [1, 1, 1, 16])
        table = table[::-1][::step].repeat(step, axis=0)[:, None]
        bar_width = int(width * sample_log_uniform(rng, 0.009, 0.055))
        bar_height = int(height * rng.uniform(0.12, 0.42))
        offset = int(width * rng.uniform(0, 0.24) * rng.uniform(0.3, 1))
        left = choose_item(rng, [offset, width - bar_width - offset])
        top = int(height * rng.uniform(0, 0.55) * rng.uniform(0.3, 1))
        if rng.random() < 0.07:
            screen.draw_panel(table.swapaxes(0, 1), left, top // 4, bar_height // 2, bar_width)
        else:
            screen.draw_panel(table, left, top, bar_width, bar_height)


def _make_screen_graphic(
    rng: Generator, width: int, height: int, strips: list[tuple[int, int, int, int]]
) -> np.ndarray:
    alpha = np.zeros((height, width), np.uint8)
    kind = rng.random()
    if kind < 0.5 and strips:
        left, top, right, bottom = strips[0]
        graphics.draw_ecg(rng, alpha, left, right, choose_item(rng, [top, bottom]) + rng.normal(0, 18))
    elif kind < 0.5:
        left, right = (rng.uniform((0, 0.3), (0.2, 1)) * width).astype(int)
        graphics.draw_ecg(rng, alpha, left, right, rng.uniform(0.8, 0.98) * height)
    elif kind < 0.75:
        x = choose_item(rng, [rng.uniform(0, 0.25), rng.uniform(0.75, 1)]) * width
        graphics.draw_ruler(rng, alpha, np.array([[x, 0.1 * height], [x, rng.uniform(0.4, 1) * height]]))
    elif kind < 0.9:
        graphics.draw_marker(rng, alpha, rng.random(2) * (width, height))
    else:
        corners = (rng.uniform((0, 0, 0.8, 0.85), (0.1, 0.15, 1, 1)) * (width, height, width, height)).astype(
            int
        )
        cv2.rectangle(alpha, corners[:2].tolist(), corners[2:].tolist(), (255,), int(rng.integers(1, 3)))
    return alpha


def _make_example(rng: Generator, generator: ScreenGenerator) -> list[np.ndarray]:
    """The input planes, and the labels stacked as content, loss weight (64 is 1) and flow."""
    makers = [generator.make_screen, generator.make_other_picture, generator.make_crop]
    make = makers[rng.choice(len(makers), p=[0.77, 0.19, 0.04])]
    width = int(rng.integers(440, 680))
    screen = make(rng, width, int(width * rng.uniform(0.55, 0.95)))
    rgb = screen.rgb
    if rng.random() < (0.2 if screen.text.any() else 0.45):
        scale = rng.uniform(0.18, 0.7)
        rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=choose_item(rng, [1, cv2.INTER_AREA]))
    rgb = degrade_image(rng, rgb, sample_blur(rng) * rgb.shape[1] / 900)
    content = cv2.resize(screen.content, OUTPUT_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
    signal, flow, overlay = (
        cv2.resize(cv2.resize(mask, (512, 384)), OUTPUT_SIZE, interpolation=cv2.INTER_AREA)
        for mask in (screen.signal, screen.flow, screen.text | screen.graphics)
    )
    # What is black either way matters little. Overlays outside a pane matter most.
    weight = np.where((content > Content.PANEL) & (signal < 32), 16, 48)
    weight = np.where((content > Content.PANEL) & (signal >= 32), 96, weight)
    weight = np.where((content == Content.PANEL) | (overlay > 16), 128, weight)
    flow = np.where(flow > 70, 255, (flow > 0) * 128)
    return [make_layout_planes(rgb), np.dstack([content, weight, flow]).astype(np.uint8)]


def _augment_example(rng: Generator, planes: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    if rng.random() < 0.5:
        planes, labels = cv2.flip(planes, 1), cv2.flip(labels, 1)
    if rng.random() < 0.6:  # shift, with the edge repeated
        shift_y, shift_x = rng.integers(-5, 6, 2)
        planes, labels = (
            image.take(np.arange(len(image)) + shift_y * scale, 0, mode="clip").take(
                np.arange(image.shape[1]) + shift_x * scale, 1, mode="clip"
            )
            for image, scale in ((planes, INPUT_SIZE[0] // OUTPUT_SIZE[0]), (labels, 1))
        )
    gains = rng.uniform(0.8, 1.2, (5, 1, 1)).astype(np.float32)
    gains[3:] = gains[0] * rng.uniform(0.8, 1.25)
    return [normalize_layout_planes(planes) * gains, *cv2.split(labels)]


def generate_batches(rng: Generator, batch_size: int) -> Iterator[list[np.ndarray]]:
    """Yields inputs, content labels, loss weights and flow labels."""
    pool = Pool(partial(_make_example, generator=ScreenGenerator()), SCREEN_USES, capacity=2500)
    while True:
        examples = [_augment_example(rng, *pool.sample(rng)) for _ in range(batch_size)]
        yield [np.stack(arrays) for arrays in zip(*examples, strict=True)]
