"""A bounded folder of whole remote shards, shared by the processes of a node.

A process holds a shared lock on each file that it still needs, and only unlocked files are evicted. Locks end
with their process, so a kill leaves nothing to clean up. The cache never decides a result: whatever it lacks
is read from the original by byte range.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from shards.errors import UserError
from shards.location import Location
from shards.manifest import Shard, read_shard_range
from shards.store import DirectStore

if TYPE_CHECKING:
    from shards.dataset import Dataset

log = logging.getLogger(__name__)

DOWNLOADS = 4
PIECE = 16 << 20
KEEP_FREE = 2 << 30  # for checkpoints and everything else on the same disk


def own_folder(parent: str | os.PathLike[str] | None, name: str) -> Path:
    """A cache that only this user can read, and in which eviction can never meet anyone else's files."""
    folder = Path(parent or tempfile.gettempdir()).expanduser() / f"echo-pretrain-{name}-{os.getuid()}"
    with Location(folder).explained("make the cache"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        folder.chmod(0o700)
    return folder


class ShardCache:
    def __init__(self, folder: str | None, capacity: int) -> None:
        self.folder = own_folder(folder, "cache")
        self._capacity = capacity
        self._held: dict[Shard, IO[bytes]] = {}
        self._awaited: dict[Shard, Future[None]] = {}
        self._downloads = ThreadPoolExecutor(DOWNLOADS, "download")
        self._warned: set[str] = set()

    def serve(self, dataset: Dataset) -> None:
        dataset.store = _CachedStore(self, dataset)

    def hold(self, origin: Location, shard: Shard, wait: bool) -> None:
        """Keep the shard until `release`, fetching it in the background if there is room.

        With `wait`, reads that come early wait for it. Otherwise they go by range, which fetches bytes twice.
        """
        try:
            with (self.folder / "lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if shard not in self._held:
                    self._admit(origin / shard.name, shard, wait)
        except OSError as error:
            self._warn(f"Cannot use the cache {self.folder}: {error.strerror}.")

    def release(self, shard: Shard) -> None:
        self._awaited.pop(shard, None)
        if file := self._held.pop(shard, None):
            with file, suppress(OSError):
                os.utime(file.fileno())

    def await_arrival(self, shard: Shard) -> None:
        if download := self._awaited.get(shard):
            download.result()

    def discard(self, shard: Shard) -> None:
        self.path(shard).unlink(missing_ok=True)

    def close(self) -> None:
        for shard in list(self._held):
            self.release(shard)
        self._downloads.shutdown(wait=False)

    def path(self, shard: Shard) -> Path:
        # The name gives the size, which a file that is still arriving cannot.
        return self.folder / f"{int(shard.bytes)}-{hashlib.sha256(shard.sha256.encode()).hexdigest()}.tar"

    def _admit(self, original: Location, shard: Shard, wait: bool) -> None:
        whole = self.path(shard)
        partial = whole.with_suffix(".part")
        _remove_unless_held(partial)
        # In this order, as another process may rename the one to the other at any moment.
        for path in (partial, whole):
            with suppress(FileNotFoundError):
                self._held[shard] = _locked(path, "rb")
                return
        if self._make_room(shard.bytes):
            self._held[shard] = _locked(partial, "xb")
            download = self._downloads.submit(self._download, original, shard, _locked(partial, "ab"))
            if wait:
                self._awaited[shard] = download

    def _make_room(self, size: int) -> bool:
        files = {}
        for path in self.folder.glob("*-*.*"):
            with suppress(FileNotFoundError):
                files[path] = path.stat().st_mtime
        room = min(
            self._capacity - sum(map(_size, files)),
            shutil.disk_usage(self.folder).free
            - KEEP_FREE
            - sum(_size(p) for p in files if p.suffix == ".part"),
        )
        for path in sorted(files, key=files.__getitem__):
            if room < size and _remove_unless_held(path):
                room += _size(path)
        if room < size:
            self._warn(
                f"The cache {self.folder} is too small for the shards in use (data.cache_gb, free disk)."
            )
        return room >= size

    def _download(self, original: Location, shard: Shard, file: IO[bytes]) -> None:
        partial, digest = Path(file.name), hashlib.sha256()
        try:
            with original.explained("cache"), file:
                for offset in range(0, shard.bytes, PIECE):
                    if shard not in self._held:
                        raise _NoLongerNeeded
                    piece = read_shard_range(original, offset, min(PIECE, shard.bytes - offset))
                    digest.update(piece)
                    file.write(piece)
                if digest.hexdigest() != shard.sha256:
                    raise UserError(f"{original} does not match its checksum in the manifest.")
                file.flush()
                partial.rename(self.path(shard))
        except (UserError, _NoLongerNeeded) as error:
            partial.unlink(missing_ok=True)
            if isinstance(error, UserError):
                self._warn(str(error))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s Reading by byte range instead.", message)


class _NoLongerNeeded(Exception):
    pass


class _CachedStore(DirectStore):
    def __init__(self, cache: ShardCache, dataset: Dataset) -> None:
        super().__init__(dataset.folder, dataset.manifest)
        self._cache, self._shards, folder = cache, dataset.manifest.shards, Location(cache.folder)
        self._copies = [folder / cache.path(shard).name for shard in self._shards]

    def read(self, shard_number: int, offset: int, length: int) -> bytes:
        self._cache.await_arrival(self._shards[shard_number])
        try:
            return self._copies[shard_number].read_range(offset, length)
        except OSError:
            return super().read(shard_number, offset, length)

    def get_local_path(self, shard_number: int) -> str | None:
        self._cache.await_arrival(self._shards[shard_number])
        path = self._copies[shard_number].path
        return path if os.access(path, os.R_OK) else None


def _size(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _locked(path: Path, mode: str) -> IO[bytes]:
    file = path.open(mode)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _remove_unless_held(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except (BlockingIOError, FileNotFoundError):
        return False
    return True
