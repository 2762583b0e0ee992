"""The two convolutions of a dense layer: features -> 1x1 -> bottleneck -> 3x3 -> new features."""

import triton
import triton.language as tl

from echo_pretrain.kernels.densenet.tiles import (
    Norm,
    find_neighbors,
    load_affine,
    multiply_tiles,
    normalize_tile,
    relu,
    store_partials,
    store_tile,
)


@triton.jit(do_not_specialize=["row_count"])
def conv1x1_forward(
    features: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    norm: Norm,
    weight: tl.tensor,
    bottleneck: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    BOTTLENECK: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """BatchNorm, ReLU and the product of the first `width` channels with `weight` [BOTTLENECK, width]."""
    outputs = tl.arange(0, BOTTLENECK)
    total = tl.zeros([BOTTLENECK], tl.float32)
    square = tl.zeros([BOTTLENECK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        accumulator = tl.zeros([ROWS, BOTTLENECK], tl.float32)
        for start in range(0, width, CHANNELS):
            channels = start + tl.arange(0, CHANNELS)
            inside = channels < width
            scale, shift = load_affine(norm, channels, inside)
            offsets = rows[:, None] * stride + channels[None, :]
            values = tl.load(features + offsets, valid[:, None] & inside[None, :], 0.0)
            kernel = tl.load(weight + outputs[None, :] * width + channels[:, None], inside[:, None], 0.0)
            activated = relu(values.to(tl.float32) * scale + shift).to(kernel.dtype)
            accumulator = multiply_tiles(activated, kernel, accumulator)
        first, second = store_tile(bottleneck, BOTTLENECK, rows, valid, outputs, accumulator)
        total += first
        square += second
    store_partials(partials, tl.program_id(0), BOTTLENECK, outputs, total, square)


@triton.jit(do_not_specialize=["row_count"])
def conv3x3_forward(
    activated: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    output: tl.tensor,
    stride: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BOTTLENECK: tl.constexpr,
    GROWTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`weight` is [9, BOTTLENECK, GROWTH]. Activating in a separate pass beats doing it for nine taps."""
    inputs = tl.arange(0, BOTTLENECK)
    outputs = tl.arange(0, GROWTH)
    total = tl.zeros([GROWTH], tl.float32)
    square = tl.zeros([GROWTH], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        accumulator = tl.zeros([ROWS, GROWTH], tl.float32)
        for tap in range(9):
            sources, present = find_neighbors(table, rows, valid, tap // 3 - 1, tap % 3 - 1, HEIGHT, WIDTH)
            offsets = sources[:, None] * BOTTLENECK + inputs[None, :]
            values = tl.load(activated + offsets, present[:, None], 0.0)
            kernel = tl.load(weight + (tap * BOTTLENECK + inputs[:, None]) * GROWTH + outputs[None, :])
            accumulator = multiply_tiles(values, kernel, accumulator)
        first, second = store_tile(output, stride, rows, valid, outputs, accumulator)
        total += first
        square += second
    store_partials(partials, tl.program_id(0), GROWTH, outputs, total, square)


@triton.jit(do_not_specialize=["row_count"])
def conv3x3_backward_input(
    d_output: tl.tensor,
    bottleneck: tl.tensor,
    norm: Norm,
    weight: tl.tensor,
    table: tl.tensor,
    d_normalized: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BOTTLENECK: tl.constexpr,
    GROWTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A gather with the mirrored taps, followed by the backward pass of ReLU and of `norm`'s affine map."""
    inputs = tl.arange(0, BOTTLENECK)
    outputs = tl.arange(0, GROWTH)
    d_beta = tl.zeros([BOTTLENECK], tl.float32)
    d_gamma = tl.zeros([BOTTLENECK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        offsets = rows[:, None] * BOTTLENECK + inputs[None, :]
        accumulator = tl.zeros([ROWS, BOTTLENECK], tl.float32)
        for tap in range(9):
            sources, present = find_neighbors(table, rows, valid, 1 - tap // 3, 1 - tap % 3, HEIGHT, WIDTH)
            upstream = tl.load(d_output + sources[:, None] * GROWTH + outputs[None, :], present[:, None], 0.0)
            kernel = tl.load(weight + (tap * BOTTLENECK + inputs[None, :]) * GROWTH + outputs[:, None])
            accumulator = multiply_tiles(upstream, kernel, accumulator)
        scale, shift = load_affine(norm, inputs, inputs < BOTTLENECK)
        values = tl.load(bottleneck + offsets, valid[:, None], 0.0).to(tl.float32)
        gradient = tl.where(values * scale + shift > 0, accumulator, 0.0)
        tl.store(d_normalized + offsets, gradient * tl.load(norm.gamma + inputs)[None, :], valid[:, None])
        d_beta += tl.sum(gradient, 0)
        d_gamma += tl.sum(gradient * normalize_tile(values, norm, inputs, inputs < BOTTLENECK), 0)
    store_partials(partials, tl.program_id(0), BOTTLENECK, inputs, d_beta, d_gamma)


@triton.jit(do_not_specialize=["row_count"])
def conv3x3_backward_weight(
    d_output: tl.tensor,
    bottleneck: tl.tensor,
    norm: Norm,
    table: tl.tensor,
    d_weight: tl.tensor,
    row_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BOTTLENECK: tl.constexpr,
    GROWTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`d_weight` is [split_count, 9, GROWTH, BOTTLENECK].

    The tap is the fastest grid axis, so that nine programs share each tile of `bottleneck` in the L2 cache.
    """
    tap = tl.program_id(0)
    split = tl.program_id(1)
    inputs = tl.arange(0, BOTTLENECK)
    outputs = tl.arange(0, GROWTH)
    scale, shift = load_affine(norm, inputs, inputs < BOTTLENECK)
    accumulator = tl.zeros([BOTTLENECK, GROWTH], tl.float32)
    for tile in range(split, tl.cdiv(row_count, ROWS), tl.num_programs(1)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = rows < row_count
        sources, present = find_neighbors(table, rows, valid, 1 - tap // 3, 1 - tap % 3, HEIGHT, WIDTH)
        upstream = tl.load(d_output + sources[:, None] * GROWTH + outputs[None, :], present[:, None], 0.0)
        values = tl.load(bottleneck + rows[:, None] * BOTTLENECK + inputs[None, :], valid[:, None], 0.0)
        activated = relu(values.to(tl.float32) * scale + shift).to(upstream.dtype)
        accumulator = multiply_tiles(tl.trans(activated), upstream, accumulator)
    offsets = ((split * 9 + tap) * GROWTH + outputs[None, :]) * BOTTLENECK + inputs[:, None]
    tl.store(d_weight + offsets, accumulator)


@triton.jit(do_not_specialize=["row_count"])
def conv1x1_backward(
    d_bottleneck: tl.tensor,
    features: tl.tensor,
    d_normalized: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    norm: Norm,
    weight: tl.tensor,
    d_weight: tl.tensor,
    partials: tl.tensor,
    row_count: tl.tensor,
    BOTTLENECK: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """One pass over `features` gives the weight, gamma and beta gradients, and adds to `d_normalized`."""
    split = tl.program_id(1)
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    outputs = tl.arange(0, BOTTLENECK)
    inside = channels < width
    scale, shift = load_affine(norm, channels, inside)
    weight_offsets = outputs[:, None] * width + channels[None, :]
    kernel = tl.load(weight + weight_offsets, inside[None, :], 0.0)
    accumulator = tl.zeros([BOTTLENECK, CHANNELS], tl.float32)
    d_beta = tl.zeros([ROWS, CHANNELS], tl.float32)
    d_gamma = tl.zeros([ROWS, CHANNELS], tl.float32)
    for tile in range(split, tl.cdiv(row_count, ROWS), tl.num_programs(1)):
        rows = tile * ROWS + tl.arange(0, ROWS)
        valid = (rows < row_count)[:, None]
        offsets = rows[:, None] * stride + channels[None, :]
        upstream = tl.load(d_bottleneck + rows[:, None] * BOTTLENECK + outputs[None, :], valid, 0.0)
        values = tl.load(features + offsets, valid & inside[None, :], 0.0).to(tl.float32)
        previous = tl.load(d_normalized + offsets, valid & inside[None, :], 0.0).to(tl.float32)
        activated = relu(values * scale + shift)
        accumulator = multiply_tiles(tl.trans(upstream), activated.to(kernel.dtype), accumulator)
        gradient = tl.where(activated > 0, multiply_tiles(upstream, kernel, None), 0.0)
        gamma = tl.load(norm.gamma + channels, inside, 0.0)[None, :]
        tl.store(d_normalized + offsets, previous + gradient * gamma, valid & inside[None, :])
        d_beta += gradient
        d_gamma += gradient * normalize_tile(values, norm, channels, inside)
    tl.store(d_weight + split * BOTTLENECK * width + weight_offsets, accumulator, inside[None, :])
    store_partials(partials, split, width, channels, tl.sum(d_beta, 0), tl.sum(d_gamma, 0))
