"""Join the earlier index and the new shards into the next revision, with one row for each distinct clip."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from shards.archive import Entry
from shards.index import SCHEMA, Index, add_missing_columns, index_bytes, set_column
from shards.ingest.links import get_pixel_links
from shards.ingest.migration import recover_identity_hashes
from shards.labels.values import same, typed
from shards.location import Location
from shards.manifest import IndexFile, Manifest, Shard, read_manifest, revisions
from shards.private import Catalogue, PrivateFolder

if TYPE_CHECKING:
    from shards.writer import Receipt

Labels = dict[str, dict[str, str | None]]  # column -> key -> value


class Stored(NamedTuple):
    """A stored clip's values in the index columns of these names."""

    patient: str
    study: str
    split: str
    anonymous: bool
    identity_hashes: str | None
    pixel_hash: str
    content_hash: str | None
    region_hash: str | None

    @property
    def pixel_hashes(self) -> tuple[str | None, ...]:
        return self.pixel_hash, self.content_hash, self.region_hash

    def list_id_links(self) -> list[str]:
        return [self.patient, *(self.identity_hashes or "").split()]

    def list_links(self, placeholder_ids: Collection[str]) -> list[str]:
        return self.list_id_links() + get_pixel_links(self.pixel_hashes, placeholder_ids)


@dataclass
class Earlier:
    """The data set as this job found it, with the index in the current format."""

    manifest: Manifest | None = None
    catalogue_id: str = ""
    table: pa.Table = field(default_factory=SCHEMA.empty_table)
    clips: dict[str, Stored] = field(default_factory=dict)  # by key
    catalogue: Catalogue = field(default_factory=lambda: Catalogue({}, [], {}))
    overwritten_keys: Collection[str] = ()

    @classmethod
    def read(
        cls, out: Location, private: PrivateFolder | None = None, revision: int | None = None
    ) -> Earlier:
        """Read the newest revision, or the numbered one. `private` must have its key loaded."""
        if not revisions(out.sizes()):
            return cls()
        manifest, fingerprint = read_manifest(out, revision)
        earlier = cls(manifest, manifest.catalogue_id or fingerprint)
        table = add_missing_columns(Index(out / manifest.index.name).read())
        if private:
            earlier.catalogue = private.catalogue(earlier.catalogue_id)
            if table["identity_hashes"].null_count:
                hashes = recover_identity_hashes(table, earlier.catalogue, private)
                table = set_column(table, "identity_hashes", hashes)
        fields = (table[name].to_pylist() for name in Stored._fields)
        earlier.clips = dict(zip(table["key"].to_pylist(), map(Stored, *fields), strict=True))
        earlier.table = table
        return earlier

    @property
    def revision(self) -> int:
        return self.manifest.revision if self.manifest else 0

    def holds(self, entry: Entry) -> bool:
        """Whether there is nothing to encode. Masks lie in the tars, so a new one needs a new sample."""
        source = self.catalogue.sources.get(entry.key)
        has_twin = (
            source is not None and source.twin in self.clips and source.twin not in self.overwritten_keys
        )
        is_stored = entry.key in self.clips or has_twin
        return is_stored and entry.mask_digest in ("", source.mask_digest if source else None)


def gather_labels(entries: list[Entry], earlier: Earlier) -> tuple[Labels, int]:
    """A file keeps its labels until a row gives it others. Also returns how many stored values change."""
    keys = earlier.table["key"].to_pylist()
    labels: Labels = {
        name: dict(zip(keys, earlier.table[name].cast(pa.string()).to_pylist(), strict=True))
        for name in (earlier.manifest.labels if earlier.manifest else ())
    }
    spellings = {name.casefold(): name for name in labels}
    change_count = 0
    for entry in entries:
        for name, value in entry.facts.labels.items():
            column = labels.setdefault(spellings.setdefault(name.casefold(), name), {})
            previous = column.get(entry.key)
            change_count += previous not in (None, value) and not same(previous, value)
            column[entry.key] = value
    return labels, change_count


class Joined(NamedTuple):
    table: pa.Table  # a row's `split` is final, and may differ from its shard's until repacking
    shards: list[Shard]
    twins: dict[str, str]  # a duplicate's key -> the key that is kept
    conflicts: list[tuple[str, str, object, object]]  # a duplicate's key, a column, its value, the one kept
    replaced_keys: set[str]  # of overwritten files


