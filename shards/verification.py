"""Check a data set against its own checksums and rules, reading each tar once."""

from __future__ import annotations

import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import read_removals
from shards.index import TAR_BLOCK, next_member
from shards.ingest.people import People, find_people
from shards.location import Location
from shards.manifest import SUPERSEDED, UNFINISHED, IndexFile, Shard, read_manifest, revisions
from shards.summary import Watcher

SPLIT_LEAK = "is in more than one split"
THREADS = 8
CHUNK = 1 << 23
COLUMNS = ["key", "split", "pixel_hash", "frames", "mask_frames", "shard"]
COLUMNS += ["json_offset", "json_bytes", "json_crc32", "video_offset", "video_bytes"]


class _Damage(Exception):
    pass


def find_damage(
    dataset: Dataset, watcher: Watcher | None = None, private: str | os.PathLike[str] | None = None
) -> list[str]:
    """One line for each fault. None means that the data set is whole."""
    watcher = watcher or Watcher()
    folder, shards = dataset.folder, dataset.manifest.shards
    sizes = folder.sizes()
    damage = list(_revision_faults(dataset, sizes))
    if any(fault.startswith(dataset.manifest.index.name) for fault in damage):
        return damage  # its offsets would condemn sound shards
    table = dataset.index.read(COLUMNS).sort_by([("shard", "ascending"), ("json_offset", "ascending")])
    starts = np.searchsorted(table["shard"].to_numpy(), np.arange(len(shards) + 1))
    if not starts[-1] - starts[0] == len(table) == dataset.manifest.clips:
        damage.append(f"{dataset.manifest.index.name}: its rows do not agree with the manifest")
    watcher.stage("Verifying", len(table))

    def check(number: int) -> list[str]:
        rows = table[starts[number] : starts[number + 1]].to_pylist()
        faults = list(_shard_faults(folder, shards[number], rows, sizes))
        watcher.advance(len(rows))
        return faults

    with ThreadPoolExecutor(THREADS) as threads:
        damage += [fault for faults in threads.map(check, range(len(shards))) for fault in faults]
    damage += _find_split_leaks(dataset, find_people(dataset, private))
    damage += _rule_faults(table)
    # Format 1 allowed unlisted samples, and an earlier revision shares its tars with later ones.
    if dataset.manifest.format > 1 and dataset.revision == revisions(sizes)[-1]:
        damage += _find_unlisted_samples(shards, np.diff(starts), sizes)
    if not all(removal.is_complete for removal in read_removals(folder)):
        damage.append("removals.json: a removal was interrupted; run the same `remove` command again")
    return damage


def _find_split_leaks(dataset: Dataset, people: People) -> Iterator[str]:
    rows = dataset.index.read(["patient", "split"]).filter(people.in_several_splits).to_pylist()
    members: dict[str, set[tuple[str, str]]] = {}
    for person_id, row in zip(people.person_ids[people.in_several_splits], rows, strict=True):
        members.setdefault(person_id, set()).add((row["patient"], row["split"]))
    for person_id, pairs in sorted(members.items()):
        stored_as = ", ".join(f"{patient} in {split}" for patient, split in sorted(pairs))
        has_aliases = any(patient != person_id for patient, _ in pairs)
        yield f"index: patient {person_id} {SPLIT_LEAK}" + f" (stored as {stored_as})" * has_aliases


def _find_unlisted_samples(
    shards: list[Shard], row_counts: np.ndarray, sizes: dict[str, int]
) -> Iterator[str]:
    for shard, row_count in zip(shards, row_counts, strict=True):
        if shard.samples > row_count:
            yield f"{shard.name}: holds {shard.samples - row_count:,} samples that the index does not list"
    if UNFINISHED not in sizes:
        for name in sorted(sizes.keys() - {shard.name for shard in shards}):
            if name.endswith(".tar"):
                yield f"{name}: is not in the manifest, but a stock WebDataset reader would load it"


def _revision_faults(dataset: Dataset, sizes: dict[str, int]) -> Iterator[str]:
    """Old revisions count too: a run stays with the one that it started on."""
    checked: set[Shard | IndexFile] = set(dataset.manifest.shards)
    for revision in revisions(sizes):
        try:
            manifest = read_manifest(dataset.folder, revision)[0]
        except UserError as error:
            yield str(error)
            continue
        for part in manifest.files:
            if part not in checked:
                checked.add(part)
                yield from _shard_faults(dataset.folder, part, [], sizes)


