"""Whether an encoder has been trained on the patients that are about to test it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from echo_pretrain.data.corpus import Pin, find_pinned
from echo_pretrain.downstream.encoders import TIMM_PREFIX
from echo_pretrain.downstream.targets import Question
from echo_pretrain.engine.encoder_file import TIMM, encoder_location
from echo_pretrain.engine.run_record import RunRecord, read_record
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import read_removals
from shards.index import PIXEL_COLUMNS
from shards.ingest.people import (
    MISSING_LINKS,
    People,
    expand_to_people,
    find_people,
    list_links,
    match_links,
    match_tombstones,
    read_file_digests,
)

log = logging.getLogger(__name__)

LONGEST_LINEAGE = 20  # moved folders could make a circle


class Source(NamedTuple):
    """Where a data set that the encoder knows may be, and the filters that it was trained through."""

    path: str
    filters: Sequence[str | None] = ()


class Exposure(NamedTuple):
    seen: np.ndarray  # for each row of the evaluated data set
    doubts: list[str]


def verdict(
    question: Question,
    run: str,
    facts: Tree,
    dataset: Dataset,
    test_rows: np.ndarray,
    elsewhere: Sequence[str],
) -> str:
    """Refuses a leak, and otherwise says how far one is ruled out."""
    people = find_people(dataset)
    untrained = Exposure(np.zeros(len(dataset), bool), [])
    seen, doubts = untrained if question.random_init else exposure(run, facts, dataset, elsewhere)
    if len(leaked := test_rows[seen[test_rows]]):
        patients = len(set(people.person_ids[leaked]))
        raise UserError(
            f"The encoder was trained on {patients:,} of the test patients ({len(leaked):,} clips), so their "
            "scores would flatter it. Evaluate on the data set that it was pretrained on, to which `shard` "
            "can add files and labels; or probe with --folds, which never tests on those patients."
        )
    if not people.is_complete:
        doubts.append(MISSING_LINKS)
    if doubts:
        log.warning("%s", conclusion := " ".join(["A leak cannot be ruled out.", *dict.fromkeys(doubts)]))
    elif question.random_init:
        conclusion = "The encoder began untrained, so it has seen no test patient."
    else:
        conclusion = "The encoder was trained on no test patient."
    if excluded := set(people.person_ids[people.in_several_splits & dataset.in_split("test")]):
        note = f"{len(excluded):,} people who are also in another split are left out of the test split."
        log.warning("%s", note)
        return f"{conclusion} {note}"
    return conclusion


def exposure(run: str, facts: Tree, dataset: Dataset, elsewhere: Sequence[str] = ()) -> Exposure:
    """`facts` are the encoder's. `elsewhere` are places to look for its data, besides those in the run."""
    found = Exposure(np.zeros(len(dataset), bool), [])
    if facts["method"]["name"] == TIMM:
        found.doubts.append("These weights do not say what they were trained on.")
    places = [dataset.folder.url, *(Dataset(path).folder.url for path in elsewhere)]
    records = list(_lineage(run))
    sources = [*(source for record in records for source in _sources(record)), *map(Source, places)]
    # An encoder file lists no data of a run that it took over with run.init_from.
    continued = [record.config["run"]["init_from"] for record in records if record.config["run"]["init_from"]]
    earlier = [list(_lineage(start)) for start in continued]
    if not all(earlier) or (facts.get("continued") and not earlier):
        found.doubts.append("The encoder began from another run, whose record was not found.")
    inherited = [pin._asdict() for lineage in earlier for record in lineage for pin in record.pins]
    people = find_people(dataset)
    for pin in [*facts["data"], *inherited]:
        if copies := list(_copies(pin, sources)):
            # A run's own record says which clips it used. Without one, any training clip may have been.
            used = [rows for _, rows, source in copies if source.filters] or [copies[0][1]]
            _compare(copies[0][0], np.any(used, 0), dataset, people, found)
            _compare_removed(copies[0][0], pin["fingerprint"], dataset, found)
        else:
            found.doubts.append("The encoder's training data was not found: name it with --pretrained-on.")
    return found


