"""Raw bytes out of a data set's tars. A cache can stand in for these two methods."""

import os
from typing import Protocol

from shards.location import Location
from shards.manifest import SUPERSEDED, Manifest, read_shard_range


class Store(Protocol):
    def read(self, shard_number: int, offset: int, length: int) -> bytes:
        """Thread-safe. A shard that is cut short gives fewer bytes; the caller checks them."""

    def get_local_path(self, shard_number: int) -> str | None:
        """The shard's file on this machine, or None. A cached copy may be evicted at any time."""


class DirectStore:
    """One ranged read for each request."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.files = [folder / shard.name for shard in manifest.shards]

    def read(self, shard_number: int, offset: int, length: int) -> bytes:
        return read_shard_range(self.files[shard_number], offset, length)

    def get_local_path(self, shard_number: int) -> str | None:
        file = self.files[shard_number]
        if not file.is_local:
            return None
        return file.path if os.access(file.path, os.F_OK) else file.path + SUPERSEDED
