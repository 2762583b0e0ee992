"""Device functions that the DenseNet's kernels share. A tile is [rows, channels] of a feature map."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

EPS = tl.constexpr(1e-5)


class Norm(NamedTuple):
    """One BatchNorm's vectors, each starting at the first channel that the kernel reads."""

    mean: Any
    invstd: Any
    gamma: Any
    beta: Any


@triton.jit
def multiply_tiles(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Three TF32 products keep fp32's accuracy on tensor cores. The option does not affect bf16."""
    return tl.dot(left, right, accumulator, input_precision="tf32x3")


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def split_rows(rows: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's patch index, and its y and x within that patch."""
    return rows // (HEIGHT * WIDTH), rows // WIDTH % HEIGHT, rows % WIDTH


@triton.jit
def find_neighbors(
    table: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    dy: tl.tensor,
    dx: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at offset (dy, dx), each -1 to 1, and whether they exist.

    `table` is [patch_count, 9]: the index of each patch's 3x3 neighbors, or -1 where masked or outside the
    frame. It is None for whole frames.
    """
    patches, y, x = split_rows(rows, HEIGHT, WIDTH)
    y += dy + HEIGHT
    x += dx + WIDTH
    if table is None:
        neighbors = rows + dy * WIDTH + dx
        present = valid & (y >= HEIGHT) & (y < 2 * HEIGHT) & (x >= WIDTH) & (x < 2 * WIDTH)
    else:
        patches = tl.load(table + patches * 9 + y // HEIGHT * 3 + x // WIDTH, valid, -1)
        neighbors = patches * (HEIGHT * WIDTH) + y % HEIGHT * WIDTH + x % WIDTH
        present = patches >= 0
    return neighbors, present


@triton.jit
def load_affine(norm: Norm, channels: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale and shift, each [1, channels], that apply `norm`."""
    scale = tl.load(norm.gamma + channels, valid, 0.0) * tl.load(norm.invstd + channels, valid, 0.0)
    shift = tl.load(norm.beta + channels, valid, 0.0) - tl.load(norm.mean + channels, valid, 0.0) * scale
    return scale[None, :], shift[None, :]


@triton.jit
def normalize_tile(values: tl.tensor, norm: Norm, channels: tl.tensor, valid: tl.tensor) -> tl.tensor:
    mean = tl.load(norm.mean + channels, valid, 0.0)
    return (values - mean[None, :]) * tl.load(norm.invstd + channels, valid, 0.0)[None, :]


@triton.jit
def store_tile(
    output: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Store `values`, and return the column sums of the rounded values and of their squares."""
    rounded = values.to(output.dtype.element_ty)
    tl.store(output + rows[:, None] * stride + channels[None, :], rounded, valid[:, None])
    stored = tl.where(valid[:, None], rounded.to(tl.float32), 0.0)
    return tl.sum(stored, 0), tl.sum(stored * stored, 0)


@triton.jit
def store_partials(
    partials: tl.tensor,
    split: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> None:
    """`partials` is [split_count, 2, width], or None where running statistics make the sums unnecessary."""
    if partials is not None:
        tl.store(partials + split * 2 * width + channels, first, channels < width)
        tl.store(partials + (split * 2 + 1) * width + channels, second, channels < width)


@triton.jit
def sum_partials(
    partials: tl.tensor, split_count: tl.tensor, width: tl.tensor, channels: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    splits = tl.arange(0, SPLITS)[:, None]
    pointers = partials + splits * 2 * width + channels[None, :]
    valid = splits < split_count
    return tl.sum(tl.load(pointers, valid, 0.0), 0), tl.sum(tl.load(pointers + width, valid, 0.0), 0)
