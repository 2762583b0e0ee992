"""The whole network. `layers` is timm's `DenseNet.features`, whose parameters are read as they are."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.backend import get_compute_dtype
from echo_pretrain.kernels.densenet.block import run_block
from echo_pretrain.kernels.densenet.layout import StemInput, lay_out_frames, lay_out_patches
from echo_pretrain.kernels.densenet.stem import run_stem
from echo_pretrain.kernels.densenet.support import list_levels


def encode_patches(layers: Any, pixels: Tensor, visible: Tensor, patch_size: int) -> Tensor:
    """[B, K, D]: the mean features of the patches `visible` [B, K], with the batch's statistics."""
    inputs = lay_out_patches(pixels.to(get_compute_dtype(pixels)), visible, patch_size)
    (maps,) = _encode(layers, inputs, training=True, all_stages=False)
    return maps.mean((2, 3)).unflatten(0, visible.shape)


def encode_frames(layers: Any, pixels: Tensor, training: bool, all_stages: bool) -> list[Tensor]:
    """The final feature map or, with `all_stages`, the last one at each resolution, finest first.

    Without `training`, the running statistics are used and there is no backward pass.
    """
    return _encode(layers, lay_out_frames(pixels.to(get_compute_dtype(pixels))), training, all_stages)


def _encode(layers: Any, inputs: StemInput, training: bool, all_stages: bool) -> list[Tensor]:
    rows, stem_stage = run_stem(layers, inputs, training, all_stages)
    layout = inputs.layout.apply_stride()
    stages = [] if stem_stage is None else [layout.view_as_maps(stem_stage)]
    layout = layout.apply_stride()
    for block, transition in list_levels(layers):
        norm = transition.norm if transition else layers.norm5
        is_stage = all_stages or not transition
        rows = run_block(block, norm, rows, layout, 1 if is_stage else 2, training)
        if is_stage:
            stages.append(layout.view_as_maps(rows))
        if transition:
            if is_stage:
                rows = F.avg_pool2d(stages[-1], 2).permute(0, 2, 3, 1).flatten(0, 2)
            # Pooling before the 1x1 convolution gives the same result for a quarter of the work.
            rows = F.linear(rows, transition.conv.weight.flatten(1))
            layout = layout.apply_pool(2)
    return stages
