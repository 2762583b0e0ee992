"""Find the stored clips whose source file has been overwritten."""

from __future__ import annotations

import posixpath
from collections import Counter

from shards.archive import Entry
from shards.errors import UserError
from shards.labels.identifiers import is_usable_id, normalize_id
from shards.private import Source

MIN_REUSED_PATHS = 4


def find_replacements(
    entries: list[Entry], sources: dict[str, Source], root: str, cached_digests: dict[str, str]
) -> dict[str, Entry]:
    """Map the key of each overwritten file to the entry that is now at its path.

    Args:
        root: The archive's directory. Equal relative paths in two archives are different files.
        cached_digests: The digest that each path had when this directory was last read. It stands in for
            `Source.root`, which a format 1 catalogue lacks.
    """
    by_key = {entry.key: entry for entry in entries}
    missing = {key: source for key, source in sources.items() if key not in by_key}
    if not missing:
        return {}
    by_path = {entry.path: entry for entry in entries}
    by_absolute_path = {posixpath.join(root, entry.path): entry for entry in entries}
    # An archive that has moved is recognized by its unchanged files.
    totals = Counter(source.root for source in sources.values())
    unchanged = Counter(s.root for key, s in sources.items() if key in by_key and by_key[key].path == s.file)
    replacements = {}
    for key, source in missing.items():
        if source.root and (entry := by_absolute_path.get(posixpath.join(source.root, source.file))):
            replacements[key] = entry
        elif entry := by_path.get(source.file):
            has_moved = 2 * unchanged[source.root] > totals[source.root]
            is_same_archive = has_moved and (source.root or _has_same_patient(source, entry))
            if is_same_archive or (not source.root and cached_digests.get(source.file) == source.digest):
                replacements[key] = entry
    reused = sum(not _has_same_patient(sources[key], entry) for key, entry in replacements.items())
    if reused >= MIN_REUSED_PATHS and 2 * reused > len(entries):
        raise UserError(
            f"{reused:,} of the {len(entries):,} files in {root} have overwritten stored files, and do not "
            "have those files' patient IDs. To add them as new clips, rename the directory. To replace the "
            "old clips, shard into a new output directory."
        )
    return replacements


def _has_same_patient(source: Source, entry: Entry) -> bool:
    stored_ids = {normalize_id(t) for t in (source.patient_tag, source.patient_name) if is_usable_id(t)}
    return not stored_ids.isdisjoint(map(normalize_id, (entry.header.patient, entry.facts.patient)))
