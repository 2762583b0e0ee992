"""Extract a clip's identifiers, and hash them into the links of the identity graph."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from shards.archive import Entry
from shards.labels.identifiers import is_usable_id, is_usable_table_id, normalize_id
from shards.private import PrivateFolder, Source

UID = re.compile(r"\d+(\.\d+){4,}")
MAX_PADDED_DIGITS = 20


class Identifiers(NamedTuple):
    """A clip's usable identifiers, as its sources spell them."""

    given_ids: tuple[str, ...]  # from the label table or a public layout, the main one first
    tag_id: str
    study_uid: str

    @property
    def patient_ids(self) -> tuple[str, ...]:
        return (*self.given_ids, self.tag_id) if self.tag_id else self.given_ids

    @classmethod
    def from_entry(cls, entry: Entry, placeholder_ids: Collection[str]) -> Identifiers:
        facts = entry.facts
        # Other study codes, such as `1`, may be unique only within a patient.
        study_uid = entry.header.study_uid or (facts.study if UID.fullmatch(facts.study) else "")
        given_ids = (get_given_id(entry), *facts.other_ids)
        return cls._from_text(given_ids, entry.header.patient, study_uid, placeholder_ids)

    @classmethod
    def from_source(cls, source: Source, placeholder_ids: Collection[str]) -> Identifiers:
        given_id = source.patient_name if source.patient_name != source.patient_tag else ""
        return cls._from_text((given_id,), source.patient_tag, source.study_uid, placeholder_ids)

    @classmethod
    def _from_text(
        cls, given_ids: tuple[str, ...], tag_id: str, study_uid: str, placeholder_ids: Collection[str]
    ) -> Identifiers:
        return cls(
            tuple(text for text in given_ids if text and is_usable_table_id(text, placeholder_ids)),
            tag_id if is_usable_id(tag_id, placeholder_ids) else "",
            study_uid if is_usable_id(study_uid, placeholder_ids) else "",
        )

    def list_plain_links(self) -> list[str]:
        """Return unhashed links, for a graph that is built without the key."""
        links = [f"patient {normalize_id(text)}" for text in self.patient_ids]
        return [*links, f"study {self.study_uid}"] if self.study_uid else links


def get_given_id(entry: Entry) -> str:
    """Return the table's or layout's patient ID, in the tag's spelling if it is the same ID."""
    given_id = entry.facts.patient
    tag_id = entry.header.patient
    if not given_id or not is_usable_table_id(given_id):
        return ""
    return tag_id if is_usable_id(tag_id) and normalize_id(given_id) == normalize_id(tag_id) else given_id


class LinkHasher:
    """Turns identifiers into keyed hashes.

    Args:
        unlinked_patients: Stored `patient` hashes whose IDs are not known, as in a format 1 data set without
            its catalogue. Numeric IDs are tried against them with each amount of zero padding.
    """

    def __init__(self, private: PrivateFolder, unlinked_patients: Collection[str] = ()) -> None:
        self._private = private
        self._unlinked_patients = unlinked_patients
        self._cache: dict[Identifiers, tuple[str, ...]] = {}

    def hash_identifiers(self, identifiers: Identifiers) -> tuple[str, ...]:
        if identifiers not in self._cache:
            links = {link for text in set(identifiers.patient_ids) for link in self.hash_patient_id(text)}
            if identifiers.study_uid:
                links.add(self.hash_study_uid(identifiers.study_uid))
            self._cache[identifiers] = tuple(sorted(links))
        return self._cache[identifiers]

    def hash_patient_id(self, text: str) -> set[str]:
        """Hash the normalized ID, and also its spelling, from which the `patient` column is derived."""
        normalized = normalize_id(text)
        links = {self._private.hash("patient", spelling) for spelling in {normalized, text.casefold()}}
        if self._unlinked_patients and normalized.isdecimal():
            spellings = [f"{normalized}.0", *map(normalized.zfill, range(len(normalized), MAX_PADDED_DIGITS))]
            candidates = (self._private.hash("patient", spelling) for spelling in spellings)
            links.update(link for link in candidates if link in self._unlinked_patients)
        return links

    def hash_study_uid(self, uid: str) -> str:
        return self._private.hash("study uid", uid)


def get_pixel_links(hashes: tuple[str | None, ...], placeholder_ids: Collection[str]) -> list[str]:
    """Return a clip's `PIXEL_COLUMNS` values, or none if its `pixel_hash` is listed as a placeholder."""
    if placeholder_ids and normalize_id(hashes[0] or "") in placeholder_ids:
        return []
    return [link for link in hashes if link]
