"""Features on disk, so that each clip goes through an encoder once, however many probes follow.

A clip is known by its pixels, frame rate and borrowed redaction masks, so other changes to the data set leave
the cache good. The features are saved in parts as they come, and a probe that is killed keeps those.
"""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from echo_pretrain.downstream.encoders import digest
from echo_pretrain.downstream.features import Extractor, Features, clip_poolings, joined
from shards.cache import own_folder
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

log = logging.getLogger(__name__)

FORMAT = 2  # part of each file's name, so that another version's files are never read
CLIPS_PER_PART = 2048
CAPACITY = 20 * 10**9


def cached_features(
    extract: Extractor, dataset: Dataset, rows: np.ndarray, poolings: Sequence[str], cache: Path | None
) -> Features:
    folder, wanted = own_folder(cache, "features"), clip_poolings(poolings)
    recipe = FORMAT, digest(extract.encoder), extract.level == "frame", extract.precision, dataset.codec
    prefix = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    columns = (dataset.column(name).take(rows).to_pylist() for name in ("pixel_hash", "fps"))
    names = {row: f"{pixels}@{fps}" for row, pixels, fps in zip(rows.tolist(), *columns, strict=True)}
    if dataset.borrowed_masks:
        for row in names:
            if (mask := dataset.borrowed_masks.merge_packed(np.array([row]))).any():
                names[row] += f"@{hashlib.sha256(mask.tobytes()).hexdigest()[:16]}"
    parts = list(_stored(folder.glob(f"{prefix}-*.npz"), wanted, {name: row for row, name in names.items()}))
    missing = np.setdiff1d(rows, [row for part in parts for row in part.rows])
    for start in range(0, len(missing), CLIPS_PER_PART):
        parts.append(part := extract.by_clip(dataset, missing[start : start + CLIPS_PER_PART], wanted))
        _store(folder / f"{prefix}-{os.urandom(8).hex()}.npz", part, [names[row] for row in part.rows])
    return extract.by_case(dataset, joined(parts), poolings)


def _stored(files: Iterator[Path], poolings: list[str], waiting: dict[str, int]) -> Iterator[Features]:
    for file in files:
        # Another probe may be evicting it.
        with suppress(FileNotFoundError), np.load(file) as part:
            names = part["clips"].tolist()
            rows = np.array([waiting.get(name, -1) for name in names])
            if set(poolings) <= set(part) and (rows >= 0).any():
                file.touch()
                features = Features(rows, part["frames"], {name: part[name] for name in poolings})
                yield features if (rows >= 0).all() else features.take(rows >= 0)
                for name in names:
                    waiting.pop(name, None)


def _store(file: Path, part: Features, names: list[str]) -> None:
    try:
        with Location(file).writing() as opened:
            np.savez(opened, allow_pickle=False, clips=names, frames=part.frames, **part.pooled)
        _evict(file.parent)
    except (UserError, OSError) as error:
        log.warning("The features are not cached. %s", error)


def _evict(folder: Path) -> None:
    held = 0
    for file in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
        held += file.stat().st_size
        if held > CAPACITY:
            file.unlink()
