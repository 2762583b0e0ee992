"""Training examples for overlays.onnx: small patches of ultrasound, with text and graphics drawn on them."""

from collections.abc import Iterator
from functools import partial, reduce

import cv2
import numpy as np
from numpy.random import Generator

from shards.sector.layout import Content
from shards.sector.overlays import GRAPHICS_CELL, TEXT_CELL, make_overlay_input
from shards.sector.views import compute_views, shrunk
from shards.sources.clip import Clip
from tools.screen_networks import echoes, graphics
from tools.screen_networks.color_maps import (
    apply_color_map,
    sample_flow_map,
    sample_overlay_color,
    sample_tint,
)
from tools.screen_networks.degradation import compress_jpeg, degrade_image, sample_blur
from tools.screen_networks.fields import (
    COLUMNS,
    ROWS,
    SIDE,
    Pool,
    blend_color,
    choose_item,
    clip_to_uint8,
    make_grain,
    sample_log_uniform,
)
from tools.screen_networks.lettering import place_line, render_lines
from tools.screen_networks.panes import PaneGenerator

HEIGHT = 96
WIDTH = 144
POSITIVE = 255
IGNORED = 128
MIN_CONTRAST = 22  # gray levels, after blur
POOL_USES = 30


def generate_batches(rng: Generator, batch_size: int) -> Iterator[list[np.ndarray]]:
    """Yields inputs, text labels and graphics labels. A label is POSITIVE, IGNORED or 0 for each cell."""
    backgrounds = Pool(partial(_make_background, panes=PaneGenerator(2, held_out=False)), POOL_USES)
    blocks = Pool(render_lines, POOL_USES)
    while True:
        examples = [_make_example(rng, backgrounds.sample(rng), blocks) for _ in range(batch_size)]
        yield [np.stack(arrays) for arrays in zip(*examples, strict=True)]


def _make_example(rng: Generator, background: np.ndarray, blocks: Pool[list[np.ndarray]]) -> list[np.ndarray]:
    top, left = rng.integers((SIDE - HEIGHT, SIDE - WIDTH))
    rgb = background[top : top + HEIGHT, left : left + WIDTH]
    rgb = cv2.flip(rgb, 1) if rng.random() < 0.5 else rgb
    rgb = cv2.convertScaleAbs(rgb, alpha=sample_log_uniform(rng, 0.7, 1.7))
    if rng.random() < 0.1:
        rgb = compress_jpeg(rng, rgb)
    sigma = sample_blur(rng)
    text_label, graphics_label = np.zeros((2, HEIGHT, WIDTH), np.uint8)
    while rng.random() < 0.36:
        _draw_graphic(rng, rgb, graphics_label, sigma)
    for _ in range(choose_item(rng, [0, 0, 0, 1, 1, 1, 1, 2])):
        draw_text(rng, rgb, text_label, blocks.sample(rng), sigma)
    graphics_label[text_label > 0] = IGNORED
    rgb = degrade_image(rng, rgb, sigma)
    planes = make_overlay_input(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), None if rng.random() < 0.08 else rgb)
    return [planes, _pool_max(text_label, TEXT_CELL), _pool_max(graphics_label, GRAPHICS_CELL)]


def _pool_max(label: np.ndarray, cell: int) -> np.ndarray:
    return cv2.dilate(label, np.ones((cell, cell), np.uint8), anchor=(0, 0))[::cell, ::cell]


def _measure_contrast(before: np.ndarray, after: np.ndarray, sigma: float) -> np.ndarray:
    """How far each pixel will differ from `before` once it is blurred. Luma counts more than chroma."""
    difference = cv2.absdiff(before, after)
    contrast = cv2.transform(difference, np.array([[0.35, 0.55, 0.2]]))
    return cv2.GaussianBlur(contrast, (0, 0), sigma) if sigma else contrast


def _sample_text_color(rng: Generator, background: np.ndarray) -> tuple[float, ...]:
    """Often a color with little contrast against `background`."""
    kind = rng.random()
    if kind < 0.27:
        return (float(np.clip(background.mean() + rng.normal(10, 40), 0, 255)),) * 3
    if kind < 0.31:
        return (rng.uniform(0, 110),) * 3
    if kind < 0.46:
        return (rng.uniform(110, 210),) * 3
    if kind < 0.54:
        return tuple(np.clip(choose_item(rng, background)[0] + rng.normal(0, 45, 3), 0, 255))
    if kind < 0.64:
        return choose_item(rng, [(255, 40, 40), (50, 90, 255)])
    return sample_overlay_color(rng)