def _lineage(run: str | None, depth: int = 0) -> Iterator[RunRecord]:
    """The records of a run and of those that it started from, as far as they can be read."""
    if not run or run.startswith(TIMM_PREFIX) or depth > LONGEST_LINEAGE:
        return
    with suppress(UserError):
        yield (record := read_record(encoder_location(run).parent.url))
        yield from _lineage(
            record.config["run"]["init_from"] or record.config["method"].get("source"), depth + 1
        )


def _sources(record: RunRecord) -> Iterator[Source]:
    data = record.config["data"]
    for entry in data["mix"] or [{"path": data["path"], "where": None}]:
        yield Source(entry["path"], [data["where"], entry["where"]])


def _copies(pin: Tree, sources: list[Source]) -> Iterator[tuple[Dataset, np.ndarray, Source]]:
    """The very revision that was trained on, wherever it is found, with the rows that the source used."""
    for source in sources:
        with suppress(UserError):
            if (trained := find_pinned(source.path, Pin(pin["revision"], pin["fingerprint"]))) is not None:
                used = np.all([trained.in_split("train"), *map(trained.passing, source.filters)], 0)
                yield trained, used, source


def _compare(trained: Dataset, used: np.ndarray, dataset: Dataset, people: People, found: Exposure) -> None:
    trained_people = find_people(trained)
    # One shared clip or ID gives away the whole person, on both sides.
    trained_rows = expand_to_people(trained_people, used)
    same_key = trained.manifest.key_id == dataset.manifest.key_id
    seen, is_comparable = _match_pixels(trained, trained_rows, dataset)
    if same_key:
        seen |= match_links(people, list_links(trained_people, trained_rows))
    found.seen[expand_to_people(people, seen)] = True
    if nameless := np.count_nonzero(used & trained.column("anonymous").to_numpy()):
        found.doubts.append(
            f"{nameless:,} of the encoder's training clips name no patient, so may be a test patient's. "
            "To rule that out, pretrain with 'data.where=anonymous == false'."
        )
    if not same_key:
        compared = (
            "only identical clips were looked for"
            if is_comparable
            else "clips that format 1 stored at another --size cannot be compared without DATA.private"
        )
        found.doubts.append(f"The two data sets have different private keys, so {compared}.")


def _match_pixels(trained: Dataset, trained_rows: np.ndarray, dataset: Dataset) -> tuple[np.ndarray, bool]:
    """Return a mask of the rows of `dataset` that are among `trained_rows`, and whether it is complete."""
    seen = np.zeros(len(dataset), bool)
    has_nulls = False
    for name in PIXEL_COLUMNS:
        hashes = dataset.index.read_optional(name)
        trained_hashes = trained.index.read_optional(name).filter(trained_rows).combine_chunks()
        seen |= pc.is_in(hashes, trained_hashes.drop_null()).to_numpy()
        has_nulls |= bool(hashes.null_count or trained_hashes.null_count)
    if not has_nulls or trained.size == dataset.size:
        return seen, True
    # Format 1 has no fingerprint that is independent of the size, but its catalogue has file digests.
    digests = read_file_digests(dataset)
    trained_digests = read_file_digests(trained)
    if not digests or not trained_digests:
        return seen, False
    trained_keys = set(trained.column("key").filter(trained_rows).to_pylist())
    keys = [key for digest, key in digests.items() if trained_digests.get(digest) in trained_keys]
    return seen | pc.is_in(dataset.column("key"), pa.array(keys, pa.string())).to_numpy(), True


def _compare_removed(trained: Dataset, fingerprint: str, dataset: Dataset, found: Exposure) -> None:
    """The encoder has also seen the people who were removed from its training split later."""
    removals = read_removals(trained.folder) if trained.fingerprint != fingerprint else []
    tombstones = {
        tombstone
        for removal in removals
        if "train" in removal.clip_counts.get(fingerprint, {})
        for tombstone in removal.tombstones
    }
    if tombstones:
        found.seen[match_tombstones(dataset, tombstones)] = True