def join(
    earlier: Earlier,
    receipts: Iterable[Receipt],
    entries: list[Entry],
    labels: Labels,
    merged_patients: Mapping[str, str],
    replacements: Mapping[str, Entry],
) -> Joined:
    """Build the next index.

    Args:
        entries: The archive's files, without those of removed patients.
        merged_patients: The new `patient` of each stored key that has been linked to another.
        replacements: The entry that has overwritten each stored key's file.
    """
    shards = list(earlier.manifest.shards) if earlier.manifest else []
    parts = [earlier.table.select(SCHEMA.names)]
    for receipt in receipts:
        if receipt.shard:
            parts.append(set_column(receipt.rows, "shard", [len(shards)] * len(receipt.rows)))
            shards.append(receipt.shard)
    by_key = {entry.key: entry for entry in entries}
    table = pa.concat_tables(parts)
    replaced_keys = _resolve_replacements(table, replacements, labels)
    is_retained = [
        key not in replaced_keys and (key in by_key or key in earlier.clips)
        for key in table["key"].to_pylist()
    ]
    table, twins = _distinct(table.filter(pa.array(is_retained, pa.bool_())), earlier, by_key)
    table = _fill_identity(table, earlier, by_key, merged_patients)
    keys = table["key"].to_pylist()
    conflicts: list[tuple[str, str, object, object]] = []
    for name, column in labels.items():
        for duplicate, kept in sorted(twins.items()):
            if column.get(kept) is None:
                column[kept] = column.get(duplicate)
            elif column.get(duplicate) is not None and not same(column[duplicate], column[kept]):
                conflicts.append((duplicate, name, column[duplicate], column[kept]))
        table = table.append_column(name, typed(name, [column.get(key) for key in keys]))
    return Joined(table.combine_chunks(), shards, twins, conflicts, replaced_keys)


def next_revision(
    table: pa.Table,
    shards: list[Shard],
    revision: int,
    size: int,
    codec: str,
    key_id: str,
    catalogue_id: str = "",
) -> tuple[Manifest, bytes]:
    """A manifest, and the index that it names."""
    data = index_bytes(table)
    index = IndexFile(f"index-{revision:05d}.parquet", len(data), hashlib.sha256(data).hexdigest())
    labels = table.column_names[len(SCHEMA) :]
    return Manifest(
        revision, size, codec, key_id, len(table), labels, index, shards, catalogue_id=catalogue_id
    ), data


def _resolve_replacements(table: pa.Table, replacements: Mapping[str, Entry], labels: Labels) -> set[str]:
    """Return the keys to drop. A file whose pixels are unchanged keeps its labels and its masks."""
    if not replacements:
        return set()
    keys, hashes, mask_counts = (table[name].to_pylist() for name in ("key", "pixel_hash", "mask_frames"))
    rows = {key: row for row, key in enumerate(keys)}
    replaced_keys = set()
    for key, entry in replacements.items():
        if entry.failure:
            continue
        old_row = rows.get(key)
        new_row = rows.get(entry.key)
        if old_row is not None and new_row is not None and hashes[old_row] == hashes[new_row]:
            for column in labels.values():
                column[key] = column.setdefault(entry.key, column.get(key))
            if mask_counts[old_row] and not mask_counts[new_row]:
                continue
        replaced_keys.add(key)
    return replaced_keys


def _fill_identity(
    table: pa.Table, earlier: Earlier, entries: dict[str, Entry], merged_patients: Mapping[str, str]
) -> pa.Table:
    keys = table["key"].to_pylist()
    columns = {
        name: table[name].to_pylist() for name in ("patient", "study", "split", "anonymous", "scanner")
    }
    hashes: list[str | None] = []
    for row, key in enumerate(keys):
        entry = entries.get(key)
        stored = earlier.clips.get(key)
        if entry:
            for name, values in columns.items():
                values[row] = entry.header.scanner if name == "scanner" else getattr(entry, name)
        elif key in merged_patients:
            columns["patient"][row] = merged_patients[key]
            columns["anonymous"][row] = False
        if stored and not entry and key not in merged_patients:
            hashes.append(stored.identity_hashes)
        else:
            links = {*(entry.links if entry else ()), *(stored.list_id_links() if stored else ())}
            hashes.append(" ".join(sorted(links - {columns["patient"][row]})))
    # A duplicate or rejected file has no row, but its links must outlast this job.
    if unlisted := entries.keys() - set(keys):
        known = {*columns["patient"], *(link for text in set(hashes) if text for link in text.split())}
        rows = {patient: row for row, patient in enumerate(columns["patient"])}
        for entry in map(entries.__getitem__, unlisted):
            if (links := set(entry.links) - known) and entry.patient in rows:
                row = rows[entry.patient]
                hashes[row] = " ".join(sorted(links.union((hashes[row] or "").split())))
    for name, values in (columns | {"identity_hashes": hashes}).items():
        table = set_column(table, name, values)
    return table


def _distinct(
    table: pa.Table, earlier: Earlier, entries: dict[str, Entry]
) -> tuple[pa.Table, dict[str, str]]:
    keys, hashes, masks = (table[name].to_pylist() for name in ("key", "pixel_hash", "mask_frames"))
    newest = {key: row for row, key in enumerate(keys)}  # a clip with a new mask replaces itself

    def rank(key: str) -> tuple[bool, bool, bool, str]:
        is_new = key not in earlier.clips
        return is_new, is_new and not entries[key].has_patient_id, not masks[newest[key]], key

    kept: dict[str, str] = {}
    twins = {}
    for key in sorted(newest, key=rank):
        if kept.setdefault(hashes[newest[key]], key) != key and key in entries:
            twins[key] = kept[hashes[newest[key]]]
    for key, source in earlier.catalogue.sources.items():
        if key in entries and key not in newest and source.twin in newest:
            twins[key] = twins.get(source.twin, source.twin)
    return table.take(pa.array(sorted(newest[key] for key in kept.values()), pa.int64())), twins
