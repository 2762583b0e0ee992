"""The `shard` job: list, read headers, match labels, plan, build shards, index, publish.

Whatever can be wrong with the input is found before the first write. From then on each step leaves a
whole file or none, and the manifest comes last, so the same call finishes a job killed at any point.
"""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from shards.accounting import account, next_catalogue
from shards.archive import Archive
from shards.errors import UserError
from shards.format.removal_log import check_removals_complete, read_removals
from shards.identity import REMOVED, IdentityResolver, name_clips
from shards.index import PIXEL_COLUMNS
from shards.indexing import Earlier, Joined, gather_labels, join, next_revision
from shards.ingest.links import Identifiers
from shards.ingest.repack import repack
from shards.ingest.replacement import find_replacements
from shards.ingest.revision import clean_directory, write_revision
from shards.ingest.splits import draw_balanced_key
from shards.labels.labelling import Labelling
from shards.labels.values import typed
from shards.lease import LEASE_FILE, Lease
from shards.location import PARTIAL, Location
from shards.manifest import SUPERSEDED, UNFINISHED, read_manifest, revisions
from shards.options import Options, Place
from shards.plan import Batch, cut, order_for
from shards.private import PrivateFolder
from shards.sources.clip import Skipped
from shards.summary import Summary, Watcher, by_reason
from shards.survey import read_headers, read_masks
from shards.workers import FILE_SECONDS, Pool
from shards.writer import Receipt, build_shard


def shard(
    src: Place,
    out: Place,
    labels: Place | None = None,
    columns: Sequence[str] | str = (),
    size: int | None = None,
    codec: str | None = None,
    workers: int | None = None,
    private: Place | None = None,
    *,
    ray: str | None = None,
    splits: Sequence[float] | str = (70, 15, 15),
    timeout: float = FILE_SECONDS,
    blank_masks: str | None = None,
    placeholder_ids: Sequence[str] | str = (),
    trusted_ids: Sequence[str] | str = (),
    splits_from: Place | None = None,
    watcher: Watcher | None = None,
) -> Summary:
    """Store the echo files under `src` as de-identified shards in `out`, or add the new ones to it.

    The arguments are those of `echo-pretrain shard`. `size` and `codec` default to those of the data
    set in `out`, and to 256 and "jpeg" for a new one.
    """
    started = time.monotonic()
    options = Options.checked(
        labels,
        columns,
        size,
        codec,
        workers,
        ray,
        splits,
        timeout,
        blank_masks,
        placeholder_ids,
        trusted_ids,
        splits_from,
    )
    folder = Location(out)
    job = _Job(Location(src), folder, PrivateFolder(folder, private), options, watcher or Watcher())
    with closing(options.pool(job.watcher)) as pool:
        job.survey(pool)
        with Lease(folder) as lease:
            job.begin()
            joined = job.build(pool, lease)
            summary = job.publish(joined, lease)
    summary.seconds = time.monotonic() - started
    is_all_removed = summary.clips and summary.skipped[REMOVED.reason]
    if not (summary.stored or summary.already_stored or summary.rejected["duplicate"] or is_all_removed):
        raise UserError("\n".join(["No file could be stored.", *summary.failures()]))
    return summary


