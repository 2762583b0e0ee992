"""What became of each file of a job: counted for the summary, and by name in the private folder."""

from __future__ import annotations

from collections import Counter

from shards.archive import MASK, Archive, Entry
from shards.indexing import Earlier, Joined
from shards.ingest.links import get_given_id
from shards.manifest import SPLITS
from shards.private import Catalogue, PrivateFolder, Source
from shards.sources.clip import Rejected, Skipped
from shards.summary import Summary


def account(out: str, archive: Archive, earlier: Earlier, joined: Joined, private: PrivateFolder) -> Summary:
    """Also marks the duplicates as rejected."""
    paths = {key: source.file for key, source in earlier.catalogue.sources.items()}
    paths |= {entry.key: entry.path for entry in archive}
    summary = Summary(out, private.path, clips=len(joined.table), conflicts=len(joined.conflicts))
    summary.replaced = len(joined.replaced_keys & earlier.clips.keys())
    splits = Counter(joined.table["split"].to_pylist())
    summary.splits = {split: splits[split] for split in SPLITS}
    for entry in archive:
        if twin := joined.twins.get(entry.key):
            entry.failure = Rejected("duplicate", f"the same pixels as {paths.get(twin, twin)}")
        elif not entry.failure and earlier.holds(entry):
            summary.already_stored += 1
        elif not entry.failure:
            summary.stored += 1
            summary.anonymous += entry.anonymous and not entry.facts.split
    for name, kind, counts in (
        ("skipped", Skipped, summary.skipped),
        ("rejected", Rejected, summary.rejected),
    ):
        rows = [(e.path, why.reason, why.detail) for e in archive if type(why := e.failure) is kind]
        counts.update(reason for _, reason, _ in rows)
        private.write_list(f"{name}.csv", ("file", "reason", "detail"), rows)
    conflicts = (
        (paths[key], column, value, paths.get(joined.twins[key], ""), kept)
        for key, column, value, kept in joined.conflicts
    )
    private.write_list("conflicts.csv", ("file", "column", "value", "kept_file", "kept_value"), conflicts)
    return summary


def next_catalogue(archive: Archive, earlier: Earlier, joined: Joined) -> Catalogue:
    previous = earlier.catalogue
    root = str(archive.root)
    sources = {key: source for key, source in previous.sources.items() if key not in joined.replaced_keys}
    for entry in archive:
        if not entry.failure or entry.key in joined.twins:
            sources[entry.key] = _source(entry, sources.get(entry.key), joined.twins.get(entry.key, ""), root)
    masks = {*previous.masks, *(entry.path for entry in archive if entry.failure is MASK)}
    # Earlier revisions still hold these clips, so their people keep their splits.
    replaced = {key: earlier.clips[key] for key in sorted(joined.replaced_keys) if key in earlier.clips}
    return Catalogue(sources, sorted(masks), {**previous.replaced, **replaced})


def _source(entry: Entry, before: Source | None, twin: str, root: str) -> Source:
    header = entry.header
    name = get_given_id(entry) or (before and before.patient_name) or header.patient
    mask_digest = entry.mask_digest or (before.mask_digest if before else "")
    patient = "" if entry.anonymous else entry.patient
    return Source(
        entry.path, header.digest, mask_digest, header.patient, header.study_uid, name, patient, twin, root
    )
