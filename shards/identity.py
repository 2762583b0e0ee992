"""Give each clip its key, patient, study and split.

Clips that share a patient ID, a study UID or their pixels, directly or through other clips, are one person.
A person has one split, and a stored clip never changes split.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shards.archive import Entry
from shards.errors import UserError
from shards.format.removal_log import make_tombstone
from shards.indexing import Earlier, Stored
from shards.ingest.graph import find_components, find_link_path, group_nodes
from shards.ingest.links import Identifiers, LinkHasher, get_pixel_links
from shards.ingest.plausibility import describe_excess
from shards.ingest.splits import choose_split, get_split_id
from shards.manifest import SPLITS
from shards.private import IdRules, PrivateFolder
from shards.sources.clip import Skipped

REMOVED = Skipped("removed patient")
FALSE_LINK_REMEDY = "If a link is false, correct it or list its value in --placeholder-ids."

PixelHashes = Mapping[str, tuple[str | None, ...]]  # key -> its `PIXEL_COLUMNS`


def name_clips(entries: list[Entry], earlier: Earlier, private: PrivateFolder) -> None:
    """A file that has only moved keeps its key."""
    sources = earlier.catalogue.sources
    known = {(source.file, source.digest): key for key, source in sources.items()}
    for entry in entries:
        entry.key = next((known.pop(name) for name in _as_recorded(entry) if name in known), "")
    gone: dict[str, list[str]] = {}
    for (_, digest), key in known.items():
        gone.setdefault(digest, []).append(key)
    for entry in entries:
        if not entry.key:
            entry.key = next(
                (gone[digest].pop() for _, digest in _as_recorded(entry) if gone.get(digest)), ""
            )
    taken = {entry.key for entry in entries}
    for entry in entries:
        name = f"{entry.path}\0{entry.header.digest}"
        while not entry.key:
            name = private.hash("clip", name)
            entry.key = "" if name in taken else name  # a copy may stand where a moved file once stood


def _as_recorded(entry: Entry) -> list[tuple[str, str]]:
    """A catalogue from version 0.2 has only the first part of each digest."""
    return [(entry.path, digest) for digest in (entry.header.digest, entry.header.digest.partition("+")[0])]


def study_name(entry: Entry) -> str:
    return entry.header.study_uid or entry.facts.study or entry.header.accession


class _Node(NamedTuple):
    """A stored clip, or a file of the archive. A file that is already stored has one node of each kind."""

    key: str
    links: list[str]
    identifiers: Identifiers | None  # None for a stored clip whose file is in the archive, or unknown
    stored: Stored | None = None
    entry: Entry | None = None


@dataclass
class IdentityResolver:
    """Builds the identity graph, and sets each entry's patient, study and split.

    Attributes:
        identifiers: One for each entry.
        ratio: Of people in train, val and test.
        replacements: The entry that has overwritten each stored key's file.
        inherited_splits: Link -> split, from the data set that `--splits-from` names.
        tombstones: Of removed people. `resolve` adds those of the files that it links to them.
    """

    entries: list[Entry]
    identifiers: list[Identifiers]
    earlier: Earlier
    private: PrivateFolder
    rules: IdRules
    ratio: Sequence[float]
    replacements: Mapping[str, Entry]
    inherited_splits: Mapping[str, str]
    tombstones: set[str]

    def __post_init__(self) -> None:
        self._stored = {key: Stored(*fields) for key, fields in self.earlier.catalogue.replaced.items()}
        self._stored |= self.earlier.clips
        unlinked = {clip.patient for clip in self._stored.values() if clip.identity_hashes is None}
        self._hasher = LinkHasher(self.private, unlinked)
        self._has_given_splits = any(entry.facts.split for entry in self.entries)
        self._pixel_hashes: PixelHashes = {}
        self.merged_patients: dict[str, str] = {}  # stored key -> its new `patient`
        for entry, identifiers in zip(self.entries, self.identifiers, strict=True):
            entry.links = self._hasher.hash_identifiers(identifiers)
            entry.has_patient_id = bool(identifiers.patient_ids)

    def resolve(self) -> None:
        """Raise `UserError` if the links contradict a split, or join implausibly many clips."""
        nodes = self._build_nodes()
        self.merged_patients = {}
        clip_count = sum(node.identifiers is not None for node in nodes)
        for group in group_nodes(node.links for node in nodes):
            person = [nodes[index] for index in group]
            entries = [node.entry for node in person if node.entry]
            if not entries:
                continue
            self._check_plausible(person, entries, clip_count)
            if not (self.tombstones and self._exclude_if_removed(person, entries)):
                self._assign(person, entries)

    def add_pixel_links(self, pixel_hashes: PixelHashes) -> None:
        """Resolve again with the hashes of newly encoded clips, unless they add no link."""
        self._pixel_hashes = pixel_hashes
        links = [link for hashes in pixel_hashes.values() for link in hashes if link]
        distinct = set(links)
        if (
            len(distinct) < len(links)
            or any(not distinct.isdisjoint(clip.pixel_hashes) for clip in self._stored.values())
            or not distinct.isdisjoint(self.inherited_splits)
            or (self.tombstones and not self.tombstones.isdisjoint(map(make_tombstone, distinct)))
        ):
            self.resolve()

    def _build_nodes(self) -> list[_Node]:
        placeholder_ids = self.rules.placeholder_ids
        sources = self.earlier.catalogue.sources
        present = {entry.key for entry in self.entries}
        nodes = []
        for key, clip in self._stored.items():
            source = None if key in present else sources.get(key)
            identifiers = Identifiers.from_source(source, placeholder_ids) if source else None
            nodes.append(_Node(key, [key, *clip.list_links(placeholder_ids)], identifiers, stored=clip))
        replaced_keys = {entry.key: key for key, entry in self.replacements.items()}
        for entry, identifiers in zip(self.entries, self.identifiers, strict=True):
            links = [entry.key, *entry.links]
            source = sources.get(entry.key)
            if entry.key in self._pixel_hashes:
                links += get_pixel_links(self._pixel_hashes[entry.key], placeholder_ids)
            elif source and source.twin in self._stored:
                links += get_pixel_links(self._stored[source.twin].pixel_hashes, placeholder_ids)
            if not entry.has_patient_id and entry.key in replaced_keys:
                links.append(replaced_keys[entry.key])
            nodes.append(_Node(entry.key, links, identifiers, entry=entry))
        return nodes

    def _check_plausible(self, person: list[_Node], entries: list[Entry], clip_count: int) -> None:
        clips = [node.identifiers for node in person if node.identifiers is not None]
        # PatientName is the first of a header's identifiers.
        names = {name.casefold() for e in entries for name in e.header.identifiers[:1] if "^" in name}
        if not (excess := describe_excess(clips, names, clip_count, self.rules.trusted_ids)):
            return
        # The likeliest cause is the link that most distinct sets of identifiers share.
        descriptions = self._describe_links(person)
        pairs = dict.fromkeys((link, node.identifiers) for node in person for link in node.links)
        counts = Counter(link for link, _ in pairs if link in descriptions)
        cause = descriptions[counts.most_common(1)[0][0]] if counts else "an overwritten file"
        raise UserError(
            f"{len(clips):,} clips with {excess} would be one person, linked mainly by {cause} "
            f"(as in {entries[0].path}). If that value identifies nobody, list it in --placeholder-ids. "
            "If this is one person, list one of their IDs in --trusted-ids."
        )

    def _exclude_if_removed(self, person: list[_Node], entries: list[Entry]) -> bool:
        tombstones = {make_tombstone(link) for node in person for link in node.links}
        if self.tombstones.isdisjoint(tombstones):
            return False
        for node in person:
            if node.stored and node.key in self.earlier.clips:
                raise UserError(
                    f"{entries[0].path} is linked to a removed patient, and also to the stored clip "
                    f"{node.key}. If they are one person, run `echo-pretrain remove` on this data set with "
                    f"--patient {node.stored.patient}. Otherwise take that file out of the archive."
                )
        self.tombstones |= tombstones
        for entry in entries:
            entry.failure = REMOVED
        return True

    def _assign(self, person: list[_Node], entries: list[Entry]) -> None:
        stored = {node.key: node.stored for node in person if node.stored}
        identifiers = {node.identifiers for node in person if node.entry and node.identifiers is not None}
        is_joined = self._check_stored_splits(person)
        split = self._choose_split(person, identifiers)
        patient, is_anonymous = self._choose_patient(stored.values(), identifiers, entries, split)
        # Only a new link or a first ID changes a stored hash, and only within one split.
        is_named_now = not is_anonymous and all(clip.anonymous for clip in stored.values())
        if not is_anonymous and (is_joined or is_named_now):
            self.merged_patients |= {key: patient for key, clip in stored.items() if clip.split == split}
        for entry in entries:
            clip = self.earlier.clips.get(entry.key)
            if clip and entry.key not in self.merged_patients:
                entry.patient = clip.patient
                entry.anonymous = clip.anonymous
            else:
                entry.patient = patient
                entry.anonymous = is_anonymous
            entry.split = clip.split if clip else split
            study = study_name(entry)
            if clip and not study and clip.patient == entry.patient:
                entry.study = clip.study
            else:
                entry.study = self.private.hash("study", f"{entry.patient}\0{study or entry.header.date}")

    def _choose_patient(
        self, stored: Collection[Stored], identifiers: set[Identifiers], entries: list[Entry], split: str
    ) -> tuple[str, bool]:
        """Return the person's `patient` hash, and whether they are anonymous."""
        if named := [(clip.split != split, clip.patient) for clip in stored if not clip.anonymous]:
            return min(named)[1], False
        given_ids = {text for clip in identifiers for text in clip.given_ids[:1]}
        if patient_ids := given_ids or {clip.tag_id for clip in identifiers} - {""}:
            return self.private.hash("patient", min(text.casefold() for text in patient_ids)), False
        first_key = min(entry.key for entry in entries)
        return min((clip.patient for clip in stored), default=self.private.hash("nobody", first_key)), True

    def _check_stored_splits(self, person: list[_Node]) -> bool:
        """Return whether new links join stored people, or raise if that would put one in two splits."""
        stored = [(node, node.stored) for node in person if node.stored]
        if len({clip.patient for _, clip in stored}) < 2:
            return False
        # A format 1 data set may already hold one person in several splits. That alone is no new error.
        earlier_splits: dict[int, set[str]] = {}
        for root, (_, clip) in zip(find_components(node.links for node, _ in stored), stored, strict=True):
            earlier_splits.setdefault(root, set()).add(clip.split)
        for root, splits in earlier_splits.items():
            first, first_clip = stored[root]
            for other, clip in stored:
                if clip.split not in splits:
                    raise UserError(
                        f"{self._get_path(first)} is stored in {first_clip.split} and "
                        f"{self._get_path(other)} is stored in {clip.split}, but they are now "
                        f"{self._describe_path(person, first, other)}. Stored clips never change split: "
                        f"shard into a new directory. {FALSE_LINK_REMEDY}"
                    )
        return len(earlier_splits) > 1

    def _choose_split(self, person: list[_Node], identifiers: set[Identifiers]) -> str:
        stored = {node.stored.split: node for node in person if node.stored}
        given = {node.entry.facts.split: node for node in person if node.entry and node.entry.facts.split}
        fixed = stored or dict(list(given.items())[:1])
        for split, node in given.items():
            if split not in fixed:
                other_split, other = next(iter(fixed.items()))
                state = f"is stored in {other_split}" if stored else f"in {other_split}"
                remedy = "No stored patient changes split" if stored else "Give each patient one split"
                raise UserError(
                    f"The table or layout puts {self._get_path(node)} in {split}, but "
                    f"{self._get_path(other)} {state}, and they are "
                    f"{self._describe_path(person, node, other)}. {remedy}: correct the `split` column. "
                    f"{FALSE_LINK_REMEDY}"
                )
        splits = set(fixed)
        if not splits and self.inherited_splits:
            splits = {self.inherited_splits.get(link, "") for node in person for link in node.links} - {""}
        if splits:
            return min(splits, key=SPLITS.index)
        # Unlisted patients must not dilute a test set that someone has chosen.
        split_id = "" if self._has_given_splits else get_split_id(identifiers)
        return choose_split(split_id, self.ratio, self.private) if split_id else "train"

    def _get_path(self, node: _Node) -> str:
        source = self.earlier.catalogue.sources.get(node.key)
        return node.entry.path if node.entry else source.file if source else f"the clip {node.key}"

    def _describe_path(self, person: list[_Node], start: _Node, end: _Node) -> str:
        if start.key == end.key:
            return "the same clip"
        descriptions = self._describe_links(person)
        links = find_link_path([node.links for node in person], person.index(start), person.index(end))
        causes = dict.fromkeys(descriptions[link] for link in links if link in descriptions)
        return f"one person, linked by {' and '.join(causes) or 'their stored patient'}"

    def _describe_links(self, person: list[_Node]) -> dict[str, str]:
        descriptions: dict[str, str] = {}
        for node in person:
            hashes = node.stored.pixel_hashes if node.stored else self._pixel_hashes.get(node.key, ())
            descriptions |= {link: f"equal pixels ({hashes[0]})" for link in hashes if link}
        for clip in {node.identifiers for node in person if node.identifiers is not None}:
            for text in clip.patient_ids:
                descriptions |= dict.fromkeys(self._hasher.hash_patient_id(text), f"the patient ID {text!r}")
            descriptions[self._hasher.hash_study_uid(clip.study_uid)] = f"the study UID {clip.study_uid!r}"
        return descriptions
