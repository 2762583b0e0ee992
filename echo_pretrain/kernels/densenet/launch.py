"""Tile sizes and grids, tuned on an H200 at batch 256.

They are constants, not autotuned: they fix the order of each sum, and so the bits of a resumed run.
"""

from typing import Any, NamedTuple

from triton import cdiv

MAX_TILE_CHANNELS = 64


class LaunchConfig(NamedTuple):
    rows: int
    """Of a tile. With `elements`, they follow from the channels instead."""

    max_programs: int | None = None
    """The size of a persistent grid, whose programs loop over the tiles."""

    channels: int | None = None
    elements: int | None = None
    num_warps: int = 4
    num_stages: int = 3


LAUNCH_CONFIGS = {
    "stem_forward": LaunchConfig(128, 528, num_stages=1),
    "stem_backward": LaunchConfig(64, 528),
    "maxpool_forward": LaunchConfig(32),
    "maxpool_backward": LaunchConfig(32, 528),
    "copy_forward": LaunchConfig(0, 264, elements=4096),
    "activate_forward": LaunchConfig(32),
    "pool_forward": LaunchConfig(0, elements=2048),
    "pool_backward": LaunchConfig(0, 132, elements=4096),
    "normalize_backward": LaunchConfig(0, elements=4096),
    "conv1x1_forward": LaunchConfig(64, 528, channels=64),
    "conv1x1_backward": LaunchConfig(64, 528, channels=32, num_stages=2),
    "conv3x3_forward": LaunchConfig(64, 1056, num_stages=2),
    "conv3x3_backward_input": LaunchConfig(64, 528, num_stages=2),
    "conv3x3_backward_weight": LaunchConfig(64, 58, num_stages=2),
}


class Launch(NamedTuple):
    split_count: int
    """Programs along the rows, each of which writes its own partial sums."""

    column_count: int
    options: dict[str, Any]


def plan_launch(kernel: Any, row_count: int, width: int = 1, element_size: int = 2) -> Launch:
    """The grid and keyword arguments of `kernel` for a feature map [row_count, width].

    Pass `element_size` where fp32 needs a narrower tile to fit a GPU's shared memory.
    """
    config = LAUNCH_CONFIGS[kernel.__name__]
    rows = config.rows
    channels = config.channels and config.channels * 2 // element_size
    if config.elements:
        channels = min(width & -width, MAX_TILE_CHANNELS)  # divides `width`, so no mask is needed
        rows = config.elements // channels
    options = {"ROWS": rows, "num_warps": config.num_warps, "num_stages": config.num_stages}
    if channels:
        options["CHANNELS"] = channels
    column_count = cdiv(width, channels or width)
    split_count = cdiv(row_count, rows)
    if config.max_programs:
        # A matrix product's programs share one budget over both grid axes.
        budget = config.max_programs // column_count if config.channels else config.max_programs
        split_count = min(split_count, max(budget, 1))
    return Launch(split_count, column_count, options)
