"""Copy samples into new tars, without encoding them again, so that each tar holds what the index lists."""

from __future__ import annotations

import hashlib
import io
import tarfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from shards.errors import UserError
from shards.index import set_column
from shards.location import Location
from shards.manifest import SPLITS, Shard, read_shard_range
from shards.samples import Sample
from shards.writer import write_shard

THREADS = 4  # each holds one tar in memory
OFFSET_COLUMNS = ("json_offset", "video_offset")


class CopyTask(NamedTuple):
    source: Shard
    split: str
    keys: Collection[str]


class ShardCopy(NamedTuple):
    shard: Shard
    offsets: dict[str, tuple[int, ...]]  # key -> its `OFFSET_COLUMNS`


def repack(
    directory: Location, table: pa.Table, shards: Sequence[Shard], revision: int
) -> tuple[pa.Table, list[Shard]]:
    """Replace each tar that holds a sample which `table` omits, or assigns to another split."""
    tasks = []
    groups = table.group_by(["shard", "split"], use_threads=False).aggregate([("key", "list")])
    for number, split, keys in zip(groups["shard"], groups["split"], groups["key_list"], strict=True):
        shard = shards[number.as_py()]
        if (split.as_py(), len(keys)) != (shard.split, shard.samples):
            tasks.append(CopyTask(shard, split.as_py(), set(keys.as_py())))
    return apply_copies(table, shards, copy_shards(directory, tasks, revision))


def copy_shards(
    directory: Location, tasks: Sequence[CopyTask], revision: int
) -> dict[tuple[str, str], ShardCopy]:
    """Write one tar for each task. Returns them by source name and split."""
    with ThreadPoolExecutor(THREADS) as threads:
        copies = threads.map(lambda task: _copy_shard(directory, task, revision), tasks)
        return {(task.source.name, task.split): copy for task, copy in zip(tasks, copies, strict=True)}


def apply_copies(
    table: pa.Table, shards: Sequence[Shard], copies: dict[tuple[str, str], ShardCopy]
) -> tuple[pa.Table, list[Shard]]:
    """Point the rows at the copies, and drop the shards that are left without a row."""
    if not copies and len(table["shard"].unique()) == len(shards):
        return table, list(shards)
    sources = list(zip(table["shard"].to_pylist(), table["split"].to_pylist(), strict=True))
    used = sorted(set(sources), key=lambda source: (source[0], SPLITS.index(source[1])))
    copy_of = {(number, split): copies.get((shards[number].name, split)) for number, split in used}
    new_numbers = {source: number for number, source in enumerate(used)}
    table = set_column(table, "shard", [new_numbers[source] for source in sources])
    keys = table["key"].to_pylist()
    for position, name in enumerate(OFFSET_COLUMNS):
        offsets = [
            copy.offsets[key][position] if (copy := copy_of[source]) else offset
            for key, source, offset in zip(keys, sources, table[name].to_pylist(), strict=True)
        ]
        table = set_column(table, name, offsets)
    new_shards = [copy.shard if (copy := copy_of[source]) else shards[source[0]] for source in used]
    return table.sort_by([("shard", "ascending"), ("json_offset", "ascending")]), new_shards


def _copy_shard(directory: Location, task: CopyTask, revision: int) -> ShardCopy:
    # Named by its content, so that a rerun after a kill cannot overwrite a different, published tar.
    digest = hashlib.sha256(" ".join([task.source.sha256, *sorted(task.keys)]).encode()).hexdigest()
    target = directory / f"{task.split}-{revision:03d}-{int(digest[:12], 16):015d}.tar"
    receipt = write_shard(target, task.split, _read_samples(directory, task))
    assert receipt.shard
    offsets = zip(*(receipt.rows[name].to_pylist() for name in OFFSET_COLUMNS), strict=True)
    return ShardCopy(receipt.shard, dict(zip(receipt.rows["key"].to_pylist(), offsets, strict=True)))


def _read_samples(directory: Location, task: CopyTask) -> Iterator[Sample]:
    file = directory / task.source.name
    with file.explained("read"):
        data = read_shard_range(file, 0, task.source.bytes)
    if hashlib.sha256(data).hexdigest() != task.source.sha256:
        raise UserError(f"{file} fails its checksum. Restore it from a copy, and run this command again.")
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        for key, members in groupby(tar, lambda member: member.name.partition(".")[0]):
            if key in task.keys:
                contents = {
                    m.name.partition(".")[2]: data[m.offset_data : m.offset_data + m.size] for m in members
                }
                yield Sample(contents, {"key": key})
