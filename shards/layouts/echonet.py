"""EchoNet-Dynamic and EchoNet-Pediatric: `FileList.csv` and `VolumeTracings.csv` beside `Videos/`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shards.archive import Archive, Entry, Facts
from shards.errors import UserError
from shards.labels.table import read_table
from shards.labels.values import number, present, split_name
from shards.layouts.search import find, folder_of
from shards.masks import MaskSource
from shards.sources import without_extension

DYNAMIC_LABELS = ("ef", "esv", "edv")
PEDIATRIC_LABELS = ("ef", "sex", "age", "weight", "height")
FOLD_SPLITS = {8: "val", 9: "test"}  # of ten folds
Outlines = dict[int, np.ndarray]


def dynamic(archive: Archive) -> Iterator[tuple[Entry, Facts]]:
    for folder, videos in _lists(archive, DYNAMIC_LABELS):
        tracings = _tracings(archive, folder, ("x1", "y1", "x2", "y2"))
        for name, entry, row in videos:
            # The first row is the long axis; the others are chords across the ventricle.
            outlines = {
                frame: np.concatenate([chords[1:, :2], chords[:0:-1, 2:]])
                for frame, chords in tracings.get(name, {}).items()
                if len(chords) > 2
            }
            labels = {label: present(row[label]) for label in DYNAMIC_LABELS} | _phases(outlines)
            split = split_name(row["split"], f"{folder}FileList.csv")
            mask = MaskSource(outlines=outlines) if outlines else None
            # Each video is of another person.
            yield entry, Facts(f"echonet {name}", "", split, labels, mask, number(row.get("fps", "")), True)


def pediatric(archive: Archive) -> Iterator[tuple[Entry, Facts]]:
    folds: dict[str, int] = {}
    for folder, videos in _lists(archive, PEDIATRIC_LABELS):
        tracings = _tracings(archive, folder, ("x", "y"))
        view = f"{archive.root.path}/{folder}".rstrip("/").rpartition("/")[2].upper()
        for name, entry, row in videos:
            patient, study, *_ = [*name.split("-"), ""]
            fold = number(row["split"])
            if fold is None:
                raise UserError(f"{folder}FileList.csv has the fold {row['split']!r}, not one from 0 to 9.")
            outlines = {frame: points for frame, points in tracings.get(name, {}).items() if len(points) > 2}
            labels = {label: present(row[label]) for label in PEDIATRIC_LABELS} | _phases(outlines)
            labels |= {"fold": row["split"], "view": view if view in ("A4C", "PSAX") else None}
            # Should the two views' lists put a child in different folds, the first one stands.
            split = FOLD_SPLITS.get(folds.setdefault(patient, int(fold)), "train")
            mask = MaskSource(outlines=outlines) if outlines else None
            yield entry, Facts(f"echonet {patient}", study, split, labels, mask, cropped=True)


def _lists(archive: Archive, labels: tuple[str, ...]) -> Iterator[tuple[str, list[tuple[str, Entry, dict]]]]:
    """Each folder whose file list has these labels, with each listed video's name, file and row."""
    needed = {"filename", "split", *labels}
    for listing, _ in find(archive, r"FileList\.csv"):
        folder = folder_of(listing)
        prefix = f"{folder}videos/".casefold()
        files = {
            _name(e.path[len(prefix) :]): e for e in archive.sound() if e.path.casefold().startswith(prefix)
        }
        table = read_table(archive.root / listing.path, {*needed, "fps"}) if files else None
        if table and needed <= table.columns.keys():
            rows = {_name(row["filename"]): row for row in table.rows()}
            yield folder, [(name, files[name], row) for name, row in rows.items() if name in files]


def _tracings(archive: Archive, folder: str, coordinates: tuple[str, ...]) -> dict[str, Outlines]:
    files = [entry for entry, _ in find(archive, r"VolumeTracings\.csv") if folder_of(entry) == folder]
    if not files:
        return {}
    needed = {"filename", "frame", *coordinates}
    table = read_table(archive.root / files[0].path, needed)
    if absent := needed - table.columns.keys():
        raise UserError(f"{table.file} lacks the columns {', '.join(sorted(absent))}. Download it again.")
    points: dict[str, dict[int, list[list[float | None]]]] = {}
    for row in table.rows():
        frame, point = number(row["frame"]), [number(row[name]) for name in coordinates]
        if frame is not None and None not in point:  # not `No Systolic`
            points.setdefault(row["filename"], {}).setdefault(int(frame), []).append(point)
    return {_name(name): {n: np.array(p) for n, p in frames.items()} for name, frames in points.items()}


def _phases(outlines: Outlines) -> dict[str, str | None]:
    """The ventricle is larger at end diastole."""

    def area(frame: int) -> float:
        x, y = outlines[frame].T
        return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1))

    if len(outlines) < 2:
        return {"ed_frame": None, "es_frame": None}
    return {"ed_frame": str(max(outlines, key=area)), "es_frame": str(min(outlines, key=area))}


def _name(file: str) -> str:
    return without_extension(file).casefold()
