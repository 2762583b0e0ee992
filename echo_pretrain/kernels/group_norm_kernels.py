"""Triton kernels for GroupNorm and its activation, and for the bias and residual additions around them.

Features are [B, row_count, CHANNELS]. A reduction divides each sample's rows into splits of `split_size`.
Each program writes one split's `partials` [B, splits, 2, CHANNELS], and a second kernel combines them in a
fixed order, so results are deterministic without atomics.

`statistics` is [B, 3, CHANNELS]: what to subtract from a channel, what to multiply it by, and its mean after
both. `coefficients` is [B, 2, CHANNELS]: the two group means in the input's gradient.
"""

import triton
import triton.language as tl

# Specializing on these would compile each kernel again for most shapes, and vectorize nothing more.
COUNTS = ("row_count", "split_size", "sample_count", "split_count")


@triton.jit
def locate_block(
    start: tl.tensor,
    row_count: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of BLOCK_ROWS rows from `start`, in the sample of grid axis 1."""
    rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    return (tl.program_id(1) * row_count + rows) * CHANNELS + channels, (rows < row_count) & (
        channels < CHANNELS
    )


@triton.jit
def load_row(
    matrix: tl.tensor, row: tl.tensor, CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
) -> tl.tensor:
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    return tl.load(matrix + row * CHANNELS + channels, channels < CHANNELS, 0.0).to(tl.float32)


@triton.jit
def store_row(
    matrix: tl.tensor, row: tl.tensor, values: tl.tensor, CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
) -> None:
    channels = tl.arange(0, BLOCK_CHANNELS)[None, :]
    tl.store(matrix + row * CHANNELS + channels, values, channels < CHANNELS)


@triton.jit
def load_norm(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The center, inverse deviation, weight and bias for the sample of grid axis 1."""
    return (
        load_row(statistics, 3 * tl.program_id(1), CHANNELS, BLOCK_CHANNELS),
        load_row(statistics, 3 * tl.program_id(1) + 1, CHANNELS, BLOCK_CHANNELS),
        load_row(weight, 0, CHANNELS, BLOCK_CHANNELS),
        load_row(bias, 0, CHANNELS, BLOCK_CHANNELS),
    )


@triton.jit
def store_partials(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    split = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    store_row(partials, 2 * split, first, CHANNELS, BLOCK_CHANNELS)
    store_row(partials, 2 * split + 1, second, CHANNELS, BLOCK_CHANNELS)


@triton.jit
def locate_group(GROUP_SIZE: tl.constexpr, BLOCK_GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The channels in the group of grid axis 0, and their mask."""
    members = tl.arange(0, BLOCK_GROUP)[None, None, :]
    return tl.program_id(0) * GROUP_SIZE + members, members < GROUP_SIZE


@triton.jit
def load_partials(
    partials: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    valid: tl.tensor,
    split_count: tl.tensor,
    channel_count: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Two blocks [samples, splits, channels]."""
    splits = tl.arange(0, BLOCK_SPLITS)[None, :, None]
    pointers = partials + (samples * split_count + splits) * 2 * channel_count + channels
    mask = valid & (splits < split_count)
    return tl.load(pointers, mask, 0.0), tl.load(pointers + channel_count, mask, 0.0)


@triton.jit
def differentiate_activation(x: tl.tensor, NEGATIVE_SLOPE: tl.constexpr) -> tl.tensor:
    if NEGATIVE_SLOPE is None:
        gate = tl.sigmoid(x)
        derivative = gate * (1 + x * (1 - gate))
    else:
        derivative = tl.where(x > 0, 1.0, NEGATIVE_SLOPE)
    return derivative


@triton.jit(do_not_specialize=COUNTS)
def reduce_moments(
    features: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Each channel's mean and sum of squared deviations. Shifting by the first row avoids cancellation."""
    begin = tl.program_id(0) * split_size
    end = tl.minimum(begin + split_size, row_count)
    shift = load_row(features, tl.program_id(1) * row_count + begin, CHANNELS, BLOCK_CHANNELS)
    totals = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for start in range(begin, end, BLOCK_ROWS):
        offsets, valid = locate_block(start, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS)
        shifted = tl.where(valid, tl.load(features + offsets, valid, 0.0).to(tl.float32) - shift, 0.0)
        totals += shifted
        squares += shifted * shifted
    total = tl.sum(totals, 0, keep_dims=True)
    mean = total / (end - begin)
    deviations = tl.sum(squares, 0, keep_dims=True) - total * mean
    store_partials(partials, shift + mean, deviations, CHANNELS, BLOCK_CHANNELS)


@triton.jit(do_not_specialize=COUNTS)
def combine_moments(
    partials: tl.tensor,
    input_bias: tl.tensor | None,
    statistics: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    eps: tl.tensor,
    sample_count: tl.tensor,
    split_count: tl.tensor,
    channel_count: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    """Chan's parallel variance over a group's splits and channels. `input_bias` only moves their means."""
    channels, is_member = locate_group(GROUP_SIZE, BLOCK_GROUP)
    samples = tl.program_id(1) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)[:, None, None]
    valid = (samples < sample_count) & is_member
    means, deviations = load_partials(
        partials, samples, channels, valid, split_count, channel_count, BLOCK_SPLITS
    )
    offset = 0.0 if input_bias is None else tl.load(input_bias + channels, is_member, 0.0)
    remaining = row_count - tl.arange(0, BLOCK_SPLITS)[None, :, None] * split_size
    counts = tl.where(valid, tl.minimum(tl.maximum(remaining, 0), split_size), 0).to(tl.float32)
    channel_mean = tl.sum(counts * means, 1, keep_dims=True) / row_count
    center = tl.sum(channel_mean + offset, 2, keep_dims=True) / GROUP_SIZE - offset
    deviations += counts * (means - center) * (means - center)
    variance = tl.sum(tl.sum(deviations, 1, keep_dims=True), 2, keep_dims=True) / (row_count * GROUP_SIZE)
    inverse = tl.rsqrt(variance + eps)
    pointers = statistics + samples * 3 * channel_count + channels
    tl.store(pointers, center, valid)
    tl.store(pointers + channel_count, inverse, valid)
    tl.store(pointers + 2 * channel_count, (channel_mean - center) * inverse, valid)


@triton.jit(do_not_specialize=COUNTS)
def normalize_forward(
    features: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    NEGATIVE_SLOPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    offsets, valid = locate_block(
        tl.program_id(0) * BLOCK_ROWS, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS
    )
    center, inverse, gamma, beta = load_norm(statistics, weight, bias, CHANNELS, BLOCK_CHANNELS)
    x = (tl.load(features + offsets, valid, 0.0).to(tl.float32) - center) * inverse * gamma + beta
    gate = tl.sigmoid(x) if NEGATIVE_SLOPE is None else differentiate_activation(x, NEGATIVE_SLOPE)
    tl.store(output + offsets, x * gate, valid)


@triton.jit(do_not_specialize=COUNTS)
def reduce_gradients(
    d_output: tl.tensor,
    features: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    NEGATIVE_SLOPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """One split's share of the gradients of `bias` and `weight`."""
    center, inverse, gamma, beta = load_norm(statistics, weight, bias, CHANNELS, BLOCK_CHANNELS)
    d_beta = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    d_gamma = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    begin = tl.program_id(0) * split_size
    for start in range(begin, tl.minimum(begin + split_size, row_count), BLOCK_ROWS):
        offsets, valid = locate_block(start, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS)
        normalized = (tl.load(features + offsets, valid, 0.0).to(tl.float32) - center) * inverse
        gradient = tl.load(d_output + offsets, valid, 0.0).to(tl.float32)
        gradient *= differentiate_activation(normalized * gamma + beta, NEGATIVE_SLOPE)
        d_beta += gradient
        d_gamma += gradient * normalized
    store_partials(
        partials,
        tl.sum(d_beta, 0, keep_dims=True),
        tl.sum(d_gamma, 0, keep_dims=True),
        CHANNELS,
        BLOCK_CHANNELS,
    )


@triton.jit(do_not_specialize=COUNTS)
def combine_gradients(
    partials: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    coefficients: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    d_input_bias: tl.tensor,
    row_count: tl.tensor,
    sample_count: tl.tensor,
    split_count: tl.tensor,
    channel_count: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
) -> None:
    """`d_input_bias`, the column sum of the input's gradient, needs no pass of its own."""
    channels, is_member = locate_group(GROUP_SIZE, BLOCK_GROUP)
    gamma = tl.load(weight + channels, is_member, 0.0)
    beta_total = tl.zeros([BLOCK_SAMPLES, 1, BLOCK_GROUP], tl.float32)
    gamma_total = tl.zeros([BLOCK_SAMPLES, 1, BLOCK_GROUP], tl.float32)
    input_total = tl.zeros([BLOCK_SAMPLES, 1, BLOCK_GROUP], tl.float32)
    for start in range(0, sample_count, BLOCK_SAMPLES):
        samples = start + tl.arange(0, BLOCK_SAMPLES)[:, None, None]
        valid = (samples < sample_count) & is_member
        first, second = load_partials(
            partials, samples, channels, valid, split_count, channel_count, BLOCK_SPLITS
        )
        d_beta = tl.sum(first, 1, keep_dims=True)
        d_gamma = tl.sum(second, 1, keep_dims=True)
        intercept = tl.sum(d_beta * gamma, 2, keep_dims=True) / (row_count * GROUP_SIZE)
        slope = tl.sum(d_gamma * gamma, 2, keep_dims=True) / (row_count * GROUP_SIZE)
        tl.store(coefficients + samples * 2 * channel_count + channels, intercept, valid)
        tl.store(coefficients + (samples * 2 + 1) * channel_count + channels, slope, valid)
        inverse = tl.load(statistics + (samples * 3 + 1) * channel_count + channels, valid, 0.0)
        normalized_mean = tl.load(statistics + (samples * 3 + 2) * channel_count + channels, valid, 0.0)
        beta_total += d_beta
        gamma_total += d_gamma
        input_total += inverse * (d_beta * gamma - row_count * (intercept + slope * normalized_mean))
    tl.store(d_bias + channels, tl.sum(beta_total, 0, keep_dims=True), is_member)
    tl.store(d_weight + channels, tl.sum(gamma_total, 0, keep_dims=True), is_member)
    tl.store(d_input_bias + channels, tl.sum(input_total, 0, keep_dims=True), is_member)


@triton.jit(do_not_specialize=COUNTS)
def normalize_backward(
    d_output: tl.tensor,
    d_shortcut: tl.tensor | None,
    features: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    coefficients: tl.tensor,
    d_features: tl.tensor,
    row_count: tl.tensor,
    NEGATIVE_SLOPE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    offsets, valid = locate_block(
        tl.program_id(0) * BLOCK_ROWS, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS
    )
    center, inverse, gamma, beta = load_norm(statistics, weight, bias, CHANNELS, BLOCK_CHANNELS)
    intercept = load_row(coefficients, 2 * tl.program_id(1), CHANNELS, BLOCK_CHANNELS)
    slope = load_row(coefficients, 2 * tl.program_id(1) + 1, CHANNELS, BLOCK_CHANNELS)
    normalized = (tl.load(features + offsets, valid, 0.0).to(tl.float32) - center) * inverse
    gradient = tl.load(d_output + offsets, valid, 0.0).to(tl.float32)
    gradient *= differentiate_activation(normalized * gamma + beta, NEGATIVE_SLOPE)
    gradient = inverse * (gradient * gamma - intercept - slope * normalized)
    if d_shortcut is not None:
        gradient += tl.load(d_shortcut + offsets, valid, 0.0).to(tl.float32)
    tl.store(d_features + offsets, gradient, valid)


@triton.jit(do_not_specialize=COUNTS)
def add_bias(
    features: tl.tensor,
    bias: tl.tensor,
    shortcut: tl.tensor | None,
    output: tl.tensor,
    row_count: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    offsets, valid = locate_block(
        tl.program_id(0) * BLOCK_ROWS, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS
    )
    total = tl.load(features + offsets, valid, 0.0).to(tl.float32) + load_row(
        bias, 0, CHANNELS, BLOCK_CHANNELS
    )
    if shortcut is not None:
        total += tl.load(shortcut + offsets, valid, 0.0).to(tl.float32)
    tl.store(output + offsets, total, valid)


@triton.jit(do_not_specialize=COUNTS)
def reduce_columns(
    features: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    split_size: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """`sums` is [splits, CHANNELS], for a single sample."""
    totals = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    begin = tl.program_id(0) * split_size
    for start in range(begin, tl.minimum(begin + split_size, row_count), BLOCK_ROWS):
        offsets, valid = locate_block(start, row_count, CHANNELS, BLOCK_CHANNELS, BLOCK_ROWS)
        totals += tl.load(features + offsets, valid, 0.0).to(tl.float32)
    store_row(sums, tl.program_id(0), tl.sum(totals, 0, keep_dims=True), CHANNELS, BLOCK_CHANNELS)
