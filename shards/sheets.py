"""Pictures of many clips at once."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from shards.errors import UserError
from shards.location import Location

if TYPE_CHECKING:
    from shards.dataset import Dataset

Tile = tuple[Image.Image, str]

MOST_CLIPS, COLUMNS, TILE = 48, 8, 224
LINE, GAP = 15, 4
PAPER, INK = (48, 48, 48), (235, 235, 235)
MASK_COLOURS = np.array([(255, 80, 80), (80, 220, 120), (90, 150, 255), (255, 210, 60), (220, 110, 255)])


def draw_contact_sheet(dataset: Dataset, rows: np.ndarray, file: Path) -> None:
    if not len(rows):
        raise UserError("No clip passes the filter, so there is nothing to draw.")
    if file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"Cannot tell what kind of picture {file} is to be. End its name in .png or .jpg.")
    chosen = rows[np.linspace(0, len(rows) - 1, min(MOST_CLIPS, len(rows))).astype(int)]
    table = dataset.index.read(["key", "split", "mode", "frames", *dataset.labels]).take(chosen)
    tiles = []
    for row, facts in zip(chosen, table.to_pylist(), strict=True):
        number, mask = next(iter(dataset.masks(row).items()), (facts["frames"] // 2, None))
        frame = as_rgb(dataset.frames(row, [number])[0])
        labels = " ".join(f"{name}={facts[name]}" for name in dataset.labels if facts[name] is not None)
        caption = f"{facts['key'][:8]} {facts['split']} {facts['mode']} x{facts['frames']}\n{labels}"
        tiles.append((fitted(frame if mask is None else _outlined(frame, mask), TILE, TILE), caption))
    save_sheet(tiles, COLUMNS, file)


def as_rgb(frame: np.ndarray) -> np.ndarray:
    frame = frame.reshape(*frame.shape[:2], -1)
    return frame.repeat(3 // frame.shape[2], axis=2)


def fitted(frame: np.ndarray, width: int, height: int) -> Image.Image:
    return ImageOps.pad(Image.fromarray(frame), (width, height), color=PAPER)


def save_sheet(tiles: Sequence[Tile], columns: int, file: Path) -> None:
    """Tiles of one size, each with two lines of caption."""
    columns = min(columns, len(tiles))
    width, height = tiles[0][0].size
    pitch = width + GAP, height + 2 * LINE + 2 * GAP
    sheet = Image.new("RGB", (columns * pitch[0] + GAP, -(-len(tiles) // columns) * pitch[1] + GAP), PAPER)
    font = ImageFont.load_default(LINE - 3)
    for number, (picture, caption) in enumerate(tiles):
        cell = Image.new("RGB", (width, pitch[1] - GAP), PAPER)
        cell.paste(picture)
        ImageDraw.Draw(cell).text((2, height + 2), caption, INK, font, spacing=3)
        sheet.paste(cell, (GAP + number % columns * pitch[0], GAP + number // columns * pitch[1]))
    with Location(file).writing() as stream:
        sheet.save(stream, Image.registered_extensions()[file.suffix.lower()])


def _outlined(frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask, 1, mode="edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    edge = (mask > 0) & np.any([neighbour != mask for neighbour in neighbours], axis=0)
    frame[edge] = MASK_COLOURS[(mask[edge] - 1) % len(MASK_COLOURS)]
    return frame
