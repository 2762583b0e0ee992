"""The stem: a 7x7 convolution at stride 2, BatchNorm, ReLU and a 3x3 maximum at stride 2.

HEIGHT and WIDTH are a patch's after the convolution. `pixels` is [B, C, H + 6, W + 6], zero where padded or
masked, and `origins` holds the offset in it of each patch's first window.
"""

import triton
import triton.language as tl

from echo_pretrain.kernels.densenet.tiles import (
    Norm,
    find_neighbors,
    load_affine,
    multiply_tiles,
    normalize_tile,
    split_rows,
    store_partials,
    store_tile,
)


@triton.jit
def load_windows(
    pixels: tl.tensor,
    origins: tl.tensor,
    row_stride: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[rows, 64]: each row's 49 pixels of one input channel, then zeros."""
    taps = tl.arange(0, 64)
    patches, y, x = split_rows(rows, HEIGHT, WIDTH)
    corners = tl.load(origins + patches, valid, 0) + 2 * (y * row_stride + x)
    offsets = corners[:, None] + (taps // 7 * row_stride + taps % 7)[None, :]
    return tl.load(pixels + offsets, valid[:, None] & (taps < 49)[None, :], 0.0)


@triton.jit(do_not_specialize=["row_count"])
def stem_forward(
    pixels: tl.tensor,
    origins: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    weight: tl.tensor,
    features: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    taps = tl.arange(0, 64)[:, None]
    channels = tl.arange(0, CHANNELS)
    filters = weight + channels[None, :] * INPUTS * 49 + taps
    kernel = tl.load(filters, taps < 49, 0.0).to(features.dtype.element_ty)
    total = tl.zeros([CHANNELS], tl.float32)
    square = tl.zeros([CHANNELS], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        accumulator = tl.zeros([ROWS, CHANNELS], tl.float32)
        for plane in range(INPUTS):
            if INPUTS > 1:  # three planes' weights at once would not fit in shared memory
                kernel = tl.load(filters + plane * 49, taps < 49, 0.0).to(features.dtype.element_ty)
            source = pixels + plane * channel_stride
            windows = load_windows(source, origins, row_stride, rows, valid, HEIGHT, WIDTH)
            accumulator = multiply_tiles(windows, kernel, accumulator)
        first, second = store_tile(features, CHANNELS, rows, valid, channels, accumulator)
        total += first
        square += second
    store_partials(partials, tl.program_id(0), CHANNELS, channels, total, square)


@triton.jit(do_not_specialize=["row_count"])
def stem_backward(
    d_features: tl.tensor,
    pixels: tl.tensor,
    origins: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    d_weight: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`d_weight` is [split_count, CHANNELS, input channels, 49]. Grid axis 1 is the input channel."""
    taps = tl.arange(0, 64)[None, :]
    channels = tl.arange(0, CHANNELS)
    source = pixels + tl.program_id(1) * channel_stride
    accumulator = tl.zeros([CHANNELS, 64], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        upstream = tl.load(d_features + rows[:, None] * CHANNELS + channels[None, :], valid[:, None], 0.0)
        windows = load_windows(source, origins, row_stride, rows, valid, HEIGHT, WIDTH)
        accumulator = multiply_tiles(tl.trans(upstream), windows, accumulator)
    filters = (tl.program_id(0) * CHANNELS + channels[:, None]) * tl.num_programs(1) + tl.program_id(1)
    tl.store(d_weight + filters * 49 + taps, accumulator, taps < 49)


@triton.jit(do_not_specialize=["output_count"])
def maxpool_forward(
    features: tl.tensor,
    norm: Norm,
    table: tl.tensor,
    output: tl.tensor,
    argmax: tl.tensor,
    output_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`argmax`, unless None, receives the tap of each maximum, or -1 where ReLU makes the output 0."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.arange(0, CHANNELS)
    valid = rows < output_count
    scale, shift = load_affine(norm, channels, channels < CHANNELS)
    patches, y, x = split_rows(rows, (HEIGHT + 1) // 2, (WIDTH + 1) // 2)
    centers = (patches * HEIGHT + 2 * y) * WIDTH + 2 * x
    best = tl.zeros([ROWS, CHANNELS], tl.float32)
    best_tap = tl.full([ROWS, CHANNELS], -1, tl.int32)
    for tap in tl.static_range(9):
        sources, present = find_neighbors(table, centers, valid, tap // 3 - 1, tap % 3 - 1, HEIGHT, WIDTH)
        values = tl.load(features + sources[:, None] * CHANNELS + channels[None, :], present[:, None], 0.0)
        values = tl.where(present[:, None], values.to(tl.float32) * scale + shift, 0.0)
        best_tap = tl.where(values > best, tap, best_tap)
        best = tl.maximum(values, best, propagate_nan=tl.PropagateNan.ALL)
    offsets = rows[:, None] * CHANNELS + channels[None, :]
    tl.store(output + offsets, best, valid[:, None])
    if argmax is not None:
        tl.store(argmax + offsets, best_tap, valid[:, None])


@triton.jit(do_not_specialize=["row_count"])
def maxpool_backward(
    d_output: tl.tensor,
    d_activated: tl.tensor,
    argmax: tl.tensor,
    features: tl.tensor,
    norm: Norm,
    table: tl.tensor,
    d_normalized: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row gathers from the up to four windows that contain it.

    `d_activated`, unless None, is the gradient of the activations before pooling, which a U-Net reads.
    """
    POOLED_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    POOLED_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    channels = tl.arange(0, CHANNELS)
    d_beta = tl.zeros([CHANNELS], tl.float32)
    d_gamma = tl.zeros([CHANNELS], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        offsets = rows[:, None] * CHANNELS + channels[None, :]
        patches, y, x = split_rows(rows, HEIGHT, WIDTH)
        parents = (patches * POOLED_HEIGHT + y // 2) * POOLED_WIDTH + x // 2
        gradient = tl.zeros([ROWS, CHANNELS], tl.float32)
        for window in tl.static_range(4):
            tap_y = y % 2 + 1 - window // 2 * 2
            tap_x = x % 2 + 1 - window % 2 * 2
            covers = valid & (tap_y >= 0) & (tap_x >= 0)
            sources, present = find_neighbors(
                table, parents, covers, window // 2, window % 2, POOLED_HEIGHT, POOLED_WIDTH
            )
            source_offsets = sources[:, None] * CHANNELS + channels[None, :]
            selected = tl.load(argmax + source_offsets, present[:, None], -1) == (tap_y * 3 + tap_x)[:, None]
            upstream = tl.load(d_output + source_offsets, present[:, None], 0.0).to(tl.float32)
            gradient += tl.where(selected, upstream, 0.0)
        values = tl.load(features + offsets, valid[:, None], 0.0).to(tl.float32)
        if d_activated is not None:
            scale, shift = load_affine(norm, channels, channels < CHANNELS)
            direct = tl.load(d_activated + offsets, valid[:, None], 0.0).to(tl.float32)
            gradient += tl.where(values * scale + shift > 0, direct, 0.0)
        tl.store(d_normalized + offsets, gradient * tl.load(norm.gamma + channels)[None, :], valid[:, None])
        d_beta += tl.sum(gradient, 0)
        d_gamma += tl.sum(gradient * normalize_tile(values, norm, channels, channels < CHANNELS), 0)
    store_partials(partials, tl.program_id(0), CHANNELS, channels, d_beta, d_gamma)
