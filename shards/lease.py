"""One writer at a time for a folder, on disk or on an object store, with no cleaning up after a kill.

The holder rewrites `.lease-N` every few seconds. Whoever sees that file stand still takes over by
creating `.lease-N+1`, which the storage lets only one contender do. No two clocks are compared.
"""

from __future__ import annotations

import hashlib
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from shards.errors import UserError
from shards.location import Location

BEAT_SECONDS = 2.0
STALE_SECONDS = 15.0
LEASE_FILE = re.compile(r"\.lease-(\d+)")


class Lease:
    """`with Lease(folder) as lease:` creates the folder, and holds it until the block ends.

    Entering raises `UserError` if a living process holds it. Call `check()` before publishing anything.
    """

    def __init__(self, folder: Location | str | os.PathLike[str], file_name: str = "") -> None:
        """With `file_name`, the lease covers that file only, and others may write to the directory."""
        self.folder = folder if isinstance(folder, Location) else Location(folder)
        self._target = self.folder / file_name
        self._prefix = f".{file_name}" if file_name else ""
        self._holder = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}"
        self._number = 0
        self._lost = False
        self._leaving = threading.Event()
        self._lock = threading.Lock()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Lease:
        with self.folder.explained("write to"):
            self.folder.make()
            while not self._take():
                pass
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._heart.join()
        # If the storage is down, the lease goes stale by itself.
        with suppress(UserError), self.folder.explained("release"):
            if self._is_mine():
                self._file(self._number).remove()

    def check(self) -> None:
        """Raise `UserError` if another process has taken over, as it may while this one is suspended."""
        with self._lock, self.folder.explained("read"):
            if not self._is_mine():
                raise UserError(
                    f"Another process took over {self._target} while this one was stalled. Let it finish."
                )

    def _take(self) -> bool:
        earlier = self._numbers()
        if earlier and not self._is_abandoned(earlier[-1]):
            return False
        self._number = max(earlier, default=0) + 1
        file = self._file(self._number)
        try:
            self._create(file)
        except OSError:
            # A lost race has no error of its own on S3, and a retried put can lose to itself.
            found = self._read(self._number)
            if found is None:
                raise
            if found != self._holder:
                return False
        for number in earlier:
            with suppress(FileNotFoundError):
                file.fs.rm_file(self._file(number).path)
        return True

    def _create(self, file: Location) -> None:
        if file.is_local:
            # On a disk fsspec looks first and writes second, which lets two contenders both win.
            with Path(file.path).open("xb") as stream:
                stream.write(self._holder.encode())
        else:
            file.fs.pipe_file(file.path, self._holder.encode(), mode="create")

    def _is_abandoned(self, number: int) -> bool:
        """False if the lease has changed hands meanwhile. Raises if its holder is at work."""
        first = self._read(number)
        deadline = time.monotonic() + STALE_SECONDS
        while first is not None and not _has_died(first) and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 8)
            now = self._read(number)
            if now is None:
                return False
            if now != first:
                raise UserError(
                    f"Another process is writing to {self._target}. Wait for it, stop it, or write elsewhere."
                )
        return first is not None

    def _beat(self) -> None:
        file, beats = self._file(self._number), 0
        while not self._leaving.wait(BEAT_SECONDS):
            beats += 1
            with self._lock, suppress(UserError), file.explained("write"):
                if not self._is_mine():
                    return
                # In place on a disk, so that a kill or a full disk cannot leave the file empty.
                content = f"{self._holder} {beats}".encode()
                if file.is_local:
                    with Path(file.path).open("r+b") as stream:
                        stream.write(content)
                else:
                    file.fs.pipe_file(file.path, content)

    def _is_mine(self) -> bool:
        self._lost = (
            self._lost
            or not (self._read(self._number) or "").startswith(self._holder)
            or self._read(self._number + 1) is not None
        )
        return not self._lost

    def _numbers(self) -> list[int]:
        pattern = re.compile(re.escape(self._prefix) + LEASE_FILE.pattern)
        return sorted(int(match[1]) for name in self.folder.sizes() if (match := pattern.fullmatch(name)))

    def _file(self, number: int) -> Location:
        return self.folder / f"{self._prefix}.lease-{number}"

    def _read(self, number: int) -> str | None:
        try:
            return self._file(number).read().decode(errors="replace")
        except FileNotFoundError:
            return None


def _machine() -> str:
    """The same for two processes only if each can see the other's process id."""
    names = [socket.gethostname()]
    with suppress(OSError):
        names += [
            Path("/proc/sys/kernel/random/boot_id").read_text(),
            str(Path("/proc/self/ns/pid").readlink()),
        ]
    return hashlib.sha256(" ".join(names).encode()).hexdigest()[:16]


def _has_died(holder: str) -> bool:
    match = re.match(rf"{_machine()} (\d+) ", holder)
    try:
        if match:
            os.kill(int(match[1]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