class _Job:
    def __init__(
        self, src: Location, out: Location, private: PrivateFolder, options: Options, watcher: Watcher
    ) -> None:
        self.out, self.private, self.options, self.watcher = out, private, options, watcher
        _check_destination(src, out)
        check_removals_complete(out)
        manifest = read_manifest(out)[0] if revisions(out.sizes()) else None
        self.size, self.codec = options.format(manifest)
        private.load_key(manifest.key_id if manifest else None)
        self.earlier = Earlier.read(out, private)
        self.rules = private.read_id_rules().extend(options.placeholder_ids, options.trusted_ids)
        self.inherited_splits = self._read_inherited_splits()
        self.archive = Archive(src, leave_out=(out, private.place))
        self.labelling = Labelling(
            self.archive, options, self.earlier.catalogue.masks, self.rules.placeholder_ids
        )

    def survey(self, pool: Pool) -> None:
        archive = self.archive
        cached_digests = self.private.recall_headers(archive)
        unread = [entry for entry in archive.sound() if not entry.header.format]
        self.watcher.stage("Reading headers", len(unread))
        read_headers(archive.root, unread, pool)
        if all(isinstance(entry.failure, Skipped) for entry in archive):
            reasons = Counter(entry.failure.reason for entry in archive if entry.failure)
            raise UserError(
                f"There are no echo files in {archive.root} ({by_reason(reasons)}). Give a folder of "
                "ultrasound DICOM, video, image, NIfTI or MetaImage files, unpacked."
            )
        for note in self.labelling.attach():
            self.watcher.note(note)
        if masked := [entry for entry in archive.sound() if entry.facts.mask]:
            self.watcher.stage("Reading masks", len(masked))
            read_masks(masked, pool)
        self.entries = archive.sound()
        self._identify(cached_digests)

    def begin(self) -> None:
        if max(revisions(self.out.sizes()), default=0) != self.earlier.revision:
            raise UserError(f"Another job has just added to {self.out}. Run this command again.")
        check_removals_complete(self.out)
        self.private.save_key()
        self.private.save_id_rules(self.rules)
        self.private.save_headers(self.archive)
        self.private.write_list("unmatched.csv", ("problem", "what"), self.labelling.unmatched)
        (self.out / UNFINISHED).write(b'{"remedy": "Run the same shard command again."}\n')

    def build(self, pool: Pool, lease: Lease) -> Joined:
        batches = self._plan()
        sizes, receipts = self.out.sizes(), {}
        for digest in batches:
            if saved := self.private.read(self._work(digest), None):
                receipt = Receipt.from_json(*saved)
                if not (shard := receipt.shard):
                    continue
                if sizes.get(shard.name) == shard.bytes:
                    receipts[digest] = receipt
                elif sizes.get(shard.name + SUPERSEDED) == shard.bytes:
                    (self.out / (shard.name + SUPERSEDED)).rename(self.out / shard.name)
                    receipts[digest] = receipt
        self.private.forget_work(but=map(self._work, ["plan", *receipts]))
        waiting = [batch for digest, batch in batches.items() if digest not in receipts]
        if receipts:
            self.watcher.note(f"Resuming: {len(receipts):,} of {len(batches):,} shards are done.")
        self.watcher.stage("Encoding", sum(map(len, waiting)))
        for digest, receipt in pool.map(build_shard, waiting):
            lease.check()
            self.private.write(self._work(digest), receipt.to_json())
            receipts[digest] = receipt
        failures = {key: why for receipt in receipts.values() for key, why in receipt.failures.items()}
        for entry in self.entries:
            entry.failure = entry.failure or failures.get(entry.key)
        return self._join([receipts[digest] for digest in batches])

    def publish(self, joined: Joined, lease: Lease) -> Summary:
        manifest = self.earlier.manifest
        catalogue_id = self.earlier.catalogue_id
        revision = self.earlier.revision + 1
        table, shards = repack(self.out, joined.table, joined.shards, revision)
        index = None
        if len(table) and not table.equals(self.earlier.table):
            manifest, index = next_revision(
                table, shards, revision, self.size, self.codec, self.private.key_id
            )
            catalogue_id = hashlib.sha256(manifest.to_bytes()).hexdigest()
        summary = account(str(self.out), self.archive, self.earlier, joined, self.private)
        summary.changed_labels = self.changed_label_count
        lease.check()
        self.private.add_tombstones(self.identity.tombstones)
        if manifest:
            self.private.save_catalogue(catalogue_id, next_catalogue(self.archive, self.earlier, joined))
            if index:
                write_revision(self.out, manifest, index, lease)
            summary.revision, summary.bytes = manifest.revision, sum(shard.bytes for shard in manifest.shards)
        clean_directory(self.out, lease)
        self.private.forget_work()
        (self.out / UNFINISHED).remove()
        return summary

    def _read_inherited_splits(self) -> dict[str, str]:
        """Map each link of the `--splits-from` data set to its split. A person in two splits gets train."""
        source = self.options.splits_from
        if source is None:
            return {}
        if read_manifest(source)[0].key_id != self.private.key_id:
            raise UserError(
                f"--splits-from: {source} was made with another key. Give --private its private directory."
            )
        splits: dict[str, str] = {}
        for key, clip in Earlier.read(source, self.private).clips.items():
            for link in (key, *clip.list_links(self.rules.placeholder_ids)):
                splits[link] = clip.split if splits.get(link, clip.split) == clip.split else "train"
        return splits

    def _identify(self, cached_digests: dict[str, str]) -> None:
        entries = self.entries
        earlier = self.earlier
        identifiers = [Identifiers.from_entry(entry, self.rules.placeholder_ids) for entry in entries]
        if not self.private.is_key_saved and not any(entry.facts.split for entry in entries):
            draw_balanced_key(set(identifiers), self.options.shares, self.private)
        name_clips(entries, earlier, self.private)
        replacements = find_replacements(
            entries, earlier.catalogue.sources, str(self.archive.root), cached_digests
        )
        earlier.overwritten_keys = replacements.keys()
        tombstones = self.private.read_tombstones()
        tombstones.update(*(removal.tombstones for removal in read_removals(self.out)))
        self.identity = IdentityResolver(
            entries,
            identifiers,
            earlier,
            self.private,
            self.rules,
            self.options.shares,
            replacements,
            self.inherited_splits,
            tombstones,
        )
        self.identity.resolve()
        self.labels, self.changed_label_count = gather_labels(entries, earlier)
        for name, column in self.labels.items():
            typed(name, list(column.values()))  # old and new values must make one column

    def _work(self, name: str) -> str:
        return f"{self.private.work}/{name}.json"

    def _plan(self) -> dict[str, Batch]:
        new = [entry for entry in self.entries if not entry.failure and not self.earlier.holds(entry)]
        root = self.archive.root
        (saved, *_) = self.private.read(self._work("plan"), [{}])
        batches = [
            Batch(root, self.out / name, group[0].split, self.size, self.codec, list(map(order_for, group)))
            for name, group in cut(new, self.size, self.earlier.revision + 1, saved).items()
        ]
        shards = {batch.target.name: [order.tag for order in batch.orders] for batch in batches}
        self.private.write(self._work("plan"), [shards])
        return {batch.digest: batch for batch in batches}

    def _join(self, receipts: list[Receipt]) -> Joined:
        """Equal pixels are known only now, so a new clip's patient and split can still change."""
        pixel_hashes: dict[str, tuple[str | None, ...]] = {}
        for receipt in receipts:
            hashes = zip(*(receipt.rows[name].to_pylist() for name in PIXEL_COLUMNS), strict=True)
            pixel_hashes.update(zip(receipt.rows["key"].to_pylist(), hashes, strict=True))
        identity = self.identity
        try:
            identity.add_pixel_links(pixel_hashes)
            entries = [entry for entry in self.entries if entry.failure is not REMOVED]
            return join(
                self.earlier, receipts, entries, self.labels, identity.merged_patients, identity.replacements
            )
        except UserError:
            # Keep the encoded shards for the corrected command, under names that `*.tar` does not match.
            for name in (receipt.shard.name for receipt in receipts if receipt.shard):
                (self.out / name).rename(self.out / (name + SUPERSEDED))
            raise


def _check_destination(src: Location, out: Location) -> None:
    if out.is_local and out.fs.isfile(out.path):
        raise UserError(f"{out} is a file. Name a new or empty folder for the data set.")
    names = [
        name
        for name in out.sizes()
        if not (LEASE_FILE.fullmatch(name) or name.endswith(PARTIAL) or name in (out.name, "lost+found"))
    ]
    if src.url == out.url or (names and UNFINISHED not in names and not revisions(names)):
        raise UserError(f"{out} holds something other than a data set. Name a new or empty folder.")
