"""CardiacNet's Triton kernels, and their PyTorch references, against stock operators in float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from echo_pretrain.kernels import group_norm
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.kernels.convolution import convolve
from echo_pretrain.kernels.group_norm import add_bias, normalize_and_activate
from echo_pretrain.kernels.resize import resize_bilinear

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def create_tensors(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


def differentiate(operator, inputs, dtype):
    """The output and every input's gradient."""
    inputs = [value.detach().to(dtype).requires_grad_() for value in inputs]
    output = operator(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def assert_matches_stock(operator, stock, inputs, kernel_names, tolerance=1e-5):
    """float32 selects the kernels, and float64 their references."""
    expected = differentiate(stock, inputs, torch.float64)
    with enable_triton() as selected, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(differentiate(operator, inputs, torch.float64), expected)
        assert not selected
        actual = differentiate(operator, inputs, torch.float32)
    assert selected == kernel_names
    assert actual[0].movedim(1, -1).is_contiguous()
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).abs().max() <= tolerance * reference.abs().max()


def assert_norm_matches_stock(inputs, group_count, negative_slope, tolerance=1e-5):
    """With a fourth input, that is the input bias. Without one, the shortcut is added to the output."""

    def fused(features, weight, bias, input_bias=None):
        norm = SimpleNamespace(weight=weight, bias=bias, num_groups=group_count, eps=1e-5)
        output, shortcut = normalize_and_activate(features, norm, negative_slope, input_bias)
        return output + shortcut if input_bias is None else output

    def stock(features, weight, bias, input_bias=None):
        biased = features if input_bias is None else (features.movedim(1, -1) + input_bias).movedim(-1, 1)
        output = F.group_norm(biased, group_count, weight, bias)
        output = F.silu(output) if negative_slope is None else F.leaky_relu(output, negative_slope)
        return output + features if input_bias is None else output

    assert_matches_stock(fused, stock, inputs, {"group_norm"}, tolerance)


@pytest.mark.parametrize(("negative_slope", "parameter_count"), [(None, 2), (None, 3), (0.2, 3)])
@pytest.mark.parametrize(
    ("shape", "group_count"),
    [((1, 64, 3, 7, 9), 4), ((2, 96, 2, 5, 7), 8), ((3, 6, 4, 5), 2), ((2, 192, 1, 1, 1), 2)],
)
def test_group_norm_matches_stock(shape, group_count, negative_slope, parameter_count):
    inputs = create_tensors(shape, *[shape[1]] * parameter_count)
    assert_norm_matches_stock(inputs, group_count, negative_slope)


@pytest.mark.parametrize("shape", [(1, 192, 9, 10), (5, 600, 3, 3)])
def test_group_norm_loops_over_row_blocks_and_sample_blocks(monkeypatch, shape):
    monkeypatch.setattr(group_norm, "REDUCTION_PROGRAM_COUNT", 2)
    assert_norm_matches_stock(create_tensors(shape, *[shape[1]] * 3), 1, None)


def test_group_norm_is_accurate_when_the_mean_is_1000_deviations():
    features, *parameters = create_tensors((1, 64, 12, 12), 64, 64, 64)
    assert_norm_matches_stock([features + 1000, *parameters], 2, None, tolerance=1e-3)


@pytest.mark.parametrize("shortcut_count", [0, 1])
def test_add_bias_matches_stock(monkeypatch, shortcut_count):
    monkeypatch.setattr(group_norm, "REDUCTION_PROGRAM_COUNT", 2)
    inputs = create_tensors((2, 96, 7, 7), 96, *[(2, 96, 7, 7)] * shortcut_count)

    def stock(features, bias, shortcut=0):
        return features + bias[:, None, None] + shortcut

    assert_matches_stock(add_bias, stock, inputs, {"add_bias"})


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((2, 96, 3, 4), (6, 8)),
        ((2, 3, 7, 5), (16, 9)),
        ((1, 4, 13, 9), (4, 9)),
        ((1, 1, 1, 6), (5, 1)),
        ((1, 2, 2, 3), (16, 2)),
    ],
)
def test_resize_matches_interpolate(shape, size):
    assert_matches_stock(
        lambda images: resize_bilinear(images, size),
        lambda images: F.interpolate(images, size, mode="bilinear"),
        create_tensors(shape),
        {"resize_bilinear"},
    )


@pytest.mark.parametrize(
    ("shape", "weight_shape", "stride", "padding", "kernel_names"),
    [
        ((2, 1, 3, 5, 6), (8, 1, 3, 3, 3), (1, 1, 1), (1, 1, 1), {"im2col"}),
        ((2, 3, 3, 5, 6), (8, 3, 4, 4, 4), (2, 2, 2), (2, 2, 2), {"im2col"}),
        ((2, 2, 8, 13), (8, 2, 8, 8), (4, 4), (2, 2), {"im2col"}),
        ((1, 4, 3, 6, 5), (8, 4, 3, 4, 4), (2, 2, 2), (1, 1, 1), {"im2col"}),
        ((2, 8, 3, 5, 6), (3, 8, 3, 3, 3), (1, 1, 1), (1, 1, 1), {"im2col"}),
        ((2, 8, 1, 2, 3), (1, 8, 4, 4, 4), (1, 1, 1), (2, 2, 2), {"im2col"}),
        ((2, 8, 4, 5), (1, 8, 1, 1), (1, 1), (0, 0), {"im2col"}),
        ((2, 16, 2, 3, 4), (8, 16, 1, 1, 1), (1, 1, 1), (0, 0, 0), set()),
        ((2, 72, 3, 5, 6), (8, 72, 3, 3, 3), (1, 2, 2), (1, 1, 1), {"pack_weight", "add_bias"}),
        ((2, 8, 5, 6), (8, 8, 4, 4), (2, 2), (2, 2), {"pack_weight", "add_bias"}),
    ],
)
def test_convolve_matches_stock(shape, weight_shape, stride, padding, kernel_names):
    stock = F.conv2d if len(shape) == 4 else F.conv3d
    assert_matches_stock(
        lambda *inputs: convolve(*inputs, stride, padding),
        lambda *inputs: stock(*inputs, stride, padding),
        create_tensors(shape, weight_shape, weight_shape[0]),
        kernel_names,
    )
