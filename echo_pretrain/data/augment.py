"""From decoded frames to a network's input, a batch at a time, on the training device."""

from math import gcd

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.data.config import AugmentConfig, Inputs
from echo_pretrain.upload import upload


def resize(frames: Tensor, inputs: Inputs) -> Tensor:
    """uint8 [B, T, H, W, C] to float32 [B, C, T, side, side] in 0..1, before any crop."""
    side = inputs.resize or inputs.size
    images = frames.flatten(0, 1).permute(0, 3, 1, 2)
    if images.shape[-2:] != (side, side):
        images = _resized(images, side)
    clips = images.unflatten(0, frames.shape[:2]).transpose(1, 2)
    return clips.to(torch.float32, memory_format=torch.contiguous_format).div_(255)


def _resized(images: Tensor, side: int) -> Tensor:
    count, channels = images.shape[:2]
    if images.is_cuda:  # only the CPU resizes uint8, and there it is the faster way
        images = images.float()
    elif channels == 1:  # its kernel takes four channels for the price of one
        images = images[:, 0].unflatten(0, (-1, gcd(count, 4)))
    resized = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
    return resized.reshape(count, channels, side, side)


def blank_cells(frames: Tensor, cells: np.ndarray) -> Tensor:
    """Zero each pixel of uint8 `frames` [B, T, H, W, C] that a nonzero one of `cells` [B, h, w] touches."""
    if not cells.any():
        return frames
    is_blank = F.adaptive_max_pool2d(upload(cells, frames.device).float(), list(frames.shape[2:4]))
    return frames * (is_blank == 0)[:, None, :, :, None]


def centre_crop(clips: Tensor, size: int) -> Tensor:
    start = (clips.shape[-1] - size) // 2
    return clips[..., start : start + size, start : start + size].contiguous()


def augment(clips: Tensor, size: int, config: AugmentConfig, uniforms: np.ndarray) -> Tensor:
    """[B, C, T, side, side] to [B, C, T, size, size]. Each sample has its own row of uniforms, in 0..1."""
    if clips.shape[-1] != size or any(
        [config.zoom, config.rotate, config.shift, config.flip_x, config.flip_y]
    ):
        grid = _grid(clips, clips.shape[-1], size, config, uniforms)
        clips = F.grid_sample(clips.flatten(1, 2), grid, align_corners=False).unflatten(1, clips.shape[1:3])
    if config.gain or config.gamma:
        factors = (1 + np.array([config.gain, config.gamma])) ** (2 * uniforms[:, 8:10] - 1)
        gain, gamma = _on_device(factors.T, clips).view(2, -1, 1, 1, 1, 1)
        clips = clips.pow(gamma).mul_(gain).clamp_(max=1)
    return clips


def move_masks(masks: Tensor, inputs: Inputs, config: AugmentConfig, uniforms: np.ndarray) -> Tensor:
    """Stored labels [B, H, W] to [B, size, size], where `resize` and `augment` put their frames."""
    grid = _grid(masks, inputs.resize or inputs.size, inputs.size, config, uniforms)
    return F.grid_sample(masks[:, None].float(), grid, "nearest", align_corners=False)[:, 0].to(torch.uint8)


def _grid(like: Tensor, side: int, size: int, config: AugmentConfig, uniforms: np.ndarray) -> Tensor:
    """`F.affine_grid`, stored as two planes: far quicker to make, and twice as quick to sample with."""
    maps = _on_device(_affine_maps(side, size, config, uniforms[:, :8]), like)
    across, down, offset = maps[..., None, None].unbind(2)
    centres = (2 * torch.arange(size, device=like.device) + 1) / size - 1
    return ((across * centres + offset) + down * centres[:, None]).permute(0, 2, 3, 1)


def _affine_maps(side: int, size: int, config: AugmentConfig, uniforms: np.ndarray) -> np.ndarray:
    """[B, 2, 3]: from output to input coordinates, both in -1..1."""
    crop, signed = uniforms[:, :2], 2 * uniforms[:, 2:] - 1
    shift, (zoom, angle), flips = signed[:, :2], signed[:, 2:4].T, signed[:, 4:]
    # A crop starts on a whole pixel, so that alone it blurs nothing.
    corner = np.floor(crop * (side - size + 1))
    centre = (2 * corner + size) / side - 1 + 2 * config.shift * shift * size / side
    scale = size / side * (1 + config.zoom) ** zoom
    cos, sin = np.cos(np.radians(config.rotate * angle)), np.sin(np.radians(config.rotate * angle))
    mirror = np.where((flips < 0) & [config.flip_x, config.flip_y], -1, 1)
    linear = (scale * np.array([[cos, -sin], [sin, cos]])).transpose(2, 0, 1) * mirror[:, None]
    return np.concatenate([linear, centre[..., None]], axis=2)


def _on_device(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(np.ascontiguousarray(values, np.float32), like.device)
