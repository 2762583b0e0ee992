"""One dense layer, forward and backward, on the buffers of its block."""

from typing import NamedTuple

import torch
from torch import Tensor

from echo_pretrain.kernels.densenet import batch_norm
from echo_pretrain.kernels.densenet import layer_kernels as kernels
from echo_pretrain.kernels.densenet.launch import plan_launch
from echo_pretrain.kernels.densenet.layout import Layout
from echo_pretrain.kernels.densenet.tiles import Norm


class Layer(NamedTuple):
    norm1: Norm
    weight1: Tensor
    """[bottleneck, input channels], in the type of the features."""

    norm2: Norm
    weight2: Tensor
    """[3, 3, bottleneck, growth], likewise."""


def run_layer_forward(
    layer: Layer, layout: Layout, features: Tensor, statistics: Tensor | None, keep_bottleneck: bool
) -> Tensor:
    """Append the layer's channels to `features`, and return the bottleneck.

    Args:
        statistics: [2, channels] of `features`, to be extended; None if the norms hold running statistics.
        keep_bottleneck: Leave it unnormalized for the backward pass, instead of activating it in place.
    """
    row_count, stride = features.shape
    bottleneck_width, width = layer.weight1.shape
    growth = layer.weight2.shape[3]
    bottleneck = features.new_empty(row_count, bottleneck_width)
    launch = plan_launch(kernels.conv1x1_forward, row_count, element_size=features.element_size())
    partials = (
        None if statistics is None else batch_norm.allocate_partials(features, launch, bottleneck_width)
    )
    kernels.conv1x1_forward[(launch.split_count,)](
        features, stride, width, layer.norm1, layer.weight1, bottleneck, partials, row_count,
        BOTTLENECK=bottleneck_width, **launch.options,
    )  # fmt: skip
    batch_norm.finalize_statistics(partials, row_count, layer.norm2.mean, layer.norm2.invstd)

    activated = torch.empty_like(bottleneck) if keep_bottleneck else bottleneck
    batch_norm.activate(bottleneck, layer.norm2, activated)
    launch = plan_launch(kernels.conv3x3_forward, row_count)
    partials = None if statistics is None else batch_norm.allocate_partials(features, launch, growth)
    kernels.conv3x3_forward[(launch.split_count,)](
        activated, layer.weight2, layout.table, features[:, width:], stride, partials, row_count,
        BOTTLENECK=bottleneck_width, GROWTH=growth, **layout.options, **launch.options,
    )  # fmt: skip
    if statistics is not None:
        batch_norm.finalize_statistics(partials, row_count, *statistics[:, width:])
    return bottleneck


def run_conv3x3_backward(
    layer: Layer, layout: Layout, d_output: Tensor, bottleneck: Tensor, d_weight_partials: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The gradient of `bottleneck`, and those of the second norm's parameters. Fills `d_weight_partials`."""
    row_count, width = bottleneck.shape
    sizes = {"BOTTLENECK": width, "GROWTH": d_output.shape[1], **layout.options}
    launch = plan_launch(kernels.conv3x3_backward_weight, row_count)
    kernels.conv3x3_backward_weight[9, launch.split_count](
        d_output,
        bottleneck,
        layer.norm2,
        layout.table,
        d_weight_partials,
        row_count,
        **sizes,
        **launch.options,
    )
    d_normalized = torch.empty_like(bottleneck)
    launch = plan_launch(kernels.conv3x3_backward_input, row_count)
    partials = batch_norm.allocate_partials(bottleneck, launch, width)
    kernels.conv3x3_backward_input[(launch.split_count,)](
        d_output, bottleneck, layer.norm2, layer.weight2, layout.table, d_normalized, partials, row_count,
        **sizes, **launch.options,
    )  # fmt: skip
    sums = batch_norm.allocate_statistics(bottleneck, 2, width)
    d_norm = batch_norm.finalize_gradients(partials, layer.norm2.gamma, sums, accumulate=False)
    return batch_norm.normalize_backward(d_normalized, bottleneck, layer.norm2[:2], sums), d_norm


def run_conv1x1_backward(
    layer: Layer, d_bottleneck: Tensor, features: Tensor, d_normalized: Tensor, sums: Tensor
) -> list[Tensor]:
    """The gradients of the first norm's parameters and of the weight. Adds to `d_normalized` and `sums`."""
    row_count, stride = features.shape
    bottleneck_width, width = layer.weight1.shape
    launch = plan_launch(kernels.conv1x1_backward, row_count, width)
    d_weight = batch_norm.allocate_statistics(features, launch.split_count, bottleneck_width, width, 1, 1)
    partials = batch_norm.allocate_partials(features, launch, width)
    kernels.conv1x1_backward[launch.column_count, launch.split_count](
        d_bottleneck, features, d_normalized, stride, width, layer.norm1, layer.weight1, d_weight, partials,
        row_count, BOTTLENECK=bottleneck_width, **launch.options,
    )  # fmt: skip
    return [
        *batch_norm.finalize_gradients(partials, layer.norm1.gamma, sums, accumulate=True),
        d_weight.sum(0),
    ]


def allocate_weight2_partials(layers: list[Layer], row_count: int) -> Tensor:
    """[layers, split_count, 3, 3, growth, bottleneck], so that one reduction serves a whole block."""
    bottleneck_width, growth = layers[0].weight2.shape[2:]
    split_count = plan_launch(kernels.conv3x3_backward_weight, row_count).split_count
    shape = len(layers), split_count, 3, 3, growth, bottleneck_width
    return batch_norm.allocate_statistics(layers[0].weight2, *shape)
