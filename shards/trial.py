"""`shard --sample N`: try a few files, draw them before and after, and project the whole job."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from shards.archive import Archive, Entry
from shards.errors import UserError
from shards.index import TAR_BLOCK
from shards.indexing import Earlier
from shards.labels.labelling import Labelling
from shards.location import Location
from shards.options import Options, Place
from shards.plan import order_for
from shards.preparation import prepare_clip, upright
from shards.private import SAMPLES, PrivateFolder
from shards.samples import Order, pack
from shards.sheets import as_rgb, fitted, save_sheet
from shards.sources import judged, read_clip
from shards.sources.clip import Rejected, Skipped
from shards.summary import Watcher, by_reason
from shards.survey import read_headers, spread
from shards.workers import FILE_SECONDS

Item = TypeVar("Item")

MOST_FILES = 1000
HEADERS_A_FILE = 20  # enough to tell what share of the archive is echo
BEFORE, AFTER = (480, 360), (360, 360)
PAGE = 8
BLANKED = np.array([90, 0, 70], np.uint8)


@dataclass(frozen=True)
class Trial:
    tried: int
    rejected: Counter[str]
    files: int  # this and the next two are projected to the whole archive
    bytes: int
    seconds: float
    workers: int
    pictures: Path

    def __str__(self) -> str:
        failed = f" Not stored: {by_reason(self.rejected)}." if self.rejected else ""
        return (
            f"Tried {self.tried:,} files.{failed}\n"
            f"The whole archive would give about {self.files:,} clips and {self.bytes / 1e6:,.1f} MB, "
            f"in about {timedelta(seconds=round(self.seconds))} with --workers {self.workers}.\n"
            f"Look at the pictures in {self.pictures}, and do not share them: they show the originals."
        )


class _Tried(NamedTuple):
    picture: Image.Image
    outcome: str
    reason: str
    bytes: int
    seconds: float


def try_sample(
    count: int,
    src: Place,
    out: Place,
    labels: Place | None = None,
    columns: Sequence[str] | str = (),
    size: int | None = None,
    codec: str | None = None,
    workers: int | None = None,
    private: Place | None = None,
    *,
    timeout: float = FILE_SECONDS,
    watcher: Watcher | None = None,
) -> Trial:
    """Takes the arguments of `shard`, and writes to the private folder only."""
    if not 1 <= count <= MOST_FILES:
        raise UserError(f"--sample is {count}. Ask for 1 to {MOST_FILES:,} files.")
    watcher = watcher or Watcher()
    options = Options.checked(labels, columns, size, codec, workers, None, (1, 1, 1), timeout)
    folder = PrivateFolder(Location(out), private)
    size, codec = options.format(Earlier.read(Location(out)).manifest)
    archive = Archive(Location(src), leave_out=(Location(out), folder.place))
    Labelling(archive, options)  # sets the masks aside
    candidates = archive.sound()
    seen = _spread_over(candidates, count * HEADERS_A_FILE)
    with closing(options.pool(watcher)) as pool:
        watcher.stage("Reading headers", len(seen))
        read_headers(archive.root, seen, pool)
        echoes = [entry for entry in seen if not isinstance(entry.failure, Skipped)]
        if not echoes:
            raise UserError(f"None of {len(seen):,} files from across {archive.root} is an echo file.")
        chosen = _spread_over(echoes, count)
        sound = [entry for entry in chosen if not entry.failure]
        watcher.stage("Trying", len(sound))
        outcomes = dict(spread(partial(_try, archive.root, size, codec), list(map(order_for, sound)), pool))
    by_path = {sound[number].path: outcome for number, outcome in outcomes.items()}
    tried = [_or_blank(entry.failure or by_path[entry.path]) for entry in chosen]
    files = len(candidates) * len(echoes) / len(seen)
    return Trial(
        len(tried),
        Counter(one.reason for one in tried if one.reason),
        round(files * mean(not one.reason for one in tried)),
        round(files * mean(one.bytes for one in tried)),
        files * mean(one.seconds for one in tried) / pool.size,
        pool.size,
        _draw(chosen, tried, folder),
    )


def _spread_over(items: list[Item], count: int) -> list[Item]:
    """One from each equal stretch, at a varying place, so as not to keep step with the folders."""
    if len(items) <= count:
        return items
    bounds = np.arange(count + 1) * len(items) // count
    return [items[place] for place in np.random.default_rng(0).integers(bounds[:-1], bounds[1:])]


def _try(root: Location, size: int, codec: str, order: Order) -> _Tried:
    started, file = time.perf_counter(), root / order.path
    with judged(file):
        clip = read_clip(file, order.format)
        shown, middle = upright(clip), len(clip.grey) // 2
        before = as_rgb(shown.rgb(middle) if shown.rgb else shown.grey[middle])
        try:
            prepared = prepare_clip(clip, size, cropped=order.cropped, fps=order.fps)
        except Rejected as why:
            return _Tried(_pair(before, None), str(why), why.reason, 0, time.perf_counter() - started)
    members = pack("sample", prepared, {}, codec).members.values()
    seconds = time.perf_counter() - started
    before[~prepared.kept] = before[~prepared.kept] // 2 + BLANKED
    outcome = f"{prepared.mode}, {len(prepared.frames)} frames; what is purple is blanked"
    length = sum(len(member) + TAR_BLOCK * 3 // 2 for member in members)
    return _Tried(_pair(before, as_rgb(prepared.frames[middle])), outcome, "", length, seconds)


def _or_blank(outcome: _Tried | Rejected) -> _Tried:
    if isinstance(outcome, Rejected):
        return _Tried(_pair(None, None), str(outcome), outcome.reason, 0, 0)
    return outcome


def _pair(before: np.ndarray | None, after: np.ndarray | None) -> Image.Image:
    pair = Image.new("RGB", (BEFORE[0] + AFTER[0], BEFORE[1]))
    for frame, shape, left in ((before, BEFORE, 0), (after, AFTER, BEFORE[0])):
        if frame is not None:
            pair.paste(fitted(frame, *shape), (left, 0))
    return pair


def _draw(entries: list[Entry], tried: list[_Tried], private: PrivateFolder) -> Path:
    private.create()
    folder = private.path / SAMPLES
    folder.mkdir(exist_ok=True)
    for old in folder.glob("page-*.png"):
        old.unlink()
    tiles = [
        (one.picture, f"{ascii(entry.path)[1:-1]}\n{ascii(one.outcome)[1:-1]}")
        for entry, one in zip(entries, tried, strict=True)
    ]
    for number, start in enumerate(range(0, len(tiles), PAGE), 1):
        save_sheet(tiles[start : start + PAGE], 2, folder / f"page-{number:03d}.png")
    return folder
