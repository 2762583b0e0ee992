"""`python -m benchmarks.screens synthetic|contours`: what de-identification keeps and what it leaks."""

import csv
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import cv2
import cyclopts
import numpy as np

from shards import Rejected
from shards.location import Location
from shards.masks import UNLABELLED
from shards.sector import find_sector
from shards.sector.layout import Content
from shards.sector.panes import MODES
from shards.sector.views import box
from shards.sources import read_clip
from shards.sources.clip import Clip
from tools.screen_networks.color_maps import sample_overlay_color
from tools.screen_networks.degradation import degrade_image, sample_blur
from tools.screen_networks.fields import choose_item
from tools.screen_networks.lettering import place_line, render_lines
from tools.screen_networks.screens import Screen, ScreenGenerator

app = cyclopts.App()

SIZES = [(640, 480), (636, 434), (800, 600), (1024, 768)]
MIN_CONTRAST = 30  # gray levels between a stroke and what it covers, after blur
MIN_FLOW_FRACTION = 0.0005  # of the frame; with less flow, `b-mode` and `colour` both count as right
OVERLAY_DISTANCE = 12  # pixels from text beyond which signal is to be kept


def generate_screens(
    count: int, seed: int, held_out: bool
) -> Iterator[tuple[Screen, np.ndarray, np.ndarray]]:
    """Yields a degraded screen with a name planted on its signal, all visible strokes, and the name's."""
    rng = np.random.default_rng(seed)
    generator = ScreenGenerator(held_out, uses=1)
    for _ in range(count):
        screen = generator.make_screen(rng, *choose_item(rng, SIZES))
        sigma = sample_blur(rng)
        points = np.argwhere(screen.signal[::4, ::4])[:, ::-1] * 4
        line = render_lines(rng, held_out, int(rng.integers(max(10, int(8 * sigma)), 31)), 1)[0]
        angle = rng.uniform(-np.pi / 2, np.pi / 2) * (rng.random() < 0.5)
        origin = choose_item(rng, points) if len(points) else np.zeros(2)
        origin = origin - line.shape[1] / 2 * np.array([np.cos(angle), np.sin(angle)])
        name = place_line(line, origin, angle, screen.text.shape)[0]
        screen.draw_text(name, sample_overlay_color(rng), 0, 0)
        screen.rgb = degrade_image(rng, screen.rgb, sigma)
        gray = cv2.cvtColor(screen.rgb, cv2.COLOR_RGB2GRAY)
        strokes = (screen.text > 127) & (cv2.absdiff(gray, cv2.medianBlur(gray, 15)) > MIN_CONTRAST)
        yield screen, strokes, name > 127


def get_expected_modes(screen: Screen) -> list[str]:
    areas = np.bincount(screen.content.ravel(), minlength=len(Content))
    if modes := [mode for content, mode in MODES.items() if areas[content]]:
        return modes
    flow_fraction = np.count_nonzero(screen.flow) / screen.flow.size
    return (
        ["colour"] if flow_fraction > MIN_FLOW_FRACTION else ["b-mode", "colour"][: 1 + bool(flow_fraction)]
    )


@app.command
def synthetic(count: int = 2000, seed: int = 9000, held_out: bool = True, leaks: Path | None = None) -> None:
    """Screens from tools/screen_networks, each with a name on its signal; half of the names are slanted.

    Args:
        held_out: Use the layouts, fonts and color maps that training never sees.
        leaks: A directory for the masked screens on which at least 20 pixels of strokes are left.
    """
    totals: Counter[str] = Counter()
    confusions: Counter[tuple[str, str]] = Counter()
    for index, (screen, strokes, name) in enumerate(generate_screens(count, seed, held_out)):
        try:
            sector = find_sector(Clip.from_array(screen.rgb[None]), cropped=False)
            kept, mode = sector.kept > 0, sector.mode
        except Rejected:
            kept, mode = np.zeros_like(strokes), "rejected"
        expected_modes = get_expected_modes(screen)
        if mode not in expected_modes:
            confusions[expected_modes[0], mode] += 1
        near_text = cv2.dilate(screen.text, box(2 * OVERLAY_DISTANCE + 1)) > 0
        signal = (screen.signal > 0) & ~near_text & (screen.graphics == 0)
        left_count = np.count_nonzero(strokes & kept)
        totals["signal pixels"] += int(signal.sum())
        totals["signal pixels kept"] += int((signal & kept).sum())
        totals["screens that lose over a tenth of their signal"] += bool(
            (signal & kept).sum() < 0.9 * signal.sum()
        )
        totals["screens with 20 or more stroke pixels left"] += bool(left_count >= 20)
        totals["names with over a quarter left"] += bool((name & strokes & kept).sum() > name.sum() / 4)
        if leaks and left_count >= 20:
            leaks.mkdir(parents=True, exist_ok=True)
            rows, columns = np.nonzero(strokes & kept)
            file = leaks / f"{left_count:05d}-{index}-x{np.median(columns):.0f}-y{np.median(rows):.0f}.png"
            cv2.imwrite(str(file), (screen.rgb * kept[..., None])[..., ::-1])
    print(f"{count} screens; mode right for {1 - confusions.total() / count:.2%}; {dict(confusions)}")
    print(f"signal kept: {totals.pop('signal pixels kept') / totals.pop('signal pixels'):.2%}")
    print(*(f"{name}: {value}" for name, value in totals.items()), sep="\n")


@app.command
def contours(directory: Path) -> None:
    """How much of each segmented heart is kept. `directory` has a `labels.csv` with `file` and `mask`."""
    counts: Counter[str] = Counter()
    with (directory / "labels.csv").open() as table:
        rows = list(csv.DictReader(table))
    for row in rows:
        clip = read_clip(Location(directory / row["file"]))
        labels = np.asarray(read_clip(Location(directory / row["mask"])).grey)
        labels = labels[labels[:, 0, 0] != UNLABELLED]
        is_heart = labels.any(axis=0) & (clip.grey[0] > 0)
        try:
            sector = find_sector(clip, cropped=False)
            counts[sector.mode] += 1
            lost_count = int(np.count_nonzero(is_heart & (sector.kept == 0)))
        except Rejected:
            counts["rejected"] += 1
            lost_count = int(is_heart.sum())
        if lost_count:
            print(f"{row['file']}: {lost_count} of {is_heart.sum()} pixels", flush=True)
        counts.update(
            {"files that lose a pixel": bool(lost_count), "pixels": int(is_heart.sum()), "lost": lost_count}
        )
    print(f"{len(rows)} files; {dict(counts)}; kept: {1 - counts['lost'] / counts['pixels']:.4%}")


if __name__ == "__main__":
    cv2.setNumThreads(1)
    app()
