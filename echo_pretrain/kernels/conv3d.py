"""The released generator's 3x3x3 convolutions, rearranged for each kind of device.

Each has the parameters and the result of the stock layers that its docstring names. A CPU takes fewer
multiplications and less memory. A GPU is limited by memory traffic instead, so it convolves directly.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import get_compute_dtype, is_gpu_formulation
from echo_pretrain.kernels.convolution import Epilogue, convolve
from echo_pretrain.kernels.video_layers import NormSiLU, to_clips, to_frames, upsample_frames

# Winograd's F(4, 3) (Lavin and Gray, arXiv 1509.09308). These points round less than the usual 0, ±1 and ±2,
# and the transforms of input and output stay exact in 16 bits.
TILE, POINTS = 4, (0, 0.75, -0.75, 1.5, -1.5)
FEW_CHANNELS = 4
PADDING = (1, 1, 1)


class FullConv(nn.Module):
    """Conv3d, after GroupNorm and SiLU if `normalise`.

    A CPU keeps one tensor for the backward pass, not three, and Winograd's transform along time makes four
    frames from six 3x3 convolutions, not twelve. An export is left to its runtime.
    """

    def __init__(self, inputs: int, outputs: int, stride: int = 1, normalise: bool = False) -> None:
        super().__init__()
        self.stride = stride
        self.norm = NormSiLU(inputs) if normalise else None
        self.weight, self.bias = nn.Conv3d(inputs, outputs, 3).parameters()

    def forward(self, clips: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        """With an `epilogue`, as for `EpilogueConv`, the caller must already have applied `norm`."""
        stride = (1, self.stride, self.stride)
        if epilogue is not None:
            return epilogue(convolve(clips, self.weight, None, stride, PADDING), self.bias)
        if is_gpu_formulation(clips):
            return convolve(self.norm(clips) if self.norm else clips, self.weight, self.bias, stride, PADDING)
        clips = clips.to(get_compute_dtype(clips))
        clips, again = self.norm.with_recipe(clips) if self.norm else (clips, clips.detach)
        if torch.compiler.is_exporting():
            packed = clips.contiguous(memory_format=torch.channels_last_3d)
            return F.conv3d(packed, self.weight, self.bias, stride, PADDING)
        if min(self.weight.shape[:2]) > FEW_CHANNELS:
            return self._by_winograd(clips, again)
        with _rebuilt_for_backward(clips, again):
            return self._from_pixels(clips) if clips.shape[1] <= FEW_CHANNELS else self._to_pixels(clips)

    def _by_winograd(self, clips: Tensor, again: Callable[[], Tensor]) -> Tensor:
        batch, channels, frames, height, width = clips.shape
        spread, mix, collect = _winograd(frames)
        spread, collect = spread.to(clips.dtype), collect.to(clips.dtype)

        def transform(clips: Tensor) -> Tensor:
            rows = spread @ clips.permute(2, 0, 3, 4, 1).reshape(frames, -1)
            return rows.view(TILE + 2, -1, height, width, channels)

        points = transform(clips)
        with torch.autocast("cpu", enabled=False):
            kernels = torch.tensordot(mix.to(self.weight.dtype), self.weight.permute(2, 0, 3, 4, 1), 1)
        with _rebuilt_for_backward(points, lambda: transform(again())):
            products = [
                _conv_last(point, kernel, self.stride)
                for point, kernel in zip(points, kernels.to(clips.dtype), strict=True)
            ]
        output = collect @ torch.stack(products).view(collect.shape[1], -1)
        output = output.view(frames, batch, *products[0].shape[1:]) + self.bias.to(output.dtype)
        return output.permute(1, 4, 0, 2, 3)

    # The vector units pad a few channels to sixteen, so the three frames ride in that padding.

    def _from_pixels(self, clips: Tensor) -> Tensor:
        threes = _with_neighbours(clips).flatten(0, 1).permute(0, 3, 1, 2)
        frames = F.conv2d(threes, self.weight.transpose(1, 2).flatten(1, 2), self.bias, self.stride, 1)
        return to_clips(frames, clips.shape[0])

    def _to_pixels(self, clips: Tensor) -> Tensor:
        frames = F.conv2d(to_frames(clips), self.weight.movedim(2, 0).flatten(0, 1), None, self.stride, 1)
        before, now, after = F.pad(to_clips(frames, clips.shape[0]), (0, 0, 0, 0, 1, 1)).chunk(3, 1)
        return before[:, :, :-2] + now[:, :, 1:-1] + after[:, :, 2:] + self.bias.view(-1, 1, 1, 1)


class UpConv(nn.Module):
    """Trilinear upsampling by (1, 2, 2), then Conv3d.

    Both are linear, so on a CPU each of the nine spatial taps mixes its channels on the small frames, at a
    quarter of the cost. Two thin matrix products then stretch, shift and add the taps.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Conv3d(inputs, outputs, 3).parameters()

    def forward(self, clips: Tensor) -> Tensor:
        clips = clips.to(get_compute_dtype(clips))
        if is_gpu_formulation(clips):
            return convolve(upsample_frames(clips), self.weight, self.bias, (1, 1, 1), PADDING)
        batch, _, frames, height, width = clips.shape
        threes, source = _with_neighbours(clips), clips.detach()
        with _rebuilt_for_backward(threes, lambda: _with_neighbours(source)):
            taps = F.linear(threes, self.weight.permute(4, 3, 0, 2, 1).reshape(-1, threes.shape[-1]))
        across, down = (_stretch(side, taps.dtype, taps.device) for side in (width, height))
        wide = _each(across, taps.reshape(batch * frames * height, 3 * width, -1))
        wide = wide.view(batch * frames, height, 2 * width, 3, -1).transpose(2, 3)
        tall = _each(down, wide.reshape(batch * frames, 3 * height, -1))
        output = tall.view(batch, frames, 2 * height, 2 * width, -1) + self.bias.to(tall.dtype)
        return output.permute(0, 4, 1, 2, 3)


