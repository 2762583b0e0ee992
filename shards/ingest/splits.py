"""Choose a new person's split. It depends on the key and the person's ID, and on nobody else."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import accumulate

from shards.ingest.graph import group_nodes
from shards.ingest.links import Identifiers
from shards.labels.identifiers import normalize_id
from shards.manifest import SPLITS
from shards.private import PrivateFolder

# Bounds the search for a key to under a second. With more people, any key is close to the requested ratio.
MAX_KEY_SEARCH_HASHES = 60_000
MIN_KEY_CANDIDATES = 10


def get_split_id(person: Collection[Identifiers]) -> str:
    """Return the ID that decides a person's split. Tags come first, as they do not depend on a table."""
    tag_ids = {clip.tag_id for clip in person} - {""}
    return min(map(normalize_id, tag_ids or {text for clip in person for text in clip.given_ids}), default="")


def choose_split(split_id: str, ratio: Sequence[float], private: PrivateFolder) -> str:
    position = int(private.hash("split", split_id)[:12], 16) / 16**12 * sum(ratio)
    return SPLITS[bisect_right(list(accumulate(ratio[:-1])), position)]


def draw_balanced_key(clips: Collection[Identifiers], ratio: Sequence[float], private: PrivateFolder) -> None:
    """Redraw an unsaved key until it divides these people in the given ratio, or keep the closest one.

    Otherwise independent choices would often leave a small data set without a validation or test split.
    """
    nodes = list(clips)
    groups = group_nodes(node.list_plain_links() for node in nodes)
    split_ids = {get_split_id([nodes[index] for index in group]) for group in groups} - {""}
    if not split_ids or len(split_ids) * MIN_KEY_CANDIDATES > MAX_KEY_SEARCH_HASHES:
        return
    expected = _apportion(len(split_ids), ratio)
    candidates = []
    for _ in range(MAX_KEY_SEARCH_HASHES // len(split_ids)):
        key = private.draw_key()
        counts = Counter(choose_split(split_id, ratio, private) for split_id in split_ids)
        if counts == expected:
            return
        candidates.append((len(expected.keys() - counts.keys()), (expected - counts).total(), key))
    private.set_key(min(candidates)[-1])


def _apportion(count: int, ratio: Sequence[float]) -> Counter[str]:
    """Divide `count` people to within one of the ratio, with at least one in each split if possible."""
    weights = {split: weight / sum(ratio) for split, weight in zip(SPLITS, ratio, strict=True) if weight}
    counts: Counter[str] = Counter()
    for total in range(1, count + 1):
        counts[
            max(weights, key=lambda split: (not counts[split], weights[split] * total - counts[split]))
        ] += 1
    return counts