def _shard_faults(
    folder: Location, part: Shard | IndexFile, rows: list[dict[str, Any]], sizes: dict[str, int]
) -> Iterator[str]:
    if part.name not in sizes and part.name + SUPERSEDED in sizes:
        part = replace(part, name=part.name + SUPERSEDED)
    if part.name not in sizes:
        yield f"{part.name}: missing"
        return
    with (folder / part.name).explained("read"):
        reader = _Reader(folder / part.name)
        for row in rows:
            try:
                if isinstance(part, Shard) and row["split"] != part.split:
                    raise _Damage(f"is in {row['split']}, and the shard in {part.split}")
                _check_sample(reader, row)
            except _Damage as damage:
                yield f"{part.name}: clip {row['key']} {damage}"
        reader.skip_to(sizes[part.name])
    if sizes[part.name] != part.bytes:
        yield f"{part.name}: has {sizes[part.name]:,} bytes, not {part.bytes:,}"
    elif reader.hash.hexdigest() != part.sha256:
        yield f"{part.name}: fails its checksum"


def _check_sample(reader: _Reader, row: dict[str, Any]) -> None:
    key = row["key"]
    facts = orjson.loads(
        reader.member(f"{key}.json", row["json_offset"], row["json_bytes"], row["json_crc32"])
    )
    video, masks = facts["video"], facts["masks"]
    stated = facts["frames"], video["bytes"], len(masks["frames"]) if masks else 0
    if stated != (row["frames"], row["video_bytes"], row["mask_frames"]):
        raise _Damage("is described differently in the index")
    data = memoryview(reader.member(f"{key}.mp4", row["video_offset"], video["bytes"], video["crc32"]))
    checksums = [zlib.crc32(data[start:end]) for start, end in pairwise(video.get("frame_offsets", ()))]
    if checksums != video.get("frame_crc32", []):
        raise _Damage("has frames that are not at their offsets")
    if masks:
        reader.member(
            f"{key}.png", next_member(row["video_offset"], len(data)), masks["bytes"], masks["crc32"]
        )


def _rule_faults(table: pa.Table) -> Iterator[str]:
    rules = (
        ("key", "shard", "count", "clip {} is listed more than once"),
        ("pixel_hash", "shard", "count", "the pixels {} are listed more than once"),
    )
    for column, counted, how, fault in rules:
        groups = table.group_by(column).aggregate([(counted, how)])
        repeated = groups[column].filter(pa.array(groups[f"{counted}_{how}"].to_numpy() > 1))
        yield from (f"index: {fault.format(name)}" for name in sorted(repeated.to_pylist()))


class _Reader:
    """Goes through a file once, and hashes every byte on the way."""

    def __init__(self, file: Location) -> None:
        self.file, self.hash, self.position = file, hashlib.sha256(), 0
        self._ahead = io.BytesIO()

    def skip_to(self, offset: int) -> None:
        while self.position < offset and self._read(min(CHUNK, offset - self.position)):
            pass

    def member(self, name: str, offset: int, length: int, crc32: int) -> bytes:
        self.skip_to(offset - TAR_BLOCK)
        try:
            header = tarfile.TarInfo.frombuf(self._read(TAR_BLOCK), "ascii", "replace")
        except tarfile.HeaderError:
            header = None
        if header is None or (header.name, header.size, self.position) != (name, length, offset):
            raise _Damage(f"has no {name.rpartition('.')[2]} at offset {offset:,}")
        data = self._read(length)
        if zlib.crc32(data) != crc32:
            raise _Damage(f"fails the checksum of its {name.rpartition('.')[2]}")
        return data

    def _read(self, length: int) -> bytes:
        data = self._ahead.read(length)
        if missing := length - len(data):
            # By range, since those requests sit out an outage and an open stream's do not.
            self._ahead = io.BytesIO(self.file.read_range(self.position + len(data), max(missing, CHUNK)))
            data += self._ahead.read(missing)
        self.hash.update(data)
        self.position += len(data)
        return data
