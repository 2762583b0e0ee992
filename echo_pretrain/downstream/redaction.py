"""Keep a model from reading the label off the black patches that de-identification leaves.

Sonographers annotate abnormal studies, so the patches correlate with labels. Each clip therefore gets the
redaction mask of one donor from every other label group of its split, besides its own. The union then has
the same distribution in every group.
"""

import logging

import numpy as np
import pyarrow.compute as pc

from echo_pretrain.downstream.targets import MASK, Target
from shards.dataset import Dataset
from shards.redaction import MASK_BYTES, BorrowedMasks

log = logging.getLogger(__name__)

MAX_GROUPS = 4  # each group adds one mask to every clip
UNRECORDED = (
    "%d clips were stored without their redaction masks, so a model may learn the label from where text was "
    "blanked. Run `echo-pretrain remask SRC DATA`."
)


def balance_redaction(dataset: Dataset, target: Target) -> None:
    """Make the loader blank `dataset` so that its black patches are independent of `target`'s labels."""
    dataset.borrowed_masks = None
    if target.labels[0].column == MASK:
        return
    fractions = dataset.index.read_optional("redacted_fraction").take(target.rows)
    if fractions.null_count:
        log.warning(UNRECORDED, fractions.null_count)
    if not pc.sum(fractions).as_py():
        return
    redacted = fractions.fill_null(0).to_numpy()
    donors = choose_donors(group_by_label(target, redacted), target.splits)
    has_mask = redacted > 0
    masks = dataset.column("redaction_mask").take(target.rows[has_mask]).to_pylist()
    packed = np.frombuffer(b"".join([bytes(MASK_BYTES), *masks]), np.uint8).reshape(-1, MASK_BYTES)
    mask_indices = np.zeros((len(dataset), donors.shape[1]), np.int32)
    mask_indices[target.rows] = (has_mask.cumsum() * has_mask)[donors]
    dataset.borrowed_masks = BorrowedMasks(packed, mask_indices)


def group_by_label(target: Target, redacted_fractions: np.ndarray) -> np.ndarray:
    """Number each row's group: its class, or its quartile of a numeric label.

    Beyond MAX_GROUPS, groups of about the same mean `redacted_fractions` are merged.
    """
    codes = np.nan_to_num(target.values, nan=-1)
    for index, label in enumerate(target.labels):
        values = target.values[:, index]
        if not label.classes:
            codes[:, index] = np.nanquantile(values, np.arange(1, MAX_GROUPS) / MAX_GROUPS).searchsorted(
                values
            )
    groups = np.unique(codes, axis=0, return_inverse=True)[1].ravel()
    if groups.max() < MAX_GROUPS:
        return groups
    means = np.bincount(groups, redacted_fractions) / np.bincount(groups)
    edges = np.linspace(means.min(), means.max(), MAX_GROUPS + 1)[1:-1]
    return np.unique(edges.searchsorted(means), return_inverse=True)[1][groups]


def choose_donors(groups: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """[rows, groups]: the index of a row of that group in the same split. A row is its own group's donor."""
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(len(groups))[:, None], groups.max() + 1, axis=1)
    for split in np.unique(splits):
        in_split = splits == split
        members = {
            group: np.flatnonzero(in_split & (groups == group)) for group in np.unique(groups[in_split])
        }
        for group, recipients in members.items():
            for other in members.keys() - {group}:
                # Cycling through a permutation uses every donor equally often.
                donors[recipients, other] = np.resize(rng.permutation(members[other]), len(recipients))
    return donors
