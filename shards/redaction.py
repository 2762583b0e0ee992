"""Record what was blanked inside a clip's imaged region, as the index's two redaction columns."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from shards.geometry import Placement

GRID = 64  # cells along a side of the stored frame
RIM_FRACTION = 0.025  # of the source frame's longer side
MASK_BYTES = GRID * GRID // 8


def describe_redaction(region: np.ndarray, kept: np.ndarray, placement: Placement) -> tuple[float, bytes]:
    """Return `redacted_fraction` and `redaction_mask`, from uint8 masks of the upright source frame.

    The mask has a bit for each cell of the stored frame that holds a blanked pixel. It is empty if none does.
    """
    import cv2  # readers import this module, and do not need OpenCV

    redacted = cv2.subtract(region, kept)
    # The margin of a trace or a banner often grazes the rim, which says nothing about the clip.
    core = cv2.erode(region, np.ones((int(RIM_FRACTION * max(region.shape)) * 2 + 1,) * 2, np.uint8))
    if not cv2.bitwise_and(redacted, core).any():
        return 0.0, b""
    stored = placement.fit(redacted[placement.crop])
    cells = cv2.resize(stored.astype(np.float32), (GRID, GRID), interpolation=cv2.INTER_AREA)
    return round(np.count_nonzero(redacted) / np.count_nonzero(region), 6), np.packbits(cells > 0).tobytes()


class BorrowedMasks(NamedTuple):
    """For each row of a data set, the redaction masks that a reader is to apply to it."""

    packed: np.ndarray  # M x MASK_BYTES; the first is empty
    indices: np.ndarray  # rows x K, into `packed`

    def merge_packed(self, rows: np.ndarray) -> np.ndarray:
        return np.bitwise_or.reduce(self.packed[self.indices[rows]], axis=1)

    def unpack_masks(self, rows: np.ndarray) -> np.ndarray:
        """uint8, rows x GRID x GRID, with 1 where a cell is to be blanked."""
        return np.unpackbits(self.merge_packed(rows), axis=1).reshape(-1, GRID, GRID)
