"""Runs a DenseNet on the Triton kernels and on its float64 PyTorch reference."""

from copy import deepcopy

import timm
import torch

from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.nets.packed_densenet import PackedDenseNet


def build_densenet(growth, blocks, channels):
    """With random norms and running statistics, so that no term vanishes."""
    torch.manual_seed(0)
    encoder = PackedDenseNet(timm.models.DenseNet(growth, blocks, in_chans=channels, num_classes=0))
    for tensor in encoder.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.4 * torch.rand_like(tensor) - 0.2
    return encoder


def draw_visible_patches(batch_size, cell_count, visible_count):
    return torch.rand(batch_size, cell_count).argsort()[:, :visible_count]


def compute_results(encoder, pixels, encode):
    """The outputs of `encode(encoder, pixels)` and, where they have any, the parameters' gradients."""
    outputs = encode(encoder, pixels)
    if not outputs[0].requires_grad:
        return outputs
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, list(encoder.parameters()), upstream)]


def compute_with_kernels(encoder, pixels, encode):
    with enable_triton() as operators:
        results = compute_results(encoder, pixels, encode)
    assert operators == {"DenseNet"}
    return results


def compute_reference(encoder, pixels, encode):
    return compute_results(deepcopy(encoder).double(), pixels.double(), encode)


def compute_relative_errors(actual, expected):
    assert [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(first - second).detach().norm() / second.detach().norm() for first, second in pairs])
