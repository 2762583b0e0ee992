"""A DenseNet that computes only the kept patches.

It means what a masked dense network means: a hidden position is zero at the input of each convolution and
pool, and is left out of the batch statistics. The parameters are those of timm's DenseNet, which runs whole
frames. The packed pass always uses the batch's own statistics and leaves the running ones alone.

This PyTorch path is also the reference for the Triton kernels in `kernels/densenet`. `torch.compile` skips
both, because it would compile DenseNet-121's 58 layers one by one.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.densenet.support import list_levels, select_densenet_kernels
from echo_pretrain.nets.backbone import Backbone
from echo_pretrain.nets.packed_block import packed_block
from echo_pretrain.nets.packed_conv import as_patches, as_rows
from echo_pretrain.nets.packed_layer import EPS, scale_and_shift
from echo_pretrain.nets.patch_layout import PatchLayout


def densenet_stride(blocks: int) -> int:
    return 2 ** (blocks + 1)


class PackedDenseNet(Backbone):
    def forward(self, pixels: Tensor) -> Tensor:
        # In training this is timm's network, which updates its running statistics.
        stages = None if self.training else self._run_kernels(pixels, all_stages=False)
        return stages[-1] if stages else super().forward(pixels)

    @torch.compiler.disable
    def patches(self, pixels: Tensor, kept: Tensor, patch: int) -> Tensor:
        layers = self.net.features
        if select_densenet_kernels(layers, pixels, kept.numel() * patch**2):
            from echo_pretrain.kernels.densenet.encoder import encode_patches

            return encode_patches(layers, pixels, kept, patch)
        layout = PatchLayout(kept, (pixels.shape[2] // patch, pixels.shape[3] // patch))
        rows, side = _stem(layers, pixels, layout, patch), patch // 4
        for block, transition in list_levels(layers):
            norm = transition.norm if transition else layers.norm5
            rows = _activate(norm, packed_block(block, rows, side, layout.neighbours(side)))
            if transition:
                rows, side = _transition(transition, as_patches(rows, side)), side // 2
        return rows.view(*kept.shape, side * side, -1).mean(2)

    @torch.compiler.disable
    def stages(self, pixels: Tensor, all_stages: bool = True) -> list[Tensor]:
        """In training the blocks run packed, which keeps a third of the activations."""
        return self._run_kernels(pixels, all_stages) or self._run_reference(pixels)

    def _run_kernels(self, pixels: Tensor, all_stages: bool) -> list[Tensor] | None:
        """None if the kernels do not serve this call."""
        layers = self.net.features
        # They neither estimate running statistics nor back-propagate through them.
        needs_reference = not self.training and (layers.norm0.training or torch.is_grad_enabled())
        if needs_reference or not select_densenet_kernels(layers, pixels, pixels[:, 0].numel()):
            return None
        from echo_pretrain.kernels.densenet.encoder import encode_frames

        return encode_frames(layers, pixels, self.training, all_stages)

    def _run_reference(self, pixels: Tensor) -> list[Tensor]:
        layers = self.net.features
        stem = layers.conv0(self._as_input(pixels))
        stem = _normalize_stem(layers, stem).relu_() if self.training else layers.norm0(stem)
        features, stages = layers.pool0(stem), [stem]
        for block, transition in list_levels(layers):
            norm, side = transition.norm if transition else layers.norm5, features.shape[-1]
            if self.training:
                rows = packed_block(block, as_rows(features), side)
                stages.append(as_patches(_activate(norm, rows), side))
            else:
                stages.append(norm(block(features)))
            if transition:
                features = as_patches(_transition(transition, stages[-1]), side // 2)
        return stages


def _normalize_stem(layers: Any, features: Tensor) -> Tensor:
    return F.batch_norm(features, None, None, layers.norm0.weight, layers.norm0.bias, training=True, eps=EPS)


def _stem(layers: Any, pixels: Tensor, layout: PatchLayout, patch: int) -> Tensor:
    # A 7x7 kernel at stride 2 reaches three pixels before a patch and two after it.
    windows = layout.widen(layout.cut(pixels.permute(0, 2, 3, 1)), before=3, after=2)
    rows = as_rows(F.conv2d(windows.permute(0, 3, 1, 2), layers.conv0.weight, stride=2))
    rows = _normalize_stem(layers, rows)
    widened = rows.index_select(0, layout.pooling_rows(patch // 2))
    # ReLU and max commute, and pooling first leaves a quarter of the rows.
    return as_rows(F.max_pool2d(as_patches(widened, patch // 2 + 1), 3, stride=2)).relu()


def _activate(norm: Any, normalised: Tensor) -> Tensor:
    """What remains of batch normalisation and ReLU after a packed block."""
    return scale_and_shift(normalised, norm.weight, norm.bias).relu_()


def _transition(transition: Any, activated: Tensor) -> Tensor:
    """Pooling before the 1x1 convolution gives the same result for a quarter of the work."""
    return F.linear(as_rows(F.avg_pool2d(activated, 2)), transition.conv.weight.flatten(1))