def draw_text(
    rng: Generator, rgb: np.ndarray, label: np.ndarray, lines: list[np.ndarray], sigma: float
) -> None:
    """Draw `lines` on `rgb` and their boxes on `label`. `sigma` is the blur that will follow."""
    angle = choose_item(
        rng, [0] * 11 + [rng.normal(0, 0.2), np.pi / 2 * rng.choice([-1, 1]), *rng.uniform(-1.5, 1.5, 5)]
    )
    along = np.array([np.cos(angle), np.sin(angle)])
    across = np.array([-along[1], along[0]])
    center = rng.integers((WIDTH, HEIGHT))
    origin = np.rint(center - along * lines[0].shape[1] * rng.random() - across * len(lines[0]) / 2)
    color = _sample_text_color(
        rng, rgb[max(0, center[1] - 8) : center[1] + 8, max(0, center[0] - 25) :][:, :50]
    )
    style = rng.random()
    gap = rng.integers(1, 12)
    opacity = rng.uniform(0.5, 1) if rng.random() < 0.1 else 1
    for line in lines:
        alpha, box = place_line(line, origin, angle, label.shape)
        origin += across * (len(line) + gap)
        if style < 0.1:  # an outline, or a filled box
            backing = cv2.dilate(alpha if style < 0.06 else box, np.ones((3, 3), np.uint8))
            blend_color(rgb, backing, (0 if np.mean(color) > 110 else 230,) * 3)
        before = rgb.copy()
        if rng.random() < 0.2 and not angle:  # a stretch that tissue of the text's own color hides
            alpha[:, rng.integers(WIDTH) :][:, : rng.integers(6, 26)] //= 6
        blend_color(rgb, alpha, color, opacity)
        # The whole line is positive, with the letters that tissue hides, unless hardly any of it is visible.
        clutter = cv2.meanStdDev(before, mask=box)[1].min() / (1 + sigma)
        visible_count = np.count_nonzero(_measure_contrast(before, rgb, sigma) > max(MIN_CONTRAST, clutter))
        is_visible = visible_count > 14 and min(cv2.boundingRect(alpha)[2:]) > 4 and len(line) > 4 * sigma
        np.maximum(label, box if is_visible else box & IGNORED, out=label)


def _draw_graphic(rng: Generator, rgb: np.ndarray, label: np.ndarray, sigma: float) -> None:
    alpha = np.zeros_like(label)
    ends = rng.integers((WIDTH, HEIGHT), size=(2, 2)).astype(float)
    if rng.random() < 0.3:
        axis = rng.integers(2)
        ends[1, axis] = ends[0, axis]
    extended = np.array([5 * ends[0] - 4 * ends[1], ends[1], rng.integers(-WIDTH, 2 * WIDTH, 2)])
    kind = rng.random()
    if kind < 0.36:
        graphics.draw_calipers(rng, alpha, ends)
    elif kind < 0.48:
        graphics.draw_dotted_polyline(rng, alpha, extended)
    elif kind < 0.6:
        graphics.draw_polyline(rng, alpha, extended)
    elif kind < 0.7:
        graphics.draw_ruler(rng, alpha, extended[:2])
    elif kind < 0.78:
        graphics.draw_marker(rng, alpha, ends[0])
    else:
        graphics.draw_ecg(rng, alpha, 0, WIDTH, ends[0, 1], 1 if kind < 0.93 else int(rng.integers(2, 20)))
    before = rgb.copy()
    if rng.random() < 0.1:
        blend_color(rgb, np.roll(alpha, (1, 1), (0, 1)), (0, 0, 0))
    blend_color(rgb, alpha, sample_overlay_color(rng))
    is_visible = _measure_contrast(before, rgb, sigma) > MIN_CONTRAST
    np.maximum(label, (alpha > 50) * np.where(is_visible, np.uint8(POSITIVE), np.uint8(IGNORED)), out=label)


def _make_pane_crop(rng: Generator, panes: PaneGenerator) -> np.ndarray:
    """Part of a screen's pane, at full size or as the search for large text sees it."""
    content = choose_item(
        rng, [Content.TISSUE, Content.TISSUE, Content.M_MODE, Content.M_MODE, Content.SPECTRUM]
    )
    height = int(rng.integers(130, 420))
    width = int(height * rng.uniform(0.8, 1.5 if content == Content.TISSUE else 3))
    pane = panes.make_pane(rng, content, width, height, int(rng.integers(1 << 30)))
    rgb = shrunk(cv2.copyTo(pane.rgb, pane.mask), choose_item(rng, [1, 1, 2]))
    rgb = cv2.copyMakeBorder(rgb, 0, 12, 0, 12, cv2.BORDER_CONSTANT)
    rows, columns = (np.arange(SIDE) + rng.integers(max(1, side - SIDE)) for side in rgb.shape[:2])
    return rgb.take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")


