"""The `upgrade` job: publish a format 1 data set's newest revision again in the current format."""

from __future__ import annotations

from shards.format.removal_log import check_removals_complete
from shards.index import Index
from shards.indexing import Earlier
from shards.ingest.revision import clean_directory, publish_table
from shards.lease import Lease
from shards.location import Location
from shards.manifest import read_manifest
from shards.options import Place
from shards.private import PrivateFolder


def upgrade(data: Place, private: Place | None = None) -> int:
    """Copy the identity links from the private directory into the index. Returns the newest revision."""
    directory = Location(data)
    key_id = read_manifest(directory)[0].key_id
    private_directory = PrivateFolder(directory, private)
    private_directory.load_key(key_id)
    with Lease(directory) as lease:
        check_removals_complete(directory)
        earlier = Earlier.read(directory, private_directory)
        manifest = earlier.manifest
        assert manifest
        is_current = Index(directory / manifest.index.name).read().equals(earlier.table)
        if not is_current or sum(shard.samples for shard in manifest.shards) > manifest.clips:
            manifest = publish_table(directory, earlier, earlier.table, lease)
        clean_directory(directory, lease)
    return manifest.revision
