"""Write one shard: a WebDataset tar that appears whole or not at all."""

from __future__ import annotations

import hashlib
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

import pyarrow as pa

from shards.index import SCHEMA, TAR_BLOCK, next_member
from shards.location import Location
from shards.manifest import Shard
from shards.plan import Batch
from shards.samples import Sample, make_sample
from shards.sources.clip import Rejected, Skipped
from shards.workers import Worker


class Receipt(NamedTuple):
    """What building a shard came to."""

    shard: Shard | None  # None if every file failed
    rows: pa.Table  # what the pixels say; who and what they show is filled in when indexing
    failures: dict[str, Rejected]  # by key

    def to_json(self) -> list[Any]:
        failures = {
            key: (isinstance(why, Skipped), why.reason, why.detail) for key, why in self.failures.items()
        }
        rows = self.rows.to_pydict()
        rows["redaction_mask"] = [(mask or b"").hex() for mask in rows["redaction_mask"]]
        return [vars(self.shard) if self.shard else None, rows, failures]

    @classmethod
    def from_json(
        cls, shard: dict[str, Any] | None, rows: dict[str, list], failures: dict[str, list]
    ) -> Receipt:
        if "redaction_mask" in rows:
            rows = rows | {"redaction_mask": list(map(bytes.fromhex, rows["redaction_mask"]))}
        return cls(
            Shard(**shard) if shard else None,
            pa.table({name: rows.get(name, [None] * len(rows["key"])) for name in SCHEMA.names}, SCHEMA),
            {key: (Skipped if skipped else Rejected)(*why) for key, (skipped, *why) in failures.items()},
        )


def build_shard(batch: Batch, worker: Worker) -> tuple[str, Receipt]:
    """Gives the same bytes wherever and however often it runs."""
    failures = {}

    def samples() -> Iterator[Sample]:
        outcomes = worker.map(partial(make_sample, batch.root, batch.size, batch.codec), batch.orders)
        for order, outcome in zip(batch.orders, outcomes, strict=True):
            if isinstance(outcome, Rejected):
                failures[order.key] = outcome
            else:
                yield outcome

    receipt = write_shard(batch.target, batch.split, samples())
    return batch.digest, receipt._replace(failures=failures)


def write_shard(target: Location, split: str, samples: Iterable[Sample]) -> Receipt:
    samples = iter(samples)
    first = next(samples, None)
    if first is None:
        return Receipt(None, SCHEMA.empty_table(), {})
    rows, offset = [], TAR_BLOCK
    with target.writing() as file:
        sink = _Hashing(file)
        with tarfile.open(fileobj=sink, mode="w|") as tar:  # type: ignore[call-overload]
            for members, row in chain([first], samples):
                starts = {}
                for name, data in sorted(members.items()):
                    member = tarfile.TarInfo(f"{row['key']}.{name}")
                    member.size, member.mode = len(data), 0o444
                    tar.addfile(member, io.BytesIO(data))
                    starts[name], offset = offset, next_member(offset, len(data))
                place = {
                    "split": split,
                    "json_offset": starts["json"],
                    "json_bytes": len(members["json"]),
                    "json_crc32": zlib.crc32(members["json"]),
                    "video_offset": starts["mp4"],
                    "video_bytes": len(members["mp4"]),
                }
                rows.append(row | place)
    shard = Shard(target.name, split, sink.length, sink.hash.hexdigest(), len(rows))
    return Receipt(shard, pa.Table.from_pylist(rows, SCHEMA), {})


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.hash, self.length = file, hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.length += self.file.write(data)
