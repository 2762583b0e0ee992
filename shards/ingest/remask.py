"""The `remask` job: encode a data set's clips again from the archive, with this version's de-identification.

Keys, patients, splits and labels are copied from the index. Each tar is rebuilt on its own and gets a
receipt, and the manifest comes last, so the same call finishes a job that was killed at any point.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from shards.archive import Archive, Entry
from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import check_removals_complete
from shards.geometry import Placement
from shards.identity import name_clips
from shards.index import SCHEMA, set_column
from shards.indexing import Earlier
from shards.ingest.revision import clean_directory, publish_table
from shards.layouts import recognise
from shards.lease import Lease
from shards.location import Location
from shards.manifest import SUPERSEDED, UNFINISHED, Manifest, read_manifest
from shards.masks import MaskSource
from shards.options import Options, Place
from shards.plan import Batch, order_for
from shards.private import PrivateFolder
from shards.sources.clip import CONTENT_REASONS, Rejected, Skipped
from shards.summary import Watcher, by_reason
from shards.survey import read_headers
from shards.workers import FILE_SECONDS, Pool
from shards.writer import Receipt, build_shard

IDENTITY_COLUMNS = ("patient", "study", "anonymous", "scanner", "identity_hashes")
ADDRESS_COLUMNS = ("shard", "json_offset", "video_offset")
NOT_IN_ARCHIVE = Rejected("not in the archive", "the file is missing or has changed")
REPORT = "remask.csv"


@dataclass
class RemaskSummary:
    data: str
    report: str
    revision: int
    remasked_count: int
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    unchanged: Counter[str] = field(default_factory=Counter)  # clips that keep their old pixels, by reason

    def __str__(self) -> str:
        lines = [f"Masked {self.remasked_count:,} clips again. {self.data} is at revision {self.revision}."]
        if self.dropped:
            lines.append(f"Dropped, as they are now rejected: {by_reason(self.dropped)}.")
        if self.unchanged:
            lines.append(f"Left with their old pixels: {by_reason(self.unchanged)}.")
        if self.dropped or self.unchanged:
            lines.append(f"{self.report} names those files.")
        lines.append(
            f"The old pixels stay in *{SUPERSEDED}, for runs that pin an earlier revision. "
            "Delete those files before you share the data set."
        )
        return "\n".join(lines)


def remask(
    src: Place,
    data: Place,
    private: Place | None = None,
    workers: int | None = None,
    *,
    ray: str | None = None,
    timeout: float = FILE_SECONDS,
    watcher: Watcher | None = None,
) -> RemaskSummary:
    """Write a new revision of `data` whose pixels are made again from the archive `src`.

    The arguments are those of `echo-pretrain remask`.
    """
    directory = Location(data)
    watcher = watcher or Watcher()
    options = Options.checked(None, (), None, None, workers, ray, (70, 15, 15), timeout, None)
    key_id = read_manifest(directory)[0].key_id
    private_directory = PrivateFolder(directory, private)
    private_directory.load_key(key_id)
    archive = Archive(Location(src), leave_out=(directory, private_directory.place))
    recognise(archive)
    with closing(options.pool(watcher)) as pool, Lease(directory) as lease:
        check_removals_complete(directory)
        if UNFINISHED in directory.sizes():
            raise UserError(f"{directory} has an unfinished `shard` job. Run that command again first.")
        earlier = Earlier.read(directory, private_directory)
        manifest = earlier.manifest
        assert manifest
        entries = _find_sources(archive, earlier, private_directory, pool, watcher)
        batches = _plan_batches(archive, entries, earlier.table, manifest, directory)
        receipts = _build_shards(batches, private_directory, pool, lease, watcher)
        failures = dict.fromkeys(earlier.clips.keys() - entries.keys(), NOT_IN_ARCHIVE)
        failures |= {key: failure for receipt in receipts for key, failure in receipt.failures.items()}
        dropped_keys = {key for key, failure in failures.items() if _is_unwanted_content(failure)}
        table = _replace_rows(earlier.table, receipts, len(manifest.shards), dropped_keys)
        if not len(table):
            raise UserError(f"Every clip of {directory} would be rejected, so nothing was changed.")
        if not table.drop_columns(ADDRESS_COLUMNS).equals(earlier.table.drop_columns(ADDRESS_COLUMNS)):
            new_shards = [receipt.shard for receipt in receipts if receipt.shard]
            table = table.sort_by([(name, "ascending") for name in ADDRESS_COLUMNS])
            manifest = publish_table(directory, earlier, table, lease, new_shards)
        clean_directory(directory, lease)
        private_directory.forget_work()
    summary = RemaskSummary(
        str(directory),
        str(private_directory.place / REPORT),
        manifest.revision,
        len(earlier.clips) - len(failures),
    )
    rows = []
    for key, failure in sorted(failures.items()):
        (summary.dropped if key in dropped_keys else summary.unchanged)[failure.reason] += 1
        source = earlier.catalogue.sources.get(key)
        rows.append((key, source.file if source else "", key in dropped_keys, failure.reason, failure.detail))
    private_directory.write_list(REPORT, ("key", "file", "dropped", "reason", "detail"), rows)
    return summary


def _is_unwanted_content(failure: Rejected) -> bool:
    """Other failures, such as a timeout, say nothing about the stored clip, and must not cost it."""
    return isinstance(failure, Skipped) or failure.reason in CONTENT_REASONS


def _find_sources(
    archive: Archive, earlier: Earlier, private: PrivateFolder, pool: Pool, watcher: Watcher
) -> dict[str, Entry]:
    """Map each stored key to its file, which may have moved."""
    private.recall_headers(archive)
    unread = [entry for entry in archive.sound() if not entry.header.format]
    watcher.stage("Reading headers", len(unread))
    read_headers(archive.root, unread, pool)
    name_clips(archive.sound(), earlier, private)
    entries = {entry.key: entry for entry in archive.sound() if entry.key in earlier.clips}
    if not entries:
        raise UserError(
            f"{archive.root} holds none of the stored clips' files. Give the archive that was sharded."
        )
    return entries


def _plan_batches(
    archive: Archive, entries: dict[str, Entry], table: pa.Table, manifest: Manifest, directory: Location
) -> list[Batch]:
    """One batch for each stored tar."""
    orders = defaultdict(list)
    for row, clip in enumerate(table.select(["key", "shard", "mask_frames"]).to_pylist()):
        if entry := entries.get(clip["key"]):
            read_masks = partial(_read_stored_masks, directory.url, manifest.revision, row)
            mask = MaskSource(read_stored=read_masks) if clip["mask_frames"] else None
            orders[clip["shard"]].append(order_for(entry)._replace(mask=mask))
    batches = []
    for index, shard_orders in orders.items():
        split = manifest.shards[index].split
        target = directory / f"{split}-{manifest.revision + 1:03d}-{index:06d}.tar"
        batches.append(Batch(archive.root, target, split, manifest.size, manifest.codec, shard_orders))
    return batches


_open_dataset = lru_cache(1)(Dataset)


def _read_stored_masks(url: str, revision: int, row: int) -> dict[int, np.ndarray]:
    """A clip's segmentation masks in the pixels of its source file, since its crop may change."""
    dataset = _open_dataset(url, revision)
    placement = Placement(**dataset.index.row(row, [column.name for column in fields(Placement)]))
    return {index: placement.restore(mask) for index, mask in dataset.masks(row).items()}