def _conv_last(frames: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """A 3x3 convolution with channels as the last axis of everything."""
    return F.conv2d(frames.movedim(3, 1), kernel.movedim(3, 1), None, stride, 1).movedim(1, 3)


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


def _stretch(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[2 side, (side, 3 taps)]: linear upsampling along one axis, then each tap's shift over zero padding."""
    upsampled = F.interpolate(torch.eye(side, device=device)[None], scale_factor=2, mode="linear")[0]
    return F.pad(upsampled, (1, 1)).unfold(1, 3, 1).transpose(0, 1).flatten(1).to(dtype)


def _with_neighbours(clips: Tensor) -> Tensor:
    """[B, C, T, H, W] -> [B, T, H, W, 3 C]: the frame before, the frame itself and the frame after."""
    padded = F.pad(clips.permute(0, 2, 3, 4, 1), (0, 0, 0, 0, 0, 0, 1, 1))
    return torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], 4)


def _rebuilt_for_backward(tensor: Tensor, rebuild: Callable[[], Tensor]) -> AbstractContextManager[object]:
    """In here, autograd does not keep `tensor` or its views: the backward pass calls `rebuild` for them."""
    if not torch.is_grad_enabled():
        return nullcontext()
    address, once = tensor.untyped_storage().data_ptr(), cache(torch.no_grad()(rebuild))

    def pack(saved: Tensor) -> Any:
        if saved.untyped_storage().data_ptr() != address:
            return saved.detach()
        return saved.shape, saved.stride(), saved.storage_offset()

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else once().as_strided(*packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@cache
@torch.inference_mode(False)  # the cached tensors may serve training later
def _winograd(frames: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of input, kernel and output for a whole clip, its zero padding included."""
    points = torch.tensor(POINTS, dtype=torch.float64)

    def evaluate(terms: int) -> Tensor:
        """A polynomial's coefficients to its values at the points, and at infinity."""
        return torch.cat([torch.vander(points, terms, increasing=True), torch.eye(terms)[-1:]])

    # Moving these divisors to the kernel leaves short binary fractions in the input's transform.
    divisors = F.pad((points[:, None] - points + torch.eye(len(points))).prod(1), (0, 1), value=1)[:, None]
    tiles = -(-frames // TILE)
    windows = torch.eye(tiles * TILE + 2, dtype=points.dtype).unfold(0, TILE + 2, TILE)[:, 1 : frames + 1]
    spread = torch.einsum("pw,ntw->pnt", evaluate(TILE + 2).inverse().T * divisors, windows).flatten(0, 1)
    collect = torch.einsum("pf,nm->nfpm", evaluate(TILE), torch.eye(tiles, dtype=points.dtype))
    return spread, evaluate(3) / divisors, collect.reshape(tiles * TILE, -1)[:frames]
