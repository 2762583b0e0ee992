"""Recover the identity links that a format 1 index lacks, from the private directory's catalogue."""

from __future__ import annotations

import pyarrow as pa

from shards.ingest.graph import group_nodes
from shards.ingest.links import Identifiers, LinkHasher
from shards.ingest.plausibility import describe_excess
from shards.private import Catalogue, PrivateFolder


def recover_identity_hashes(table: pa.Table, catalogue: Catalogue, private: PrivateFolder) -> pa.Array:
    """Return the `identity_hashes` column, with each null filled if the catalogue has the clip."""
    rules = private.read_id_rules()
    hasher = LinkHasher(private)
    keys = list(catalogue.sources)
    sources = list(catalogue.sources.values())
    identifiers = [Identifiers.from_source(source, rules.placeholder_ids) for source in sources]
    nodes = (
        [key, source.twin or key, source.patient or key, *clip.list_plain_links()]
        for key, source, clip in zip(keys, sources, identifiers, strict=True)
    )
    links: dict[str, set[str]] = {}
    for group in group_nodes(nodes):
        is_plausible = not describe_excess([identifiers[i] for i in group], (), len(keys), rules.trusted_ids)
        for index in group:
            source = sources[index]
            if is_plausible:
                # A duplicate has no row, so the row that stands for it takes its links.
                row_links = links.setdefault(source.twin or keys[index], set())
                row_links.update(hasher.hash_identifiers(identifiers[index]), [source.patient])
            elif not source.twin:
                # A placeholder joins this group. Only the ID that the clip was stored under is reliable.
                own_ids = identifiers[index].patient_ids[:1] if source.patient else ()
                is_own = own_ids and source.patient in (hashes := hasher.hash_patient_id(own_ids[0]))
                links[keys[index]] = hashes if is_own else set()
    columns = (table[name].to_pylist() for name in ("key", "patient", "identity_hashes"))
    values = [
        " ".join(sorted(links[key] - {patient, ""})) if stored is None and key in links else stored
        for key, patient, stored in zip(*columns, strict=True)
    ]
    return pa.array(values, pa.string())
