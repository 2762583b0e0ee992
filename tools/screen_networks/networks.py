"""The two U-Nets, their losses, and their export in a form that OpenCV runs."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from shards.sector.layout import INPUT_SIZE, Content


class ConvLayer(nn.Module):
    """Convolution, batch norm and ReLU. Residual if the shape is unchanged."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        kernel: tuple[int, int] = (3, 3),
        dilation: tuple[int, int] = (1, 1),
    ) -> None:
        super().__init__()
        padding = kernel[0] // 2 * dilation[0], kernel[1] // 2 * dilation[1]
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.is_residual = in_channels == out_channels and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.conv(x))
        return torch.relu_(y + x if self.is_residual else y)


class GlobalContext(nn.Module):
    """Adds a function of the whole picture's mean features to every position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(
            nn.Conv2d(channels, channels, 1), nn.ReLU(), nn.Conv2d(channels, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        # OpenCV cannot broadcast this addition, so the context is upsampled to the fixed size of `x`.
        height, width = (side / 32 for side in INPUT_SIZE[::-1])
        context = self.mix(functional.adaptive_avg_pool2d(x, 1))
        return x + functional.interpolate(context, scale_factor=(height, width))


class UNet(nn.Module):
    """Each of `stages` halves the resolution of the one before, and has the matching `widths` entry.

    `refiners` run after each upsampling, from coarse to fine.
    """

    def __init__(
        self,
        stages: Sequence[nn.Module],
        widths: Sequence[int],
        refiners: Sequence[nn.Module],
        head: nn.Module,
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.projections = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) for coarse, fine in pairwise(widths[::-1])
        )
        self.refiners = nn.ModuleList(refiners)
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.stages:
            skips.append(x := stage(x))
        for skip, project, refine in zip(skips[-2::-1], self.projections, self.refiners, strict=True):
            x = refine(skip + functional.interpolate(project(x), scale_factor=2.0))
        return self.head(x)


def build_overlay_network() -> UNet:
    """6 x H/2 x W/2 -> 5 x H/4 x W/4: a text logit, and graphics logits for the cell's four quarters."""
    stages = [
        nn.Sequential(ConvLayer(6, 16), ConvLayer(16, 32, stride=2), ConvLayer(32, 32)),
        nn.Sequential(
            ConvLayer(32, 48, stride=2),
            ConvLayer(48, 48),
            ConvLayer(48, 48, dilation=(2, 2)),
            ConvLayer(48, 48, kernel=(1, 5), dilation=(1, 3)),  # along a line, to letters of low contrast
            ConvLayer(48, 48, dilation=(2, 2)),
        ),
    ]
    return UNet(stages, [32, 48], [ConvLayer(32, 16)], nn.Conv2d(16, 5, 1))


def build_layout_network() -> UNet:
    """5 x H x W -> 32 x H/4 x W/4: for each quarter of a cell, the Content logits and a flow logit."""
    stages = [
        nn.Sequential(nn.Conv2d(5, 32, 4, stride=4, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        nn.Sequential(ConvLayer(32, 40, stride=2), ConvLayer(40, 40)),
        nn.Sequential(ConvLayer(40, 64, stride=2), ConvLayer(64, 64)),
        nn.Sequential(ConvLayer(64, 96, stride=2), ConvLayer(96, 96), GlobalContext(96), ConvLayer(96, 96)),
    ]
    refiners = [ConvLayer(64, 64), ConvLayer(40, 40), nn.ReLU(inplace=True)]
    return UNet(stages, [32, 40, 64, 96], refiners, nn.Conv2d(32, 4 * (len(Content) + 1), 1))


def compute_cell_loss(logits: Tensor, labels: Tensor, positive_weight: float = 1) -> Tensor:
    """Labels are 255, 0, or between for ignored cells. Cells next to a nonzero label are ignored too."""
    is_positive = labels == 255
    padded = functional.pad(labels > 0, (1, 1, 1, 1))
    rows = padded[:, :-2] | padded[:, 1:-1] | padded[:, 2:]
    is_near = rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
    weights = positive_weight * is_positive + ~is_near
    return functional.binary_cross_entropy_with_logits(logits, is_positive.float(), weights.float())


def compute_overlay_loss(logits: Tensor, text: Tensor, graphics: Tensor) -> Tensor:
    graphics_logits = functional.pixel_shuffle(logits[:, 1:], 2)[:, 0]
    return compute_cell_loss(logits[:, 0], text, 1.5) + compute_cell_loss(graphics_logits, graphics, 2)


def compute_layout_loss(logits: Tensor, classes: Tensor, weights: Tensor, flow: Tensor) -> Tensor:
    content_logits, flow_logits = functional.pixel_shuffle(logits.contiguous(), 2).split(len(Content), dim=1)
    content_loss = functional.cross_entropy(content_logits, classes.long(), reduction="none")
    return (content_loss * weights / 64).mean() + compute_cell_loss(flow_logits[:, 0], flow, 5)


def export_onnx(network: nn.Module, example: Tensor, path: Path) -> None:
    """Write `network` with float16 weights, a free height and width, and no record of this machine."""
    axes = {"planes": {2: "height", 3: "width"}, "logits": {2: "rows", 3: "columns"}}
    torch.onnx.export(
        network.eval(),
        (example,),
        path,
        input_names=["planes"],
        output_names=["logits"],
        dynamic_axes=axes,
        opset_version=13,
        dynamo=False,
    )
    model = onnx.load(path)
    for weight in model.graph.initializer:
        name = weight.name
        weight.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(weight).astype(np.float16), f"{name}.f16")
        )
        model.graph.node.insert(0, helper.make_node("Cast", [weight.name], [name], to=TensorProto.FLOAT))
    onnx.save(model, path)
