"""A dense block, with the BatchNorm, ReLU and average pool that follow it, as an autograd function.

All of its layers normalize the same earlier features, so in training each channel's statistics are computed
once, and BatchNorm's backward pass runs once per channel. Nothing is concatenated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from echo_pretrain.kernels.densenet import batch_norm, norm_kernels
from echo_pretrain.kernels.densenet.launch import plan_launch
from echo_pretrain.kernels.densenet.layer import (
    Layer,
    allocate_weight2_partials,
    run_conv1x1_backward,
    run_conv3x3_backward,
    run_layer_forward,
)
from echo_pretrain.kernels.densenet.layout import Layout
from echo_pretrain.kernels.densenet.support import list_layer_parameters
from echo_pretrain.kernels.densenet.tiles import Norm

PARAMETERS_PER_LAYER = 6


def run_block(block: Any, norm: Any, rows: Tensor, layout: Layout, pool_size: int, training: bool) -> Tensor:
    """Apply timm's `DenseBlock`, then `norm`, ReLU and the pool. `training` selects batch statistics."""
    running = None
    if not training:
        norms = [module for layer in block.values() for module in (layer.norm1, layer.norm2)]
        running = batch_norm.get_running_statistics([*norms, norm])
    parameters = [*list_layer_parameters(block), norm.weight, norm.bias]
    return _DenseBlock.apply(rows, layout, pool_size, running, torch.is_grad_enabled(), *parameters)


class _DenseBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        layout: Layout,
        pool_size: int,
        running: list[tuple[Tensor, Tensor]] | None,
        needs_gradients: bool,
        *parameters: Tensor,
    ) -> Tensor:
        row_count, input_width = rows.shape
        width = len(parameters[-1])
        weights1, weights2 = _cast_weights(parameters, rows.dtype)
        features = rows.new_empty(row_count, width)
        statistics = batch_norm.allocate_statistics(rows, 2, width)
        bottleneck_statistics = batch_norm.allocate_statistics(rows, len(weights2), 2, weights2.shape[3])
        pairs = running or _pair_statistics(statistics, bottleneck_statistics)
        layers, output_norm = _group_layers(parameters, weights1, weights2, pairs)

        launch = plan_launch(norm_kernels.copy_forward, row_count, input_width)
        partials = None if running else batch_norm.allocate_partials(rows, launch, input_width)
        norm_kernels.copy_forward[launch.split_count, launch.column_count](
            rows, features, width, input_width, partials, row_count, **launch.options
        )
        batch_norm.finalize_statistics(partials, row_count, *statistics)
        bottlenecks = []
        for layer in layers:
            bottleneck = run_layer_forward(
                layer, layout, features, None if running else statistics, needs_gradients
            )
            if needs_gradients:
                bottlenecks.append(bottleneck)

        output = rows.new_empty(layout.apply_pool(pool_size).row_count, width)
        launch = plan_launch(norm_kernels.pool_forward, len(output), width)
        norm_kernels.pool_forward[launch.split_count, launch.column_count](
            features,
            width,
            output_norm,
            output,
            len(output),
            POOL=pool_size,
            **layout.options,
            **launch.options,
        )
        ctx.layout = layout
        ctx.pool_size = pool_size
        ctx.save_for_backward(
            features, statistics, bottleneck_statistics, weights1, weights2, *bottlenecks, *parameters
        )
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        features, statistics, bottleneck_statistics, weights1, weights2, *saved = ctx.saved_tensors
        bottlenecks = saved[: len(weights2)]
        pairs = _pair_statistics(statistics, bottleneck_statistics)
        layers, output_norm = _group_layers(saved[len(weights2) :], weights1, weights2, pairs)
        row_count, width = features.shape
        d_normalized = torch.empty_like(features)
        sums = torch.empty_like(statistics)

        def finish_channels(start: int, stop: int) -> Tensor:
            """The gradient of these channels, once every layer that reads them has added its part."""
            buffers = d_normalized, features, statistics, sums
            return batch_norm.normalize_backward(*(buffer[:, start:stop] for buffer in buffers))

        launch = plan_launch(norm_kernels.pool_backward, row_count, width)
        partials = batch_norm.allocate_partials(features, launch, width)
        norm_kernels.pool_backward[launch.split_count, launch.column_count](
            d_outputs[0].contiguous(), features, width, output_norm, d_normalized, partials, row_count,
            POOL=ctx.pool_size, **ctx.layout.options, **launch.options,
        )  # fmt: skip
        d_output_norm = batch_norm.finalize_gradients(partials, output_norm.gamma, sums, accumulate=False)

        weight2_partials = allocate_weight2_partials(layers, row_count)
        d_layers: list[list[Tensor]] = []
        for index, layer in reversed(list(enumerate(layers))):
            input_width = layer.weight1.shape[1]
            d_bottleneck, d_norm2 = run_conv3x3_backward(
                layer,
                ctx.layout,
                finish_channels(input_width, width),
                bottlenecks[index],
                weight2_partials[index],
            )
            d_layers.insert(
                0, run_conv1x1_backward(layer, d_bottleneck, features, d_normalized, sums) + d_norm2
            )
            width = input_width
        d_weights2 = weight2_partials.sum(1).permute(0, 3, 4, 1, 2).contiguous()
        d_parameters = [
            gradient
            for d_layer, d_weight2 in zip(d_layers, d_weights2, strict=True)
            for gradient in (*d_layer, d_weight2)
        ]
        return finish_channels(0, width), None, None, None, None, *d_parameters, *d_output_norm


def _cast_weights(parameters: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All 1x1 weights as one vector, and all 3x3 weights as one tensor: two casts for the whole block."""
    weights1 = torch.cat([weight.flatten() for weight in parameters[2::PARAMETERS_PER_LAYER]])
    weights2 = torch.stack(list(parameters[5::PARAMETERS_PER_LAYER])).permute(0, 3, 4, 2, 1)
    return weights1.to(dtype), weights2.to(dtype, memory_format=torch.contiguous_format).contiguous()


def _pair_statistics(statistics: Tensor, bottleneck_statistics: Tensor) -> list[Any]:
    """The mean and inverse standard deviation of each norm, in the order in which they run."""
    shared = statistics.unbind()
    return [*(pair for own in bottleneck_statistics for pair in (shared, own.unbind())), shared]


def _group_layers(
    parameters: Sequence[Tensor], weights1: Tensor, weights2: Tensor, pairs: Sequence[tuple[Tensor, Tensor]]
) -> tuple[list[Layer], Norm]:
    """The layers, and the norm that follows them."""
    layers = []
    parts = weights1.split([weight.numel() for weight in parameters[2::PARAMETERS_PER_LAYER]])
    for index, (weight1, weight2) in enumerate(zip(parts, weights2, strict=True)):
        gamma1, beta1, _, gamma2, beta2 = parameters[index * PARAMETERS_PER_LAYER :][:5]
        norm1 = Norm(*pairs[2 * index], gamma1, beta1)
        norm2 = Norm(*pairs[2 * index + 1], gamma2, beta2)
        layers.append(Layer(norm1, weight1.view(len(gamma2), -1), norm2, weight2))
    return layers, Norm(*pairs[-1], *parameters[-2:])
