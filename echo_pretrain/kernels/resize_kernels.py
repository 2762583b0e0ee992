"""Triton kernel for bilinear resizing and its gradient, on images [B, H, W, C].

Both directions gather, so neither needs atomics. Source coordinates are exact fractions with the
denominator 2 * resized_size.
"""

import triton
import triton.language as tl


@triton.jit
def find_first_tap(
    index: tl.tensor, SIZE: tl.constexpr, READ_SIZE: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tensor:
    """The first position along one axis that contributes to `index`."""
    if BACKWARD:
        first = tl.maximum((2 * index - 1) * READ_SIZE + SIZE, 0) // (2 * SIZE)
    else:
        first = tl.maximum((2 * index + 1) * READ_SIZE - SIZE, 0) // (2 * SIZE)
    return first


@triton.jit
def compute_tap_weight(
    index: tl.tensor, tap: tl.tensor, SIZE: tl.constexpr, READ_SIZE: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tensor:
    """The weight of position `tap` in position `index` along one axis. Zero where `tap` is out of range."""
    original = index if BACKWARD else tap
    resized = tap if BACKWARD else index
    ORIGINAL_SIZE: tl.constexpr = SIZE if BACKWARD else READ_SIZE
    RESIZED_SIZE: tl.constexpr = READ_SIZE if BACKWARD else SIZE
    coordinate = (2 * resized + 1) * ORIGINAL_SIZE - RESIZED_SIZE
    coordinate = tl.minimum(tl.maximum(coordinate, 0), 2 * RESIZED_SIZE * (ORIGINAL_SIZE - 1))
    overlap = tl.maximum(2 * RESIZED_SIZE - tl.abs(coordinate - 2 * RESIZED_SIZE * original), 0)
    return tl.where(tap < READ_SIZE, overlap, 0).to(tl.float32) / (2 * RESIZED_SIZE)


@triton.jit
def resize(
    source: tl.tensor,
    target: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    READ_HEIGHT: tl.constexpr,
    READ_WIDTH: tl.constexpr,
    Y_TAPS: tl.constexpr,
    X_TAPS: tl.constexpr,
    BACKWARD: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """`source` is [B, READ_HEIGHT, READ_WIDTH, CHANNELS], and `target` is [B, HEIGHT, WIDTH, CHANNELS]."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    valid = (rows < row_count) & (channels < CHANNELS)
    image = rows // (HEIGHT * WIDTH)
    y = rows // WIDTH % HEIGHT
    x = rows % WIDTH
    top = find_first_tap(y, HEIGHT, READ_HEIGHT, BACKWARD)
    left = find_first_tap(x, WIDTH, READ_WIDTH, BACKWARD)
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for dy in range(Y_TAPS):
        y_weight = compute_tap_weight(y, top + dy, HEIGHT, READ_HEIGHT, BACKWARD)
        for dx in range(X_TAPS):
            weight = y_weight * compute_tap_weight(x, left + dx, WIDTH, READ_WIDTH, BACKWARD)
            pixels = (image * READ_HEIGHT + top + dy) * READ_WIDTH + left + dx
            total += weight * tl.load(source + pixels * CHANNELS + channels, valid & (weight > 0), 0.0)
    tl.store(target + rows * CHANNELS + channels, total, valid)
