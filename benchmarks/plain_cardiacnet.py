"""CardiacNet's networks from stock PyTorch layers: the benchmark's peer, and the tests' reference."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from echo_pretrain.kernels.conv3d import FullConv
from echo_pretrain.kernels.video_layers import NormSiLU, Upsample, group_count
from echo_pretrain.methods.cardiacnet import CardiacNet
from echo_pretrain.nets.clip_autoencoder import Generator, Residual, Standardise
from echo_pretrain.nets.clip_discriminator import NEGATIVE_SLOPE, NormLeakyReLU


class Block(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class PlainGenerator(Generator):
    """The `paper` design, written out as released."""

    def __init__(self, ours: Generator, channels: int, widths: Sequence[int]) -> None:
        """With a copy of the weights of `ours`, and its codebook."""
        nn.Module.__init__(self)
        down: list[nn.Module] = [Standardise(), _conv(channels, widths[0])]
        for narrow, wide in pairwise(widths):
            down += [_conv(narrow, wide, stride=2), _build_block(wide)]
        up = _norm(widths[-1])
        for wide, narrow in pairwise(reversed(widths)):
            up += [_build_upsample(), _conv(wide, narrow), _build_block(narrow), _build_block(narrow)]
        self.encoder = nn.Sequential(*down, *_norm(widths[-1]), _conv(widths[-1], widths[-1]))
        self.codebook = ours.codebook
        self.decoder = nn.Sequential(*up, *_norm(widths[0]), _conv(widths[0], channels))
        with torch.no_grad():
            for plain, weight in zip(self.parameters(), in_running_order(ours), strict=True):
                plain.data = weight.clone()


def convert_to_stock_layers(method: CardiacNet) -> CardiacNet:
    """A copy of `method`, of either design, whose generators and discriminators are stock layers.

    The weights are equal and contiguous. The losses, codebooks and banks are those of `method`.
    """
    plain = deepcopy(method)
    for name in "ab":
        generator = getattr(plain.generators, name)
        if plain.config.design == "paper":
            generator = PlainGenerator(generator, plain.inputs.channels, plain.config.widths)
        setattr(plain.generators, name, _replace_layers(generator))
    if plain.discriminators is not None:
        _replace_layers(plain.discriminators)
    return plain


def _replace_layers(module: Any) -> nn.Module:
    """The stock equivalent of `module`, which shares its parameters."""
    if isinstance(module, nn.Conv2d | nn.Conv3d):
        stock: Any = nn.Conv2d if isinstance(module, nn.Conv2d) else nn.Conv3d
        sizes = (module.in_channels, module.out_channels, module.kernel_size, module.stride, module.padding)
        return _share_parameters(stock(*sizes, device="meta"), module)
    if isinstance(module, NormSiLU | NormLeakyReLU):
        norm = _share_parameters(nn.GroupNorm(module.num_groups, module.num_channels, module.eps), module)
        return nn.Sequential(
            norm, nn.SiLU() if isinstance(module, NormSiLU) else nn.LeakyReLU(NEGATIVE_SLOPE)
        )
    if isinstance(module, Upsample):
        return _build_upsample()
    if isinstance(module, nn.Sequential):
        container = Block if isinstance(module, Residual | Block) else nn.Sequential
        return container(*map(_replace_layers, module))
    for name, child in module.named_children():
        setattr(module, name, _replace_layers(child))
    return module


def _share_parameters(stock: nn.Module, ours: nn.Module) -> nn.Module:
    stock.weight = ours.weight
    stock.bias = ours.bias
    return stock


def in_running_order(module: nn.Module) -> list[Tensor]:
    """Parameters as a stock network lists them: a FullConv's norm comes before its own."""
    own = list(module.parameters(recurse=False))
    inner = [weight for child in module.children() for weight in in_running_order(child)]
    return [*inner, *own] if isinstance(module, FullConv) else [*own, *inner]


def _build_block(width: int) -> Block:
    return Block(*_norm(width), _conv(width, width), *_norm(width), _conv(width, width))


def _build_upsample() -> nn.Module:
    return nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear")


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv3d(inputs, outputs, 3, (1, stride, stride), 1)


def _norm(width: int) -> list[nn.Module]:
    return [nn.GroupNorm(group_count(width), width, eps=1e-6), nn.SiLU()]
