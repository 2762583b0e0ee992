"""Each rearranged layer against the stock layers that it stands for."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.plain_cardiacnet import PlainGenerator, in_running_order
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.kernels.conv3d import FullConv, UpConv
from echo_pretrain.kernels.video_layers import NormSiLU, SpaceConv, TimeConv, Upsample, group_count
from echo_pretrain.nets.clip_autoencoder import Generator
from echo_pretrain.nets.codebook import Codebook


@pytest.fixture(params=["cpu", "gpu"])
def formulation(request):
    """In float64, the GPU's formulation runs on the kernels' PyTorch references."""
    with enable_triton(request.param == "gpu"):
        yield


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return module.double()


def assert_same(ours, plain, shape, our_weights, plain_weights):
    clips = (torch.randn(shape, dtype=torch.float64) + 0.5).requires_grad_()
    got, wanted = ours(clips), plain(clips)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-10)
    pull = torch.randn_like(wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got, [clips, *our_weights], pull),
        torch.autograd.grad(wanted, [clips, *plain_weights], pull),
        rtol=1e-9,
        atol=1e-9,
    )


def assert_layer(layer, plain, shape):
    assert_same(layer, plain, shape, layer.parameters(), layer.parameters())


def stock_norm(norm, clips):
    return F.silu(F.group_norm(clips, norm.num_groups, norm.weight, norm.bias, norm.eps))


@pytest.mark.parametrize("frames", [1, 3, 8])
@pytest.mark.parametrize(("stride", "normalise"), [(1, False), (1, True), (2, False), (2, True)])
@pytest.mark.parametrize(("inputs", "outputs"), [(6, 8), (1, 8), (3, 8), (8, 1), (8, 3)])
@pytest.mark.usefixtures("formulation")
def test_full_conv_is_norm_silu_and_conv3d(frames, stride, normalise, inputs, outputs):
    layer = scrambled(FullConv(inputs, outputs, stride, normalise))

    def plain(clips):
        clips = stock_norm(layer.norm, clips) if normalise else clips
        return F.conv3d(clips, layer.weight, layer.bias, (1, stride, stride), 1)

    assert_layer(layer, plain, (2, inputs, frames, 5, 6))


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 4, 5)])
@pytest.mark.usefixtures("formulation")
def test_up_conv_is_trilinear_upsampling_and_conv3d(grid):
    layer = scrambled(UpConv(5, 3))
    stretch = nn.Upsample(scale_factor=(1, 2, 2), mode="trilinear")
    assert_layer(layer, lambda clips: F.conv3d(stretch(clips), layer.weight, layer.bias, 1, 1), (2, 5, *grid))
    assert_layer(Upsample(), stretch, (2, 5, *grid))


@pytest.mark.parametrize("layer", [SpaceConv(4, 6), SpaceConv(4, 6, 4, 8, 2), TimeConv(4, 6)])
@pytest.mark.usefixtures("formulation")
def test_factorised_convolutions_are_conv3d(layer):
    assert_layer(scrambled(layer), lambda clips: nn.Conv3d.forward(layer, clips), (2, 4, 3, 8, 12))


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (6, 3), (64, 32), (96, 32)])
@pytest.mark.usefixtures("formulation")
def test_norm_is_group_norm_and_silu(channels, groups):
    layer = scrambled(NormSiLU(channels))
    assert group_count(channels) == groups
    assert_layer(layer, lambda clips: stock_norm(layer, clips), (2, channels, 2, 3, 4))


@pytest.mark.usefixtures("formulation")
def test_the_whole_generator_is_the_plain_one():
    ours = scrambled(Generator("paper", 1, (6, 8, 8), Codebook(4, 8, 5, 0.99)))
    plain = PlainGenerator(ours, 1, (6, 8, 8))
    weights = in_running_order(ours), plain.parameters()
    assert_same(lambda clips: ours(clips)[0], lambda clips: plain(clips)[0], (2, 1, 5, 8, 12), *weights)


def test_in_16_bits_the_error_is_near_the_stock_convolutions():
    layer, clips = scrambled(FullConv(8, 8)).float(), torch.randn(1, 8, 5, 6, 6)
    exact = F.conv3d(clips, layer.weight, layer.bias, 1, 1)
    with torch.autocast("cpu"):
        ours, stock = layer(clips), F.conv3d(clips, layer.weight, layer.bias, 1, 1)
    assert (ours - exact).norm() < 3 * (stock - exact).norm()


def test_the_backward_pass_keeps_no_convolutions_input(monkeypatch):
    storages, convolve = [], F.conv2d

    def watched(frames, *rest):
        storages.append(weakref.ref(frames.untyped_storage()))
        return convolve(frames, *rest)

    monkeypatch.setattr(F, "conv2d", watched)
    output = FullConv(8, 8, normalise=True)(torch.randn(1, 8, 4, 6, 6, requires_grad=True))
    gc.collect()
    assert output.requires_grad and [storage() for storage in storages] == [None] * 6
