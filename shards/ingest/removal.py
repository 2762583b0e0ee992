"""The `remove` job: erase people from every revision of a data set.

The tombstones are written first, and every later step is derived from them. New tars and indexes get new
names, each manifest is then replaced atomically, and old files are deleted last. So a kill leaves every
revision readable, and a rerun finishes the job.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shards.errors import UserError
from shards.format.removal_log import Removal, make_tombstone, read_removals, write_removals
from shards.index import Index, index_bytes
from shards.indexing import Earlier
from shards.ingest.graph import group_nodes
from shards.ingest.links import LinkHasher
from shards.ingest.repack import CopyTask, apply_copies, copy_shards
from shards.ingest.revision import clean_directory, publish_table, write_revision
from shards.labels.values import listed
from shards.lease import Lease
from shards.location import Location
from shards.manifest import FORMAT, IndexFile, Manifest, Shard, read_manifest, revisions
from shards.options import Place
from shards.private import PrivateFolder


@dataclass
class RemovalSummary:
    data: str
    revision: int
    person_count: int  # not counting those who were removed before
    clip_count: int  # distinct clips, in any revision
    tombstones: set[str]  # of everyone who was named
    is_dry_run: bool = False

    def __str__(self) -> str:
        if not self.person_count:
            return f"These patients are already removed. {self.data} is at revision {self.revision}."
        counts = f"{self.person_count:,} patients and their {self.clip_count:,} clips"
        if self.is_dry_run:
            return f"Would remove {counts} from {self.data}. Nothing was changed."
        return f"Removed {counts} from every revision. {self.data} is at revision {self.revision}."


def remove(
    data: Place,
    patient: Sequence[str] | str,
    private: Place | None = None,
    *,
    dry_run: bool = False,
    before_removal: Callable[[set[str]], None] | None = None,
) -> RemovalSummary:
    """Erase the people with these IDs, and everything linked to them, from the data set `data`.

    Args:
        patient: IDs as a tag or a table spells them, or `patient` or `key` values of the index.
        private: The data set's private directory; `DATA.private` by default.
        dry_run: Only count.
        before_removal: Called with the people's tombstones while their rows still exist.
    """
    directory = Location(data)
    patient_ids = [patient] if isinstance(patient, str) else [str(text) for text in patient]
    if not patient_ids:
        raise UserError("--patient is empty. Give one or more patient IDs.")
    key_id = read_manifest(directory)[0].key_id
    private_directory = PrivateFolder(directory, private)
    private_directory.load_key(key_id)
    with Lease(directory) as lease:
        removals = read_removals(directory)
        added, summary = _plan_removals(directory, private_directory, patient_ids, removals)
        if before_removal:
            before_removal(summary.tombstones)
        if dry_run:
            return replace(summary, is_dry_run=True)
        removals += added
        if not all(removal.is_complete for removal in removals):
            lease.check()
            write_removals(directory, removals)
            summary.revision = _erase(directory, private_directory, removals, lease)
            write_removals(directory, [replace(removal, is_complete=True) for removal in removals])
    return summary


def _plan_removals(
    directory: Location, private: PrivateFolder, patient_ids: Sequence[str], removals: Sequence[Removal]
) -> tuple[list[Removal], RemovalSummary]:
    """Find the named people in the identity graph of all revisions. Writes nothing."""
    placeholder_ids = private.read_id_rules().placeholder_ids
    numbers = revisions(directory.sizes())
    clips: set[tuple[str, ...]] = set()  # each clip's links, starting with its key
    duplicates: set[tuple[str, ...]] = set()
    patients: set[str] = set()
    for number in numbers:
        earlier = Earlier.read(directory, private, number)
        clips.update((key, *clip.list_links(placeholder_ids)) for key, clip in earlier.clips.items())
        patients.update(clip.patient for clip in earlier.clips.values())
        duplicates.update(
            (key, source.patient or source.twin)
            for key, source in earlier.catalogue.sources.items()
            if source.twin
        )
    nodes = [*clips, *duplicates]
    hasher = LinkHasher(private, patients)
    queries = {text: {text.strip().casefold(), *hasher.hash_patient_id(text.strip())} for text in patient_ids}
    requested = set().union(*queries.values())
    all_groups = group_nodes([*nodes, *queries.values()])
    people = [
        {link for index in group if index < len(nodes) for link in nodes[index]}
        for group in all_groups
        if group[0] < len(nodes) <= group[-1]
    ]
    summary = RemovalSummary(str(directory), numbers[-1], 0, 0, set())
    requested_tombstones = set(map(make_tombstone, requested))
    for removal in removals:
        if not requested_tombstones.isdisjoint(removal.tombstones):
            summary.tombstones.update(removal.tombstones)
    logged_tombstones = set(summary.tombstones)
    keys = {clip[0] for clip in clips}
    added = []
    for links in people:
        # In a format 1 index without its catalogue, only the query has the ID's normalized form.
        links.update(*(query - {text.strip().casefold()} for text, query in queries.items() if query & links))
        tombstones = set(map(make_tombstone, links))
        summary.tombstones |= tombstones
        summary.person_count += 1
        summary.clip_count += len(keys & links)
        if not tombstones <= logged_tombstones:
            added.append((Removal(numbers[-1] + 1, sorted(tombstones), {}), links))
    if unknown := [
        t for t, links in queries.items() if summary.tombstones.isdisjoint(map(make_tombstone, links))
    ]:
        raise UserError(
            f"--patient: no clip of {directory} has the ID {listed(unknown)}, so nothing was removed. "
            f"Look the patient up in {private.path / 'sources.csv'}."
        )
    _count_clips(directory, {link: removal for removal, links in added for link in links})
    return [removal for removal, _ in added], summary


def _count_clips(directory: Location, removals_by_key: dict[str, Removal]) -> None:
    """Fill in `clip_counts`, which outlasts the rows and tells later which runs had read them."""
    for number in revisions(directory.sizes()):
        manifest, fingerprint = read_manifest(directory, number)
        rows = Index(directory / manifest.index.name).read(["key", "split"])
        for key, split in zip(rows["key"].to_pylist(), rows["split"].to_pylist(), strict=True):
            if removal := removals_by_key.get(key):
                for name in (fingerprint, *manifest.previous_fingerprints):
                    counts = removal.clip_counts.setdefault(name, {})
                    counts[split] = counts.get(split, 0) + 1


def _erase(directory: Location, private: PrivateFolder, removals: Sequence[Removal], lease: Lease) -> int:
    """Apply the tombstones to all revisions and to the private directory. Returns the newest revision."""
    tombstones = {tombstone for removal in removals for tombstone in removal.tombstones}
    revision = max(removal.revision for removal in removals)
    private.add_tombstones(tombstones)
    manifests = [read_manifest(directory, number) for number in revisions(directory.sizes())]
    # An earlier revision may list samples that the newest does not, so a copy keeps the samples of all.
    retained: dict[Shard, set[str]] = {}
    for manifest, _ in manifests:
        rows = _drop_removed(Index(directory / manifest.index.name).read(["key", "shard"]), tombstones)
        for key, number in zip(rows["key"].to_pylist(), rows["shard"].to_pylist(), strict=True):
            retained.setdefault(manifest.shards[number], set()).add(key)
    tasks = [
        CopyTask(shard, shard.split, keys) for shard, keys in retained.items() if len(keys) < shard.samples
    ]
    copies = copy_shards(directory, tasks, revision)
    for manifest, fingerprint in reversed(manifests):
        table = _drop_removed(Index(directory / manifest.index.name).read(), tombstones)
        table, shards = apply_copies(table, manifest.shards, copies)
        if shards != manifest.shards or len(table) != manifest.clips:
            write_revision(directory, *_rewrite_revision(manifest, fingerprint, table, shards), lease)
    if manifests[-1][0].revision < revision:
        earlier = Earlier.read(directory, private)
        publish_table(directory, earlier, earlier.table, lease)
    clean_directory(directory, lease)
    catalogue_ids = {manifest.catalogue_id or fingerprint for manifest, fingerprint in manifests}
    private.erase_sources(catalogue_ids, lambda key: make_tombstone(key) in tombstones)
    return max(revision, manifests[-1][0].revision)


def _drop_removed(table: pa.Table, tombstones: Collection[str]) -> pa.Table:
    is_retained = [make_tombstone(key) not in tombstones for key in table["key"].to_pylist()]
    return table.filter(pa.array(is_retained, pa.bool_()))


def _rewrite_revision(
    manifest: Manifest, fingerprint: str, table: pa.Table, shards: list[Shard]
) -> tuple[Manifest, bytes]:
    index = index_bytes(table)
    digest = hashlib.sha256(index).hexdigest()
    rewritten = replace(
        manifest,
        clips=len(table),
        index=IndexFile(f"index-{manifest.revision:05d}-{digest[:12]}.parquet", len(index), digest),
        shards=shards,
        format=FORMAT,
        catalogue_id=manifest.catalogue_id or fingerprint,
        previous_fingerprints=[*manifest.previous_fingerprints, fingerprint],
    )
    return rewritten, index
