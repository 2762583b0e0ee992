"""Publish a revision, and clean up the files that no revision needs."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pyarrow as pa

from shards.indexing import Earlier, next_revision
from shards.ingest.repack import repack
from shards.lease import Lease
from shards.location import PARTIAL, Location
from shards.manifest import SPLITS, SUPERSEDED, Manifest, Shard, manifest_name, read_manifest, revisions

TAR_FILE = re.compile(rf"(({'|'.join(SPLITS)})-\d+-\d+\.tar)({re.escape(SUPERSEDED)})?")
INDEX_FILE = re.compile(r"index-\d+(-[\da-f]+)?\.parquet")


def write_revision(directory: Location, manifest: Manifest, index: bytes, lease: Lease) -> None:
    lease.check()
    (directory / manifest.index.name).write(index)
    (directory / manifest_name(manifest.revision)).write(manifest.to_bytes())


def publish_table(
    directory: Location, earlier: Earlier, table: pa.Table, lease: Lease, new_shards: Sequence[Shard] = ()
) -> Manifest:
    """Write `table` as the revision after `earlier`, with the same source files.

    Its `shard` column counts along the shards of `earlier`, and then along `new_shards`.
    """
    previous = earlier.manifest
    assert previous
    revision = previous.revision + 1
    table, shards = repack(directory, table, [*previous.shards, *new_shards], revision)
    manifest, index = next_revision(
        table, shards, revision, previous.size, previous.codec, previous.key_id, earlier.catalogue_id
    )
    write_revision(directory, manifest, index, lease)
    return manifest


def clean_directory(directory: Location, lease: Lease) -> None:
    """Delete the files that no manifest lists, and rename the tars that only earlier revisions list.

    Afterwards `*.tar` matches exactly the newest revision, which is what a stock WebDataset reader loads.
    """
    lease.check()
    names = directory.sizes()
    manifests = [read_manifest(directory, revision)[0] for revision in revisions(names)]
    current = {shard.name for manifest in manifests[-1:] for shard in manifest.shards}
    listed = {part.name for manifest in manifests for part in manifest.files}
    for name in names:
        file = directory / name
        tar = TAR_FILE.fullmatch(name)
        if tar and tar[1] in listed:
            if tar[3] and tar[1] in current and tar[1] in names:
                file.remove()  # left by a refused job, whose name a later job has used
            elif not tar[3] and tar[1] not in current:
                file.rename(directory / (name + SUPERSEDED))
        elif tar or name.endswith(PARTIAL) or (INDEX_FILE.fullmatch(name) and name not in listed):
            file.remove()
