"""Triton kernels around a convolution: im2col, its transpose, and the layout of the weight.

`volume` is [B, T, H, W, CHANNELS]. `columns` is [B, T', H', W', COLUMNS]: each window's taps in row-major
order with their channels, then zeros. Each axis has a size, a window count, a kernel size, a stride and a
padding, all compile-time constants so that the divisions by them are cheap.
"""

import triton
import triton.language as tl


@triton.jit
def split_index(
    index: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The coordinates of a row-major index into [any, HEIGHT, WIDTH]."""
    return index // (HEIGHT * WIDTH), index // WIDTH % HEIGHT, index % WIDTH


@triton.jit
def find_pixel(
    window: tl.tensor, tap: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, the position that `tap` of `window` reads, and whether it is inside the volume."""
    position = window * STRIDE + tap - PADDING
    return position, (position >= 0) & (position < SIZE)


@triton.jit
def find_window(
    position: tl.tensor,
    step: tl.tensor,
    WINDOWS: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Along one axis, the `step`-th last window that reads `position`, its tap, and whether it exists."""
    window = (position + PADDING) // STRIDE - step
    tap = (position + PADDING) % STRIDE + step * STRIDE
    return window, tap, (window >= 0) & (window < WINDOWS) & (tap < KERNEL)


@triton.jit
def unfold_windows(
    volume: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    SIZE_T: tl.constexpr,
    SIZE_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    WINDOWS_T: tl.constexpr,
    WINDOWS_Y: tl.constexpr,
    WINDOWS_X: tl.constexpr,
    KERNEL_T: tl.constexpr,
    KERNEL_Y: tl.constexpr,
    KERNEL_X: tl.constexpr,
    STRIDE_T: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PADDING_T: tl.constexpr,
    PADDING_Y: tl.constexpr,
    PADDING_X: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Each row is one window."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    entries = tl.arange(0, BLOCK_COLUMNS)[None, :]
    frames, window_y, window_x = split_index(rows, WINDOWS_Y, WINDOWS_X)
    tap_t, tap_y, tap_x = split_index(entries // CHANNELS, KERNEL_Y, KERNEL_X)
    t, has_t = find_pixel(frames % WINDOWS_T, tap_t, SIZE_T, STRIDE_T, PADDING_T)
    y, has_y = find_pixel(window_y, tap_y, SIZE_Y, STRIDE_Y, PADDING_Y)
    x, has_x = find_pixel(window_x, tap_x, SIZE_X, STRIDE_X, PADDING_X)
    pixels = ((frames // WINDOWS_T * SIZE_T + t) * SIZE_Y + y) * SIZE_X + x
    present = (rows < row_count) & (tap_t < KERNEL_T) & has_t & has_y & has_x
    values = tl.load(volume + pixels * CHANNELS + entries % CHANNELS, present, 0.0)
    tl.store(columns + rows * COLUMNS + entries, values, (rows < row_count) & (entries < COLUMNS))


@triton.jit
def fold_windows(
    volume: tl.tensor,
    columns: tl.tensor,
    row_count: tl.tensor,
    SIZE_T: tl.constexpr,
    SIZE_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    WINDOWS_T: tl.constexpr,
    WINDOWS_Y: tl.constexpr,
    WINDOWS_X: tl.constexpr,
    KERNEL_T: tl.constexpr,
    KERNEL_Y: tl.constexpr,
    KERNEL_X: tl.constexpr,
    STRIDE_T: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PADDING_T: tl.constexpr,
    PADDING_Y: tl.constexpr,
    PADDING_X: tl.constexpr,
    CHANNELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Each row is one element of `volume`, and gathers from the windows that contain it."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    frames, y, x = split_index(rows // CHANNELS, SIZE_Y, SIZE_X)
    step_t, step_y, step_x = split_index(
        tl.arange(0, BLOCK_COLUMNS)[None, :], (KERNEL_Y - 1) // STRIDE_Y + 1, (KERNEL_X - 1) // STRIDE_X + 1
    )
    window_t, tap_t, has_t = find_window(frames % SIZE_T, step_t, WINDOWS_T, KERNEL_T, STRIDE_T, PADDING_T)
    window_y, tap_y, has_y = find_window(y, step_y, WINDOWS_Y, KERNEL_Y, STRIDE_Y, PADDING_Y)
    window_x, tap_x, has_x = find_window(x, step_x, WINDOWS_X, KERNEL_X, STRIDE_X, PADDING_X)
    windows = ((frames // SIZE_T * WINDOWS_T + window_t) * WINDOWS_Y + window_y) * WINDOWS_X + window_x
    entries = ((tap_t * KERNEL_Y + tap_y) * KERNEL_X + tap_x) * CHANNELS + rows % CHANNELS
    values = tl.load(columns + windows * COLUMNS + entries, (rows < row_count) & has_t & has_y & has_x, 0.0)
    tl.store(volume + rows, tl.sum(values.to(tl.float32), 1, keep_dims=True), rows < row_count)


@triton.jit
def transpose_matrices(
    source: tl.tensor,
    target: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """[count, ROWS, COLUMNS] -> [count, COLUMNS, ROWS], in the type of `target`."""
    start = tl.program_id(0) * (ROWS * COLUMNS)
    rows = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(2) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    valid = (rows < ROWS) & (columns < COLUMNS)
    tl.store(
        target + start + columns * ROWS + rows,
        tl.load(source + start + rows * COLUMNS + columns, valid),
        valid,
    )
