"""Read a sharded data set: index columns, and any frames of any clip by byte range."""

from __future__ import annotations

import io
import os
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import simplejpeg

from shards import filters
from shards.errors import UserError
from shards.index import Index, next_member
from shards.location import Location
from shards.manifest import SPLITS, read_manifest
from shards.redaction import BorrowedMasks
from shards.store import DirectStore, Store

Indices = Sequence[int] | np.ndarray

# Wanted frames with less than this between them are fetched in one read.
LOCAL_GAP, REMOTE_GAP = 4096, 1 << 20


class DamagedClip(UserError):
    """A clip's bytes are missing or fail their checksum."""


class _Sample(NamedTuple):
    row: int
    shard: int
    video_offset: int
    facts: dict[str, Any]  # the contents of KEY.json


class Dataset:
    """One revision of a data set: the newest, unless `revision` pins another.

    Opening reads the manifest and the index's footer, and nothing else. All methods are
    thread-safe. Every byte that comes out of a tar is checked against its checksum.
    """

    def __init__(self, url: str | os.PathLike[str], revision: int | None = None) -> None:
        self.folder = Location(url)
        self.manifest, self.fingerprint = read_manifest(self.folder, revision)
        self.revision: int = self.manifest.revision
        self.size: int = self.manifest.size
        self.codec: str = self.manifest.codec
        self.labels: list[str] = self.manifest.labels
        self.index = Index(self.folder / self.manifest.index.name)
        self.store: Store = DirectStore(self.folder, self.manifest)
        self.borrowed_masks: BorrowedMasks | None = None  # for the training loader to apply
        self._gap = LOCAL_GAP if self.folder.is_local else REMOTE_GAP

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"Dataset({str(self.folder)!r}, revision={self.revision})"

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return Dataset, (self.folder.url, self.revision)

    @cached_property
    def table(self) -> pa.Table:
        """The whole index. For a large data set, read single columns instead."""
        return self.index.read()

    def column(self, name: str) -> pa.ChunkedArray:
        return self.index.read([self.index.resolve(name)]).column(0)

    def select(self, where: str | None = None, split: str | None = None) -> np.ndarray:
        """The rows of a split that pass a filter such as `view == A4C and ef >= 55`."""
        return np.flatnonzero((True if split is None else self.in_split(split)) & self.passing(where))

    def in_split(self, split: str) -> np.ndarray:
        if split not in SPLITS:
            raise UserError(f"There is no split {split!r}; choose from {', '.join(SPLITS)}.")
        shards = np.array([shard.split == split for shard in self.manifest.shards], bool)
        return shards[self.column("shard").to_numpy()]

    def passing(self, where: str | None) -> np.ndarray:
        return filters.evaluate(where, self.column) if where and where.strip() else np.ones(len(self), bool)

    def matching(self, column: str, rule: str | float) -> np.ndarray:
        """For each row, whether it has a value (`1`, `A4C`) or passes a comparison (`>=55`)."""
        return filters.matching(column, self.column(column), str(rule))

    def frames(self, i: int, indices: Indices | None = None) -> np.ndarray:
        """All frames of clip `i`, or the numbered ones: uint8, T x H x W x 1 (grey) or 3 (RGB)."""
        sample = self._sample(i)
        wanted = _frame_numbers(sample, indices)
        channels = 3 if sample.facts["colour"] else 1
        if self.codec == "h264" and wanted:
            return decode_h264(self._video(sample), wanted, channels)
        frames = np.empty((len(wanted), self.size, self.size, channels), np.uint8)
        space = "RGB" if channels == 3 else "GRAY"
        for number, packet in enumerate(self._packets(sample, wanted)):
            simplejpeg.decode_jpeg(packet, space, buffer=frames[number])
        return frames

    def packets(self, i: int, indices: Indices | None = None) -> list[bytes]:
        """The numbered frames as whole baseline JPEGs."""
        if self.codec != "jpeg":
            raise UserError(f"{self.folder} holds {self.codec}, which has no JPEG frames.")
        sample = self._sample(i)
        return self._packets(sample, _frame_numbers(sample, indices))

    def video(self, i: int) -> bytes:
        """The clip as an MP4 file."""
        return self._video(self._sample(i))

    def times(self, i: int) -> np.ndarray | None:
        """When each frame was taken, in seconds after the first. None if the source did not say."""
        times = self._sample(i).facts["times"]
        return None if times is None else np.array(times)

    def masks(self, i: int) -> dict[int, np.ndarray]:
        """Frame number -> H x W uint8 labels, for the frames that have any."""
        sample = self._sample(i)
        masks = sample.facts["masks"]
        if not masks:
            return {}
        import cv2

        offset = next_member(sample.video_offset, sample.facts["video"]["bytes"])
        png = self._checked(i, sample.shard, offset, masks["bytes"], masks["crc32"])
        stack = np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_UNCHANGED))
        return dict(zip(masks["frames"], stack.reshape(-1, self.size, self.size), strict=True))

    def _sample(self, row: int) -> _Sample:
        shard, offset, length, crc32 = self.index.address(row)
        facts = orjson.loads(self._checked(row, shard, offset, length, crc32))
        return _Sample(row, shard, next_member(offset, length), facts)

    def _video(self, sample: _Sample) -> bytes:
        video = sample.facts["video"]
        return self._checked(sample.row, sample.shard, sample.video_offset, video["bytes"], video["crc32"])

    def _packets(self, sample: _Sample, wanted: list[int]) -> list[bytes]:
        video = sample.facts["video"]
        bounds, checksums = video["frame_offsets"], video["frame_crc32"]
        packets = {}
        for run in _runs(wanted, bounds, self._gap):
            start, end = bounds[run[0]], bounds[run[-1] + 1]
            data = self._read(sample.row, sample.shard, sample.video_offset + start, end - start)
            for frame in run:
                packets[frame] = data[bounds[frame] - start : bounds[frame + 1] - start]
                if zlib.crc32(packets[frame]) != checksums[frame]:
                    raise self._damaged(sample.row, sample.shard, f"frame {frame} fails its checksum")
        return [packets[frame] for frame in wanted]

    def _checked(self, row: int, shard: int, offset: int, length: int, crc32: int) -> bytes:
        data = self._read(row, shard, offset, length)
        if zlib.crc32(data) != crc32:
            raise self._damaged(row, shard, f"the bytes from {offset} on fail their checksum")
        return data

    def _read(self, row: int, shard: int, offset: int, length: int) -> bytes:
        try:
            data = self.store.read(shard, offset, length)
        except FileNotFoundError as error:
            raise self._damaged(row, shard, "the shard is missing") from error
        if len(data) != length:
            raise self._damaged(row, shard, "the shard is cut short")
        return data

    def _damaged(self, row: int, shard: int, cause: str) -> DamagedClip:
        key = self.index.row(row, ["key"])["key"]
        return DamagedClip(
            f"Clip {key} in {self.folder / self.manifest.shards[shard].name} is damaged: {cause}. "
            "Run `echo-pretrain verify`, and restore the files it names from a copy."
        )