def _make_background(rng: Generator, panes: PaneGenerator) -> np.ndarray:
    """SIDE x SIDE x 3 pixels of anything that a pane can hold, without overlays."""
    if rng.random() < 0.4:
        return _make_pane_crop(rng, panes)
    kind = rng.random()
    if kind < 0.56:
        return _make_fan(rng, has_flow=kind < 0.22)
    if kind < 0.73:
        return apply_color_map(_make_phantom_view(rng), sample_tint(rng, 0.05))
    if kind < 0.8:
        gray = echoes.make_m_mode(rng)
    elif kind < 0.95:
        gray, baseline, _ = echoes.make_spectrum(rng)
        gray[baseline : baseline + rng.integers(3)] = rng.integers(120, 256)
        gray = gray[:: choose_item(rng, [1, -1])].copy()
    elif kind < 0.97:
        gray = echoes.make_rendering(rng)[0]
    else:
        grain = make_grain(rng, sample_log_uniform(rng, 0.3, 4), sample_log_uniform(rng, 0.3, 2))
        gray = clip_to_uint8(rng.uniform(20, 230) + sample_log_uniform(rng, 1, 80) * grain)
    width, height = (SIDE * rng.uniform(1, (2.6, 1.6))).astype(int)
    gray = np.roll(cv2.resize(gray, (width, height)), rng.integers(height), axis=0)[:SIDE, :SIDE]
    return apply_color_map(gray, sample_tint(rng, 0.3))


def _make_fan(rng: Generator, has_flow: bool) -> np.ndarray:
    """Scan-converted about an apex in or above the picture."""
    beams = apply_color_map(echoes.make_tissue(rng), sample_tint(rng, 0.15))
    if has_flow:
        echoes.paint_flow(beams, echoes.make_flow(rng), sample_flow_map(rng))
        for center in rng.integers(SIDE, size=(choose_item(rng, [0, 0, 25]), 2)).tolist():
            color = choose_item(rng, [(210, 30, 20), (20, 50, 220)])
            cv2.circle(beams, center, int(rng.integers(2, 6)), color, cv2.FILLED)
    if rng.random() < 0.2:
        beams = _summarize_motion(rng, beams)
    apex_height = rng.uniform(-40, 10) if rng.random() < 0.45 else sample_log_uniform(rng, 10, 900)
    x = COLUMNS - SIDE / 2 - rng.normal() * (25 + apex_height / 2)
    radius, angle = cv2.cartToPolar((ROWS + apex_height) * sample_log_uniform(rng, 0.7, 1.4), x)
    angle[angle > np.pi] -= 2 * np.pi
    zoom = sample_log_uniform(rng, 0.6, 2.8)
    beam = angle * (apex_height + 130) * sample_log_uniform(rng, 0.6, 1.4) / zoom + SIDE / 2
    interpolation = choose_item(rng, [cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
    fan = cv2.remap(beams, beam, (radius - radius.min()) / zoom, interpolation, borderMode=cv2.BORDER_REFLECT)
    if rng.random() < 0.4:  # downscaling without a filter leaves grain as fine as a pixel
        grain = sample_log_uniform(rng, 0.01, 0.12) * make_grain(rng, rng.uniform(0.3, 0.7), 0.3)
        fan = clip_to_uint8(fan * (1 + grain)[..., None])
    is_outside = (abs(angle) > rng.uniform(0.5, 0.9)) | (radius > apex_height + rng.uniform(200, 400))
    if rng.random() < 0.4:  # a curved probe
        is_outside |= radius < max(apex_height, 0) + rng.uniform(5, 50)
    fan[is_outside] = 0 if rng.random() < 0.8 else rng.integers(45)
    return fan[::-1].copy() if rng.random() < 0.1 else fan


def _summarize_motion(rng: Generator, beams: np.ndarray) -> np.ndarray:
    """As a cine is shown to the network: the maximum or the minimum over time."""
    frames = [np.roll(beams, step, (0, 1)) for step in rng.integers(-7, 8, (rng.integers(2, 9), 2))]
    summary = cv2.cvtColor(reduce(choose_item(rng, [cv2.min, cv2.max]), frames[:3]), cv2.COLOR_RGB2YCrCb)
    grays = (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames)
    summary[..., 0] = reduce(choose_item(rng, [cv2.min, cv2.max]), grays)
    return cv2.cvtColor(summary, cv2.COLOR_YCrCb2RGB)


def _make_phantom_view(rng: Generator) -> np.ndarray:
    frames = echoes.sample_phantom_cine(rng)
    views = compute_views(
        Clip(frames[rng.integers(len(frames) // 2) :][: choose_item(rng, [1, 8, 30, 70, 70])])
    )
    zoom = choose_item(rng, [1, sample_log_uniform(rng, 0.3, 2.2)])
    shift = SIDE / 2 - zoom * rng.uniform(170, 230), rng.uniform(min(0, SIDE - 270 * zoom), 20)
    transform = np.array([[zoom, 0, round(shift[0])], [0, zoom, round(shift[1])]], float)
    return cv2.warpAffine(choose_item(rng, [views.peak, views.held]).gray, transform, (SIDE, SIDE))
