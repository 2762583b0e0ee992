"""The host's side of BatchNorm: statistics from partial sums, and the backward pass through them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from echo_pretrain.kernels.densenet import norm_kernels as kernels
from echo_pretrain.kernels.densenet.launch import Launch, plan_launch
from echo_pretrain.kernels.densenet.support import CHANNEL_MULTIPLE
from echo_pretrain.kernels.densenet.tiles import EPS, Norm


def allocate_statistics(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def allocate_partials(like: Tensor, launch: Launch, width: int) -> Tensor:
    return allocate_statistics(like, launch.split_count, 2, width)


def get_running_statistics(modules: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    """The mean and inverse standard deviation of each BatchNorm module in evaluation mode."""
    variances = torch.cat([module.running_var for module in modules])
    invstds = (variances + EPS.value).rsqrt().split([module.num_features for module in modules])
    return [(module.running_mean, invstd) for module, invstd in zip(modules, invstds, strict=True)]


def finalize_statistics(partials: Tensor | None, row_count: int, mean: Tensor, invstd: Tensor) -> None:
    """Fill the first channels of `mean` and `invstd`, unless running statistics left `partials` None."""
    if partials is not None:
        split_count, _, width = partials.shape
        kernels.finalize_statistics[(width // CHANNEL_MULTIPLE,)](
            partials, split_count, width, row_count, mean, invstd, **_get_finalize_options(split_count)
        )


def finalize_gradients(partials: Tensor, gamma: Tensor, sums: Tensor, accumulate: bool) -> list[Tensor]:
    """The gradients of gamma and beta. Fills `sums` [2, channels] for `normalize_backward`, or adds to it."""
    split_count, _, width = partials.shape
    gradients = [torch.empty_like(gamma), torch.empty_like(gamma)]
    kernels.finalize_gradients[(width // CHANNEL_MULTIPLE,)](
        partials,
        split_count,
        width,
        gamma,
        *gradients,
        *sums,
        accumulate,
        **_get_finalize_options(split_count),
    )
    return gradients


def normalize_backward(
    d_normalized: Tensor, features: Tensor, statistics: Iterable[Tensor], sums: Tensor
) -> Tensor:
    """The contiguous gradient of `features`, which may be a slice of the channels."""
    row_count, width = features.shape
    d_features = features.new_empty(row_count, width)
    launch = plan_launch(kernels.normalize_backward, row_count, width)
    kernels.normalize_backward[launch.split_count, launch.column_count](
        d_normalized, features, features.stride(0), *statistics, *sums, d_features, width, row_count,
        **launch.options,
    )  # fmt: skip
    return d_features


def activate(features: Tensor, norm: Norm, output: Tensor) -> Tensor:
    """BatchNorm and ReLU into `output`, which may be `features`."""
    row_count, width = features.shape
    launch = plan_launch(kernels.activate_forward, row_count)
    kernels.activate_forward[(launch.split_count,)](
        features, norm, output, row_count, width, **launch.options
    )
    return output


def _get_finalize_options(split_count: int) -> dict[str, int]:
    return {"SPLITS": next_power_of_2(split_count), "CHANNELS": CHANNEL_MULTIPLE}