def decode_h264(video: bytes, indices: Sequence[int], channels: int) -> np.ndarray:
    """Frames of one of our own H.264 clips, as T x H x W x channels."""
    import decord

    try:
        # A new reader each time: decord hangs when one crosses a fork.
        frames = decord.VideoReader(io.BytesIO(video), num_threads=1).get_batch(list(indices)).asnumpy()
    except decord.DECORDError:  # it miscounts the padding of frames 16, 24, 48 and 72 pixels wide
        import av

        with av.open(io.BytesIO(video), "r") as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        frames = frames[list(indices)]
    return frames if channels == 3 else np.ascontiguousarray(frames[..., 1:2])


def _frame_numbers(sample: _Sample, indices: Indices | None) -> list[int]:
    count = sample.facts["frames"]
    if indices is None:
        return list(range(count))
    numbers = [int(index) for index in indices]
    if numbers and not -count <= min(numbers) <= max(numbers) < count:
        raise IndexError(f"clip {sample.row} has {count} frames, and {numbers} were asked for")
    return [number % count for number in numbers]


def _runs(frames: list[int], bounds: list[int], gap: int) -> list[list[int]]:
    runs: list[list[int]] = []
    for frame in sorted(set(frames)):
        if runs and bounds[frame] - bounds[runs[-1][-1] + 1] <= gap:
            runs[-1].append(frame)
        else:
            runs.append([frame])
    return runs
