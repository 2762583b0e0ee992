"""What the loader hands to a method."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """One micro-batch, on the training device."""

    pixels: Tensor
    """float32 in 0..1: frames [B, C, H, W], or clips [B, C, T, H, W]."""

    rows: np.ndarray
    """Each sample's row in its data set."""

    random: np.random.Generator
    """Seeded by the position in the run, so that its draws are the same on any number of ranks."""

    damaged: int = 0
    """How many samples stand in for damaged ones."""

    masks: Tensor | None = None
    """For a method that reads them: uint8 labels [B, H, W], moved with their frames."""

    prepared: dict[str, Tensor] = field(default_factory=dict)
    """What the method's `prepare_inputs` returned, on the training device."""
