"""Detect a group of linked clips that is too large to be one person's."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shards.ingest.links import Identifiers
from shards.labels.identifiers import normalize_id

# The maximum counts for one person: in general, and if the person would hold most of the data set's clips.
LIMITS = {"patient IDs": (20, 5), "patient names": (20, 4), "studies": (60, 10), "clips": (10_000, 500)}


def describe_excess(
    clips: Sequence[Identifiers],
    patient_names: Collection[str],
    total_clips: int,
    trusted_ids: Collection[str],
) -> str:
    """Return the count that exceeds its limit, such as `32 patient IDs`, or an empty string."""
    distinct = set(clips)
    patient_ids = {normalize_id(text) for clip in distinct for text in clip.patient_ids}
    studies = {clip.study_uid for clip in distinct} - {""}
    if trusted_ids and any(text in trusted_ids for text in (*patient_ids, *map(normalize_id, studies))):
        return ""
    counts = (len(patient_ids), len(patient_names), len(studies), len(clips))
    for (name, (limit, majority_limit)), count in zip(LIMITS.items(), counts, strict=True):
        if count > (majority_limit if 2 * len(clips) > total_clips else limit):
            return f"{count:,} {name}"
    return ""
