"""`python -m benchmarks.planted_text FOLDER [TRIES [SEED]]`: how much planted text outlives masking.

Each echo file under FOLDER gets TRIES pieces of text, one at a time, in each of three places: as a cine if
it is one, and as a still from the second half of its frames.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
import simplejpeg
from PIL import Image, ImageDraw, ImageFont

from shards import Rejected
from shards.location import Location
from shards.preparation import upright
from shards.sector import find_sector
from shards.sources import read_clip
from shards.sources.clip import Clip

TEXTS = ["DOE, JANE", "Smith^John 1957-03-12", "MRN 00482913", "12/03/2024 14:22", "Kowalczyk Anna"]
TEXTS += ["WAVY AXX 7247", "Li Lill 11/11/11"]  # few upright strokes, and little else
FONTS = ["DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSansMono-Bold"]
FONTS += ["DejaVuSerif", "STIXGeneral", "cmss10", "cmtt10", "cmb10"]
INKS = {
    "white": [(255, 255, 255)],
    "grey": [(200, 200, 200), (170, 170, 170), (130, 130, 130)],
    "red or blue": [(255, 40, 40), (50, 90, 255)],
    "other colours": [(255, 255, 0), (80, 255, 120), (0, 255, 255), (255, 160, 0)],
}
LINES = [1, 1, 1, 1, 2, 3]
CINE_FRAMES = 10
VISIBLE = 30  # levels, in any channel
LIT = 15


class Planting(NamedTuple):
    pixels: np.ndarray  # T x H x W x 3
    ink: np.ndarray  # the strokes
    visible: np.ndarray  # the strokes that differ from what they cover
    kind: str  # a key of INKS


def places(kept: np.ndarray) -> dict[str, np.ndarray]:
    edge = cv2.morphologyEx(kept, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return {"outside": np.argwhere(kept == 0), "edge": np.argwhere(edge), "inside": np.argwhere(kept)}


def plant(clean: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> Planting:
    """Text through one of the points, in every frame. Half are then JPEG-compressed."""
    height, width = clean.shape[1:3]
    size = max(int(rng.choice([10, 12, 14, 18, 24, 32] if width > 400 else [9, 10, 12, 14])), width // 75)
    y, x = points[rng.integers(len(points))]
    left = int(np.clip(x - rng.integers(6 * size), 0, width - 5 * size))
    top = int(np.clip(y - size // 2, 0, height - 1.3 * size))
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{rng.choice(FONTS)}.ttf")
    layer = Image.new("L", (width, height))
    pen = ImageDraw.Draw(layer)
    pen.fontmode = "L" if rng.random() < 0.7 else "1"
    lines = rng.choice(TEXTS, rng.choice(LINES))
    pen.text((left, top), "\n".join(lines), 255, ImageFont.truetype(font, size))
    alpha, kind = np.asarray(layer), str(rng.choice(list(INKS)))
    inked, pixels = alpha > 0, clean.copy()
    share = alpha[inked][:, None] / 255
    pixels[:, inked] = np.rint(clean[:, inked] * (1 - share) + share * rng.choice(INKS[kind]))
    if rng.random() < 0.5:
        streams = (simplejpeg.encode_jpeg(frame, 85, colorsubsampling="422") for frame in pixels)
        pixels = np.stack([simplejpeg.decode_jpeg(stream) for stream in streams])
    ink = alpha > 127
    visible = ink.copy()
    visible[ink] = abs(pixels[0, ink].astype(int) - clean[0, ink]).max(axis=1) > VISIBLE
    return Planting(pixels, ink, visible, kind)


def kept_of(pixels: np.ndarray, source: Clip) -> np.ndarray:
    """Nothing is kept of a rejected file."""
    try:
        return find_sector(replace(Clip.from_array(pixels), aspect=source.aspect), cropped=False).kept
    except Rejected:
        return np.zeros(pixels.shape[1:3], np.uint8)


def screens(source: Clip, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    count = len(source.grey)
    read = source.rgb or (lambda number: cv2.cvtColor(source.grey[number], cv2.COLOR_GRAY2RGB))
    yield "still", read(int(rng.integers(min(count // 2 + 1, count - 1), count)))[None]
    if count > 1:
        yield "cine", np.stack([read(int(number)) for number in np.linspace(0, count - 1, CINE_FRAMES)])


def trials(folder: Path, tries: int, seed: int) -> Iterator[tuple[str, str, Planting, np.ndarray, float]]:
    """The form, the place, what was planted, what is kept, and the share of lit tissue that it cost."""
    rng = np.random.default_rng(seed)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            source = upright(read_clip(Location(path)))
        except Rejected:
            continue
        for form, clean in screens(source, rng):
            before = kept_of(clean, source)
            tissue = (before > 0) & (clean[0].max(axis=2) > LIT)
            for place, points in places(before).items():
                for _ in range(tries if tissue.any() and len(points) else 0):
                    planting = plant(clean, points, rng)
                    kept = kept_of(planting.pixels, source) > 0
                    yield form, place, planting, kept, 1 - kept[tissue].mean()


def main(folder: str, tries: str = "20", seed: str = "0") -> None:
    results = defaultdict(list)
    for form, place, planting, kept, cost in trials(Path(folder), int(tries), int(seed)):
        left = (planting.visible & kept).sum() / max(1, planting.ink.sum())
        kind = planting.kind if (form, place) == ("still", "inside") else "any"
        results[form, place, kind].append((left, cost, not kept.any()))
    print("| Form | Place | Ink | Tried | Any ink left | Over a tenth left | Tissue lost | Rejected |")
    print("|---" * 8 + "|")
    for row, outcomes in sorted(results.items()):
        shares, costs, rejected = np.transpose(outcomes)
        counts = len(shares), np.sum(shares > 0), np.sum(shares > 0.1)
        cells = *row, *counts, f"{costs.mean():.1%}", int(rejected.sum())
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
