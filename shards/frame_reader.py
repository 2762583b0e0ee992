"""Read the JPEG frames of many clips in one call, through a small pool of reader processes."""

import atexit
import logging
import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path
from queue import LifoQueue

import numpy as np
import orjson

from shards.dataset import Dataset
from shards.index import next_member

log = logging.getLogger(__name__)

# One keeps up with a GPU from the page cache. The others overlap the latency of a cold or network disk.
WORKER_COUNT = 4


def read_frames(dataset: Dataset, rows: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read and checksum frames of a JPEG data set from local shards or cached copies. Thread-safe.

    Args:
        dataset: Its codec must be `jpeg`.
        rows: [B], the clips.
        frames: [B, T], the frame numbers within each clip.

    Returns:
        The JPEGs end to end, as uint8, and their lengths, [B, T]. The lengths of a clip are zero if it has no
        local copy or could not be read. `Dataset.packets` then reads it, or raises the reason.
    """
    shards, offsets, lengths, checksums = dataset.index.get_addresses(rows)
    # In hex, because a path need not be valid UTF-8.
    paths = [
        (shard, os.fsencode(path).hex())
        for shard in set(shards.tolist())
        if (path := dataset.store.get_local_path(shard))
    ]
    if paths:
        video_offsets = next_member(offsets, lengths)
        columns = [shards, offsets, lengths, checksums, video_offsets, np.ascontiguousarray(frames)]
        request = orjson.dumps([paths, columns], option=orjson.OPT_SERIALIZE_NUMPY)
        workers = _get_workers(os.getpid())
        worker = workers.get()
        try:
            return worker.read(request, frames.shape)
        except OSError as error:
            log.warning("A frame reader process failed (%s). Reading its batch in this process.", error)
            worker.stop()
        finally:
            workers.put(worker)
    return np.empty(0, np.uint8), np.zeros(frames.shape, np.int64)


class _Worker:
    """One reader process, started at its first request and again after a failure."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, request: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if self._process is None:
            self._start()
        self._connection.sendall(request + b"\n")
        lengths = self._receive(np.empty(shape, np.int64))
        return self._receive(np.empty(lengths.sum(), np.uint8)), lengths

    def stop(self) -> None:
        if self._process:
            self._connection.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> None:
        self._connection, child_end = socket.socketpair()
        self._connection.setblocking(True)
        # -P: this directory has modules named like the standard library's.
        command = [sys.executable, "-P", str(Path(__file__).with_name("frame_worker.py"))]
        with child_end:
            # In its own session, a signal that asks the job to save and stop does not kill it.
            self._process = subprocess.Popen(
                command, stdin=child_end.fileno(), stdout=child_end.fileno(), start_new_session=True
            )

    def _receive(self, array: np.ndarray) -> np.ndarray:
        remaining = array.reshape(-1).view(np.uint8)
        while len(remaining):
            # One call for the whole reply. A pipe would need the GIL again after every 64 kB.
            count = self._connection.recv_into(remaining.data, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("it closed the connection")
            remaining = remaining[count:]
        return array


@cache
def _get_workers(process_id: int) -> LifoQueue[_Worker]:
    """The idle workers. Keyed by process, so that a fork never shares its parent's connections."""
    workers: LifoQueue[_Worker] = LifoQueue()
    for _ in range(WORKER_COUNT):
        workers.put(worker := _Worker())
        atexit.register(worker.stop)
    return workers
