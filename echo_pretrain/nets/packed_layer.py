"""One dense layer on packed rows [N, C], forward and backward. Its inputs are already normalised."""

from typing import NamedTuple

import torch
from torch import Tensor

from echo_pretrain.nets.packed_conv import Convolution
from echo_pretrain.nets.product import product

EPS = 1e-5


class Layer(NamedTuple):
    """A dense layer's parameters, or their gradients."""

    scale1: Tensor
    shift1: Tensor
    squeeze: Tensor  # the 1x1 convolution, [bottleneck, C, 1, 1]
    scale2: Tensor
    shift2: Tensor
    kernel: Tensor  # the 3x3 convolution, [growth, bottleneck, 3, 3]


class Bottleneck(NamedTuple):
    """All that a layer keeps for its backward pass."""

    squeezed: Tensor
    mean: Tensor
    inverse_std: Tensor


def forward(layer: Layer, inputs: Tensor, convolution: Convolution) -> tuple[Tensor, Bottleneck]:
    """The new features, not yet normalised."""
    squeezed = product(_activate(inputs, layer.scale1, layer.shift1), _squeeze(layer, inputs).T)
    normalised, *statistics = _batch_norm(squeezed, layer.scale2, layer.shift2)
    return convolution.forward(_relu(normalised), layer.kernel), Bottleneck(squeezed, *statistics)


def backward(
    layer: Layer,
    inputs: Tensor,
    convolution: Convolution,
    kept: Bottleneck,
    d_grown: Tensor,
    d_inputs: Tensor,
) -> Layer:
    """The parameters' gradients. That of the inputs is added to `d_inputs`."""
    slope = layer.scale2 * kept.inverse_std
    bottleneck = _activate(kept.squeezed, slope, layer.shift2 - kept.mean * slope)
    d_bottleneck, d_kernel = convolution.backward(d_grown, bottleneck, layer.kernel)
    d_bottleneck = _relu_backward(d_bottleneck, bottleneck)
    d_squeezed, d_scale2, d_shift2 = _batch_norm_backward(d_bottleneck, kept, layer.scale2)
    activated = _activate(inputs, layer.scale1, layer.shift1)
    d_squeeze = product(d_squeezed.T, activated)
    d_activated = _relu_backward(product(d_squeezed, _squeeze(layer, inputs)), activated)
    d_inputs.addcmul_(d_activated, layer.scale1.to(inputs.dtype))
    d_shift1 = d_activated.sum(0)
    d_scale1 = d_activated.mul_(inputs).sum(0)
    gradients = d_scale1, d_shift1, d_squeeze, d_scale2, d_shift2, d_kernel
    return Layer(*map(_shaped_like, gradients, layer))


def normalise(rows: Tensor, into: Tensor) -> Tensor:
    """Batch normalisation without scale or shift. Gives the inverse spreads."""
    # A scale of ones keeps the statistics in fp32 when the rows are bf16.
    ones = rows.new_ones(rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
    normalised, _, inverse_std = _batch_norm(rows, ones, None)
    into.copy_(normalised)
    return inverse_std


def normalise_backward(gradient: Tensor, normalised: Tensor, inverse_std: Tensor) -> Tensor:
    """As if `normalised` had been the input, with mean 0 and spread 1, and `inverse_std` the scale."""
    unit = Bottleneck(normalised.contiguous(), torch.zeros_like(inverse_std), torch.ones_like(inverse_std))
    return _batch_norm_backward(gradient.contiguous(), unit, inverse_std)[0]


def scale_and_shift(normalised: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.to(normalised.dtype), normalised, scale.to(normalised.dtype))


def _activate(normalised: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return _relu(scale_and_shift(normalised, scale, shift))


def _relu(values: Tensor) -> Tensor:
    _signs(values).relu_()
    return values


def _relu_backward(gradient: Tensor, output: Tensor) -> Tensor:
    torch.ops.aten.threshold_backward(_signs(gradient), _signs(output), 0, grad_input=_signs(gradient))
    return gradient


def _signs(values: Tensor) -> Tensor:
    """A view with the same signs and zeros. A CPU converts bf16 to compare it, at five times the cost.

    This may turn a NaN into zero, but the block's output and gradients still show it.
    """
    return values.view(torch.int16) if values.dtype == torch.bfloat16 else values


def _batch_norm(rows: Tensor, scale: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    return torch.native_batch_norm(rows, scale, shift, None, None, True, 0.0, EPS)


def _batch_norm_backward(gradient: Tensor, kept: Bottleneck, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten.native_batch_norm_backward(
        gradient, kept.squeezed, scale, None, None, kept.mean, kept.inverse_std, True, EPS, [True] * 3
    )


def _squeeze(layer: Layer, like: Tensor) -> Tensor:
    return layer.squeeze.flatten(1).to(like.dtype)


def _shaped_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return parameter.new_empty(gradient.shape).copy_(gradient).view(parameter.shape)