def _build_shards(
    batches: list[Batch], private: PrivateFolder, pool: Pool, lease: Lease, watcher: Watcher
) -> list[Receipt]:
    sizes = lease.folder.sizes()
    receipts = {}
    for batch in batches:
        if saved := private.read(f"{private.work}/remask-{batch.digest}.json", None):
            receipt = Receipt.from_json(*saved)
            if receipt.shard and sizes.get(receipt.shard.name) == receipt.shard.bytes:
                receipts[batch.digest] = receipt
    waiting = [batch for batch in batches if batch.digest not in receipts]
    watcher.stage("Encoding", sum(map(len, waiting)))
    for digest, receipt in pool.map(build_shard, waiting):
        lease.check()
        private.write(f"{private.work}/remask-{digest}.json", receipt.to_json())
        receipts[digest] = receipt
    return [receipts[batch.digest] for batch in batches]


def _replace_rows(
    table: pa.Table, receipts: list[Receipt], shard_count: int, dropped_keys: set[str]
) -> pa.Table:
    """The index with the receipts' pixel columns. Their tars are numbered from `shard_count`."""
    built = (receipt.rows for receipt in receipts if receipt.shard)
    parts = [set_column(rows, "shard", [index] * len(rows)) for index, rows in enumerate(built, shard_count)]
    candidates = pa.concat_tables([table.select(SCHEMA.names), *parts])
    newest_rows = {key: row for row, key in enumerate(candidates["key"].to_pylist())}
    table = table.filter(pa.array([key not in dropped_keys for key in table["key"].to_pylist()]))
    candidates = candidates.take(pa.array([newest_rows[key] for key in table["key"].to_pylist()], pa.int64()))
    for name in SCHEMA.names:
        if name not in IDENTITY_COLUMNS:
            table = set_column(table, name, candidates[name].combine_chunks())
    return table
