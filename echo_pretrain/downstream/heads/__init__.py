"""Heads on frozen features. Each kind is a module with `fits`, which yields candidates, and `apply`."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from echo_pretrain.downstream.heads import attentive, linear, neighbours
from echo_pretrain.downstream.targets import Label

Kind = Literal["linear", "knn", "attentive"]
KINDS = {"linear": linear, "knn": neighbours, "attentive": attentive}


class Head(NamedTuple):
    kind: str
    pooling: str
    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def __call__(self, pooled: Mapping[str, np.ndarray], label: Label) -> np.ndarray:
        """[cases, outputs]: each class's probability, or the number."""
        return KINDS[self.kind].apply(pooled[self.pooling], label, self.settings, self.arrays).astype(float)


def best_head(
    kind: Kind, pooled: Mapping[str, np.ndarray], label: Label, values: np.ndarray, splits: np.ndarray
) -> Head:
    """Fitted on the training split and chosen on validation. The test split is never read."""
    training, validating = ((splits == split) & ~np.isnan(values) for split in ("train", "val"))
    held_out = {name: features[validating] for name, features in pooled.items()}
    candidates = (
        Head(kind, pooling, settings, arrays)
        for pooling, features in pooled.items()
        for settings, arrays in KINDS[kind].fits(features[training], label, values[training])
    )
    return min(candidates, key=lambda head: label.error(values[validating], head(held_out, label)))
