"""Group the rows of a stored data set into people, and find those who are in several splits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import make_tombstone
from shards.index import PIXEL_COLUMNS
from shards.ingest.graph import find_components
from shards.manifest import SPLITS

if TYPE_CHECKING:
    from shards.options import Place
    from shards.private import PrivateFolder

MISSING_LINKS = (
    "The data set is in format 1 and its private directory was not found, so a person who is stored under "
    "two IDs cannot be recognized. Run `echo-pretrain upgrade DATA --private DIR`."
)


class People(NamedTuple):
    """Each array has one value for each row of the index."""

    links: pa.Array  # `patient` and `identity_hashes`, separated by spaces
    person_ids: np.ndarray  # the `patient` value of the person's first row
    in_several_splits: np.ndarray
    is_complete: bool  # False if a format 1 index lacks links that its private directory did not supply


_cache: WeakKeyDictionary[Dataset, dict[Place | None, People]] = WeakKeyDictionary()


def find_people(dataset: Dataset, private: Place | None = None) -> People:
    """Build the identity graph of the index. `private` is read only for rows from format 1."""
    results = _cache.setdefault(dataset, {})
    if private not in results:
        results[private] = _build_people(dataset, private)
    return results[private]


def _build_people(dataset: Dataset, private: Place | None) -> People:
    hashes = dataset.index.read_optional("identity_hashes")
    if hashes.null_count and (private_directory := open_private_directory(dataset, private)):
        from shards.indexing import Earlier

        hashes = Earlier.read(dataset.folder, private_directory, dataset.revision).table["identity_hashes"]
    patients = dataset.column("patient").combine_chunks()
    links = pc.binary_join_element_wise(patients, hashes.combine_chunks().fill_null(""), " ")
    # The clips of a study have equal links, so the graph needs far fewer nodes than there are rows.
    nodes = links.dictionary_encode()
    texts = nodes.dictionary.to_pylist()
    components = np.array(find_components(map(str.split, texts)), int)[nodes.indices.to_numpy()]
    split_counts = np.zeros(len(texts), int)
    for split in SPLITS:
        split_counts[np.unique(components[pc.equal(dataset.column("split"), split).to_numpy()])] += 1
    first_patients = np.array([text.partition(" ")[0] for text in texts], object)
    return People(links, first_patients[components], split_counts[components] > 1, not hashes.null_count)


def open_private_directory(dataset: Dataset, private: Place | None = None) -> PrivateFolder | None:
    """Open the given private directory, or the default one if it is there and holds the data set's key."""
    from shards.private import PrivateFolder

    try:
        directory = PrivateFolder(dataset.folder, private)
        directory.load_key(dataset.manifest.key_id)
    except UserError:
        if private is not None:
            raise
        return None
    return directory


def match_links(people: People, links: pa.Array) -> np.ndarray:
    """Return a mask of the rows that have any of `links`."""
    row_links = pc.split_pattern(people.links, " ")
    is_match = pc.is_in(pc.list_flatten(row_links), links)
    rows = pc.list_parent_indices(row_links).filter(is_match).to_numpy()
    return np.bincount(rows, minlength=len(people.links)) > 0


def list_links(people: People, mask: np.ndarray) -> pa.Array:
    """Return the distinct links of the rows in `mask`."""
    links = pc.list_flatten(pc.split_pattern(people.links.filter(mask).unique(), " ")).unique()
    return links.filter(pc.not_equal(links, ""))


def expand_to_people(people: People, mask: np.ndarray) -> np.ndarray:
    """Extend a row mask to every row of each person in it."""
    person_ids = pa.array(people.person_ids, pa.string())
    return pc.is_in(person_ids, person_ids.filter(mask)).to_numpy(zero_copy_only=False)


def match_tombstones(dataset: Dataset, tombstones: Collection[str]) -> np.ndarray:
    """Return a mask of the rows of each person who shares a key, an ID or pixels with the tombstones."""
    people = find_people(dataset)
    links = list_links(people, np.ones(len(dataset), bool)).to_pylist()
    mask = match_links(
        people, pa.array([link for link in links if make_tombstone(link) in tombstones], pa.string())
    )
    for name in ("key", *PIXEL_COLUMNS):
        values = dataset.index.read_optional(name).to_pylist()
        mask |= np.array([bool(value) and make_tombstone(value) in tombstones for value in values], bool)
    return expand_to_people(people, mask)


def read_file_digests(dataset: Dataset) -> dict[str, str] | None:
    """Map each source file's digest to its clip's key. Returns None without the default private directory."""
    private = open_private_directory(dataset)
    if private is None:
        return None
    sources = private.catalogue(dataset.manifest.catalogue_id or dataset.fingerprint).sources
    return {source.digest: source.twin or key for key, source in sources.items()}
