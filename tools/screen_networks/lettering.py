"""Random lines of text, as alpha masks."""

import string
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from tools.screen_networks.fields import choose_item, sample_log_uniform

FONT_DIRECTORY = Path("/usr/share/fonts")
# By Debian package. The tests and benchmarks/planted_text.py use none of the training fonts.
TRAINING_FONTS = {
    "fonts-b612": ["B612*.otf"],
    "fonts-crosextra-carlito": ["Carlito-*.ttf"],
    "fonts-freefont-ttf": ["FreeMono*.ttf", "FreeSans*.ttf", "FreeSerif*.ttf"],
    "fonts-go": ["Go-*.ttf"],
    "fonts-inconsolata": ["Inconsolata.otf"],
    "fonts-liberation": ["LiberationMono-*.ttf", "LiberationSans*.ttf", "LiberationSerif-*.ttf"],
    "fonts-open-sans": ["OpenSans-*.ttf", "OpenSans-*Bold.ttf"],
    "fonts-terminus": ["TerminusTTF*.ttf"],
    "fonts-wqy-microhei": ["wqy-microhei.ttc"],
}
HELD_OUT_FONTS = {
    "fonts-cantarell": ["Cantarell-*"],
    "fonts-crosextra-caladea": ["Caladea-*.ttf"],
    "fonts-firacode": ["FiraCode-*.ttf"],
    "fonts-hack": ["Hack-*.ttf"],
    "fonts-roboto-unhinted": ["Roboto-[BMR]*.ttf", "RobotoCondensed-[BR]*.ttf"],
}
CYRILLIC = "".join(map(chr, range(0x410, 0x450)))
CHINESE = "".join(map(chr, range(0x4E00, 0x9FA0, 7)))
MIN_SIZE = 8
MAX_SIZE = 38


@cache
def find_font_families(held_out: bool) -> list[list[Path]]:
    fonts = HELD_OUT_FONTS if held_out else TRAINING_FONTS
    found = [sorted(FONT_DIRECTORY.rglob(pattern)) for patterns in fonts.values() for pattern in patterns]
    if not all(found):
        raise SystemExit(f"Fonts are missing. Run: apt-get install {' '.join(fonts)}")
    return found


def render_lines(
    rng: Generator, held_out: bool = False, size: int = 0, line_count: int = 0
) -> list[np.ndarray]:
    """Lines in one style, each cropped to its glyphs. `size` (pixels) and `line_count` are random if 0."""
    family = choose_item(rng, find_font_families(held_out))
    upright = [path for path in family if not path.stem.endswith(("Italic", "Oblique"))]
    path = choose_item(rng, upright if rng.random() < 0.7 else family)
    size = size or round(sample_log_uniform(rng, MIN_SIZE, MAX_SIZE if rng.random() < 0.7 else 15))
    is_antialiased, is_interlaced, is_clock, is_doubled = rng.random(4) < (
        0.7,
        0.04,
        0.04,
        0.08 * (size > 17),
    )
    scale = 2 if is_doubled else 1  # the bitmap fonts of old scanners
    font = ImageFont.truetype(path, size // scale, layout_engine=ImageFont.Layout.BASIC)
    stretch = sample_log_uniform(rng, 0.7, 1.5) if rng.random() < 0.25 else 1
    lines = []
    for _ in range(line_count or rng.choice([1, 1, 1, 2, 3])):
        text = " ".join(_make_word(rng, "wqy" in path.name) for _ in range(rng.integers(1, 4)))
        canvas = Image.new("L", (int(font.getlength(text)) + 2 * size, 2 * size))
        draw = ImageDraw.Draw(canvas)
        draw.fontmode = "L" if is_antialiased else "1"
        draw.text((size, size // 4), text, 255, font)
        for _ in range(rng.integers(1, 6) if is_clock else 0):  # a clock's digits, superimposed
            draw.text((size, size // 4), text[:-2] + str(rng.integers(10, 100)), 255, font)
        interpolation = cv2.INTER_NEAREST if is_doubled else cv2.INTER_LINEAR
        alpha: np.ndarray = cv2.resize(
            np.array(canvas), None, fx=stretch * scale, fy=scale, interpolation=interpolation
        )
        if is_interlaced and size > 13:
            alpha[::2] //= 4
        left, top, width, height = cv2.boundingRect(alpha)
        if min(width, height) > 3:
            lines.append(alpha[top : top + height, left : left + width])
    return lines or render_lines(rng, held_out, size, line_count)


def _make_word(rng: Generator, has_all_scripts: bool) -> str:
    def sample_characters(alphabet: str, min_count: int, max_count: int) -> str:
        return "".join(choose_item(rng, alphabet) for _ in range(rng.integers(min_count, max_count + 1)))

    if has_all_scripts and rng.random() < 0.7:
        return sample_characters(CHINESE, 2, 4) if rng.random() < 0.6 else sample_characters(CYRILLIC, 3, 9)
    match rng.integers(8):
        case 0 | 1:
            return sample_characters(string.ascii_uppercase, 2, 9) + sample_characters(",^:.", 0, 1)
        case 2 | 3:
            initial = choose_item(rng, string.ascii_uppercase)
            return initial + sample_characters(string.ascii_lowercase + "aeiou", 1, 9)
        case 4:
            return sample_characters(string.digits, 2, 10)
        case 5:
            separator = choose_item(rng, "/-.:")
            return separator.join(sample_characters(string.digits + "0112", 2, 3) for _ in range(3))
        case 6:
            return choose_item(rng, [f"{rng.integers(-20, 20) * 5}", f"{rng.normal(0, 3):.1f}", "cm/s", "cm"])
    # A few glyphs repeated, which may all be narrow, round or slanted.
    return sample_characters(sample_characters(string.ascii_letters + string.digits + "il1I", 2, 3), 3, 7)


def place_line(
    line: np.ndarray, origin: np.ndarray, angle: float, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The alpha mask and the box of `line` on a canvas of `shape`, turned by `angle` about `origin`."""
    cosine, sine = np.cos(angle), np.sin(angle)
    transform = np.array([[cosine, -sine, origin[0]], [sine, cosine, origin[1]]])
    size = shape[1], shape[0]
    box = cv2.warpAffine(np.full_like(line, 255), transform, size, flags=cv2.INTER_NEAREST)
    return cv2.warpAffine(line, transform, size), box
