"""BatchNorm's statistics and backward pass, and the activations and pools that are not fused elsewhere.

`d_normalized` is the gradient of the normalized features, before BatchNorm's correction for its statistics.
"""

import triton
import triton.language as tl

from echo_pretrain.kernels.densenet.tiles import (
    EPS,
    Norm,
    load_affine,
    normalize_tile,
    relu,
    split_rows,
    store_partials,
    store_tile,
    sum_partials,
)


@triton.jit(do_not_specialize=["split_count", "row_count"])
def finalize_statistics(
    partials: tl.tensor,
    split_count: tl.tensor,
    width: tl.tensor,
    row_count: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    total, square = sum_partials(partials, split_count, width, channels, SPLITS)
    average = total / row_count
    tl.store(mean + channels, average)
    tl.store(invstd + channels, tl.rsqrt(relu(square / row_count - average * average) + EPS))


@triton.jit(do_not_specialize=["split_count"])
def finalize_gradients(
    partials: tl.tensor,
    split_count: tl.tensor,
    width: tl.tensor,
    gamma: tl.tensor,
    d_gamma: tl.tensor,
    d_beta: tl.tensor,
    gradient_sum: tl.tensor,
    product_sum: tl.tensor,
    ACCUMULATE: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The two sums are BatchNorm's: of `d_normalized`, and of its product with the normalized features."""
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    first, second = sum_partials(partials, split_count, width, channels, SPLITS)
    tl.store(d_beta + channels, first)
    tl.store(d_gamma + channels, second)
    first *= tl.load(gamma + channels)
    second *= tl.load(gamma + channels)
    if ACCUMULATE:  # over all the layers that read a channel
        first += tl.load(gradient_sum + channels)
        second += tl.load(product_sum + channels)
    tl.store(gradient_sum + channels, first)
    tl.store(product_sum + channels, second)


@triton.jit(do_not_specialize=["row_count"])
def normalize_backward(
    d_normalized: tl.tensor,
    features: tl.tensor,
    stride: tl.tensor,
    mean: tl.tensor,
    invstd: tl.tensor,
    gradient_sum: tl.tensor,
    product_sum: tl.tensor,
    d_features: tl.tensor,
    width: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    valid = (rows < row_count)[:, None]
    offsets = rows[:, None] * stride + channels[None, :]
    scale = tl.load(invstd + channels)[None, :]
    values = tl.load(features + offsets, valid, 0.0).to(tl.float32)
    normalized = (values - tl.load(mean + channels)[None, :]) * scale
    slope = tl.load(product_sum + channels)[None, :]
    correction = tl.load(gradient_sum + channels)[None, :] + normalized * slope
    gradient = tl.load(d_normalized + offsets, valid, 0.0).to(tl.float32) - correction / row_count
    tl.store(d_features + rows[:, None] * width + channels[None, :], gradient * scale, valid)


@triton.jit(do_not_specialize=["row_count"])
def copy_forward(
    inputs: tl.tensor,
    features: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Copy a block's inputs into the first `width` channels of its features, summing their statistics."""
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros([CHANNELS], tl.float32)
    square = tl.zeros([CHANNELS], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        values = tl.load(inputs + rows[:, None] * width + channels[None, :], valid[:, None], 0.0)
        first, second = store_tile(features, stride, rows, valid, channels, values)
        total += first
        square += second
    store_partials(partials, tl.program_id(0), width, channels, total, square)


@triton.jit(do_not_specialize=["row_count"])
def activate_forward(
    features: tl.tensor,
    norm: Norm,
    output: tl.tensor,
    row_count: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """BatchNorm and ReLU. `output` may be `features`."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.arange(0, CHANNELS)
    valid = (rows < row_count)[:, None]
    offsets = rows[:, None] * CHANNELS + channels[None, :]
    scale, shift = load_affine(norm, channels, channels < CHANNELS)
    values = tl.load(features + offsets, valid, 0.0).to(tl.float32)
    tl.store(output + offsets, relu(values * scale + shift), valid)


@triton.jit(do_not_specialize=["output_count"])
def pool_forward(
    features: tl.tensor,
    width: tl.tensor,
    norm: Norm,
    output: tl.tensor,
    output_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    POOL: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """BatchNorm, ReLU and a POOL x POOL average, which drops an odd last row or column."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    valid = (rows < output_count)[:, None]
    scale, shift = load_affine(norm, channels, channels < width)
    patches, y, x = split_rows(rows, HEIGHT // POOL, WIDTH // POOL)
    corners = (patches * HEIGHT + y * POOL) * WIDTH + x * POOL
    total = tl.zeros([ROWS, CHANNELS], tl.float32)
    for tap in tl.static_range(POOL * POOL):
        sources = corners + tap // POOL * WIDTH + tap % POOL
        values = tl.load(features + sources[:, None] * width + channels[None, :], valid, 0.0)
        total += relu(values.to(tl.float32) * scale + shift)
    tl.store(output + rows[:, None] * width + channels[None, :], total / (POOL * POOL), valid)


@triton.jit(do_not_specialize=["row_count"])
def pool_backward(
    d_output: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    norm: Norm,
    d_normalized: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    POOL: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Initialize `d_normalized`, to which each layer of the block then adds."""
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < width
    scale, shift = load_affine(norm, channels, inside)
    d_beta = tl.zeros([CHANNELS], tl.float32)
    d_gamma = tl.zeros([CHANNELS], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = (rows < row_count)[:, None]
        offsets = rows[:, None] * width + channels[None, :]
        patches, y, x = split_rows(rows, HEIGHT, WIDTH)
        parents = (patches * (HEIGHT // POOL) + y // POOL) * (WIDTH // POOL) + x // POOL
        pooled = valid & ((y // POOL < HEIGHT // POOL) & (x // POOL < WIDTH // POOL))[:, None]
        values = tl.load(features + offsets, valid, 0.0).to(tl.float32)
        gradient = tl.load(d_output + parents[:, None] * width + channels[None, :], pooled, 0.0)
        gradient = tl.where(values * scale + shift > 0, gradient.to(tl.float32) / (POOL * POOL), 0.0)
        tl.store(d_normalized + offsets, gradient * tl.load(norm.gamma + channels)[None, :], valid)
        d_beta += tl.sum(gradient, 0)
        d_gamma += tl.sum(gradient * normalize_tile(values, norm, channels, inside), 0)
    store_partials(partials, tl.program_id(0), width, channels, d_beta, d_gamma)
