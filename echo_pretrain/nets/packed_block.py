"""A dense block on packed rows, with its backward pass written by hand.

Every layer of a dense block normalises the same earlier features, whose statistics never change. So each
feature is normalised once into one buffer, a layer applies only its own scale, shift and ReLU, and nothing
is concatenated. Only that buffer and the bottlenecks are kept for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from echo_pretrain.kernels.densenet.support import list_layer_parameters
from echo_pretrain.nets import packed_layer
from echo_pretrain.nets.packed_conv import Convolution, Scattered, Whole
from echo_pretrain.nets.packed_layer import Bottleneck, Layer, normalise, normalise_backward


def packed_block(block: Any, rows: Tensor, side: int, neighbours: Tensor | None = None) -> Tensor:
    """The output of a timm `DenseBlock` on [N, C] rows, already normalised for whatever reads it next.

    The rows are square patches with a table of `neighbours`, or else whole square maps.
    """
    return _PackedBlock.apply(rows, side, neighbours, torch.is_grad_enabled(), *list_layer_parameters(block))


class _PackedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, side: int, neighbours: Tensor | None, keep: bool, *parameters: Tensor
    ) -> Tensor:
        ctx.side = side
        ctx.parameter_count = len(parameters)
        outputs = _forward(rows, list(parameters), keep, side, neighbours)
        ctx.save_for_backward(neighbours, *parameters, *outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        neighbours, *saved = ctx.saved_tensors
        parameters, outputs = saved[: ctx.parameter_count], saved[ctx.parameter_count :]
        d_rows, *d_parameters = _backward(upstream[0], parameters, outputs, ctx.side, neighbours)
        return d_rows, None, None, None, *d_parameters


def _forward(
    rows: Tensor, parameters: list[Tensor], keep: bool, side: int, neighbours: Tensor | None
) -> list[Tensor]:
    """The features and their inverse spreads; then, with `keep`, each layer's `Bottleneck`."""
    layers, convolution = _grouped(Layer, parameters), _convolution(side, neighbours, rows.dtype)
    features, width = rows.new_empty(len(rows), _full_width(rows, layers)), rows.shape[1]
    kept: list[Tensor] = []
    with torch.autocast(rows.device.type, enabled=False):
        inverse_stds = [normalise(rows, features[:, :width])]
        for layer in layers:
            grown, bottleneck = packed_layer.forward(layer, features[:, :width], convolution)
            inverse_stds.append(normalise(grown, features[:, width : width + grown.shape[1]]))
            width += grown.shape[1]
            if keep:
                kept += bottleneck
    return [features, torch.cat(inverse_stds), *kept]


def _backward(
    upstream: Tensor,
    parameters: list[Tensor],
    outputs: list[Tensor],
    side: int,
    neighbours: Tensor | None,
) -> list[Tensor]:
    """The gradient of the rows, then of each parameter."""
    (features, inverse_std, *kept), convolution = outputs, _convolution(side, neighbours, outputs[0].dtype)
    layers = list(zip(_grouped(Layer, parameters), _grouped(Bottleneck, kept), strict=True))
    total, width = upstream.clone(memory_format=torch.contiguous_format), features.shape[1]
    gradients: list[Tensor] = []
    with torch.autocast(features.device.type, enabled=False):
        for layer, bottleneck in reversed(layers):
            own, earlier = slice(width - len(layer.kernel), width), slice(width - len(layer.kernel))
            d_grown = normalise_backward(total[:, own], features[:, own], inverse_std[own])
            gradients[:0] = packed_layer.backward(
                layer, features[:, earlier], convolution, bottleneck, d_grown, total[:, earlier]
            )
            width = own.start
        return [normalise_backward(total[:, :width], features[:, :width], inverse_std[:width]), *gradients]


def _convolution(side: int, neighbours: Tensor | None, dtype: torch.dtype) -> Convolution:
    return Whole(side) if neighbours is None else Scattered.of(neighbours, dtype)


def _full_width(rows: Tensor, layers: list[Layer]) -> int:
    return rows.shape[1] + sum(len(layer.kernel) for layer in layers)


def _grouped(kind: Any, tensors: Sequence[Tensor]) -> list[Any]:
    size = len(kind._fields)
    return [kind(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
