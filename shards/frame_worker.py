"""The program of a reader process: it reads and checksums the JPEG frames of many clips in local tars.

Parsing one KEY.json takes longer than all other Python that a frame needs, so it is kept out of the training
process. This file runs as a script and imports nothing from the package, so that it starts in milliseconds.

A request is one line of JSON on standard input: a list of [shard number, path in hex], and a list of columns
with one element for each clip: the shard number, then the arguments of `_read_clip`. The reply is each
frame's length as an int64, then the frames' bytes. A clip that cannot be read has lengths of zero.
"""

import os
import sys
from array import array
from collections import defaultdict
from contextlib import suppress
from io import FileIO
from typing import Any

import orjson
from isal.isal_zlib import crc32


def _read_clip(
    descriptor: int, json_offset: int, json_bytes: int, json_crc32: int, video_offset: int, frames: list[int]
) -> list[bytes] | None:
    """The numbered frames, or None if a checksum fails or the clip has no such frame."""
    text = os.pread(descriptor, json_bytes, json_offset)
    if crc32(text) != json_crc32:
        return None
    video = orjson.loads(text)["video"]
    bounds = video["frame_offsets"]
    checksums = video["frame_crc32"]
    packets = []
    for frame in frames:
        if not 0 <= frame < len(checksums):
            return None
        packet = os.pread(descriptor, bounds[frame + 1] - bounds[frame], video_offset + bounds[frame])
        if crc32(packet) != checksums[frame]:
            return None
        packets.append(packet)
    return packets


def _read_clips(paths: list[tuple[int, str]], columns: list[list[Any]]) -> list[bytes]:
    """Every frame of a request, in order. Each shard is opened once."""
    addresses = defaultdict(list)
    for index, (shard, *address) in enumerate(zip(*columns, strict=True)):
        addresses[shard].append((index, address))
    clips = [[b""] * len(frames) for frames in columns[-1]]
    for shard, path in paths:
        with suppress(OSError), FileIO(bytes.fromhex(path)) as file:
            for index, address in addresses[shard]:
                clips[index] = _read_clip(file.fileno(), *address) or clips[index]
    return [packet for packets in clips for packet in packets]


def serve_requests() -> None:
    """Returns when the parent closes the connection or exits."""
    for line in sys.stdin.buffer:
        packets = _read_clips(*orjson.loads(line))
        sys.stdout.buffer.write(array("q", map(len, packets)))
        sys.stdout.buffer.write(b"".join(packets))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(ConnectionError):
        serve_requests()
    os._exit(0)  # a normal exit would flush to the closed connection, and print the error
