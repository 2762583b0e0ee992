"""The stem as an autograd function."""

from typing import Any

import torch
from torch import Tensor

from echo_pretrain.kernels.densenet import batch_norm
from echo_pretrain.kernels.densenet import stem_kernels as kernels
from echo_pretrain.kernels.densenet.launch import plan_launch
from echo_pretrain.kernels.densenet.layout import StemInput
from echo_pretrain.kernels.densenet.tiles import Norm


def run_stem(
    layers: Any, inputs: StemInput, training: bool, with_stage: bool
) -> tuple[Tensor, Tensor | None]:
    """The pooled rows and, `with_stage`, the activations before pooling.

    Args:
        layers: timm's `DenseNet.features`.
        training: Use the batch's statistics instead of the running ones.
    """
    running = None if training else batch_norm.get_running_statistics([layers.norm0])[0]
    parameters = layers.conv0.weight, layers.norm0.weight, layers.norm0.bias
    return _Stem.apply(inputs, running, with_stage, torch.is_grad_enabled(), *parameters)


class _Stem(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: StemInput,
        running: tuple[Tensor, Tensor] | None,
        with_stage: bool,
        needs_gradients: bool,
        weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        pixels = inputs.pixels
        layout = inputs.layout.apply_stride()
        width = len(weight)
        features = pixels.new_empty(layout.row_count, width)
        statistics = batch_norm.allocate_statistics(pixels, 2, width)
        mean, invstd = running or statistics.unbind()
        norm = Norm(mean, invstd, gamma, beta)
        launch = plan_launch(kernels.stem_forward, layout.row_count)
        partials = None if running else batch_norm.allocate_partials(pixels, launch, width)
        kernels.stem_forward[(launch.split_count,)](
            pixels, inputs.origins, *_get_strides(pixels), weight.contiguous(), features, partials,
            layout.row_count, INPUTS=pixels.shape[1], CHANNELS=width, **layout.options, **launch.options,
        )  # fmt: skip
        batch_norm.finalize_statistics(partials, layout.row_count, *statistics)

        output = pixels.new_empty(layout.apply_stride().row_count, width)
        argmax = torch.empty_like(output, dtype=torch.int8) if needs_gradients else None
        launch = plan_launch(kernels.maxpool_forward, len(output))
        kernels.maxpool_forward[(launch.split_count,)](
            features, norm, layout.table, output, argmax, len(output),
            CHANNELS=width, **layout.options, **launch.options,
        )  # fmt: skip
        ctx.layout = layout
        ctx.save_for_backward(pixels, inputs.origins, features, statistics, argmax, gamma, beta)
        return output, batch_norm.activate(features, norm, torch.empty_like(features)) if with_stage else None

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, ...]:
        pixels, origins, features, statistics, argmax, gamma, beta = ctx.saved_tensors
        d_output, d_stage = (None if gradient is None else gradient.contiguous() for gradient in d_outputs)
        layout = ctx.layout
        norm = Norm(statistics[0], statistics[1], gamma, beta)
        row_count, width = features.shape
        d_normalized = torch.empty_like(features)
        launch = plan_launch(kernels.maxpool_backward, row_count)
        partials = batch_norm.allocate_partials(features, launch, width)
        kernels.maxpool_backward[(launch.split_count,)](
            d_output, d_stage, argmax, features, norm, layout.table, d_normalized,
            partials, row_count, CHANNELS=width, **layout.options, **launch.options,
        )  # fmt: skip
        sums = torch.empty_like(statistics)
        d_norm = batch_norm.finalize_gradients(partials, gamma, sums, accumulate=False)
        d_features = batch_norm.normalize_backward(d_normalized, features, statistics, sums)

        launch = plan_launch(kernels.stem_backward, row_count)
        d_weight = gamma.new_empty(launch.split_count, width, pixels.shape[1], 7, 7)
        kernels.stem_backward[launch.split_count, pixels.shape[1]](
            d_features, pixels, origins, *_get_strides(pixels), d_weight, row_count,
            CHANNELS=width, **layout.options, **launch.options,
        )  # fmt: skip
        return None, None, None, None, d_weight.sum(0), *d_norm


def _get_strides(pixels: Tensor) -> tuple[int, int]:
    """Between channels and between rows. `stride()` is arbitrary for a single channel."""
    return pixels.shape[2] * pixels.shape[3], pixels.shape[3]
