from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional as F

from echo_pretrain.nets.backbone import take_patches
from echo_pretrain.nets.packed_densenet import PackedDenseNet, densenet_stride


def dense_twin(net, pixels, kept, patch):
    """What packing means: whole maps, hidden positions zeroed and left out of the statistics."""
    grid = (pixels.shape[2] // patch, pixels.shape[3] // patch)
    shown = torch.zeros(len(pixels), grid[0] * grid[1]).scatter(1, kept, 1).view(-1, 1, *grid)

    def mask(x):
        return F.interpolate(shown, x.shape[2:]).to(x.dtype)

    def norm_relu(norm, x):
        count = mask(x).sum()
        centred = x - (x * mask(x)).sum((0, 2, 3), keepdim=True) / count
        variance = (centred**2 * mask(x)).sum((0, 2, 3), keepdim=True) / count
        scaled = centred / (variance + norm.eps).sqrt() * norm.weight[:, None, None]
        return (scaled + norm.bias[:, None, None]).relu() * mask(x)

    layers = net.features
    x = layers.pool0(norm_relu(layers.norm0, layers.conv0(pixels * mask(pixels))))
    for name, part in layers.named_children():
        if name.startswith("denseblock"):
            for layer in part.values():
                grown = layer.conv2(norm_relu(layer.norm2, layer.conv1(norm_relu(layer.norm1, x))))
                x = torch.cat([x, grown], 1)
        elif name.startswith("transition"):
            x = part.pool(part.conv(norm_relu(part.norm, x)))
    return take_patches(F.adaptive_avg_pool2d(norm_relu(layers.norm5, x), grid), kept)


def random_case(seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    blocks = tuple(random.integers(1, 4, size=1 + seed % 4).tolist())
    channels, patch = int(random.choice([1, 3])), densenet_stride(len(blocks)) * int(random.integers(1, 3))
    rows, columns = random.integers(2, 5, size=2)
    encoder = PackedDenseNet(timm.models.DenseNet(4, blocks, num_classes=0, in_chans=channels)).double()
    for parameter in encoder.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(0.3, 1)
    pixels = torch.rand(3, channels, rows * patch, columns * patch, dtype=torch.float64)
    pixels[..., : patch // 2, :] = 0  # black, as outside the sector, makes ties in the max-pool
    kept = torch.rand(3, rows * columns).argsort(1)[:, : random.integers(2, rows * columns)]
    return encoder, pixels, kept, patch


def gradients(encoder, output):
    weights = torch.linspace(-1, 1, output.numel(), dtype=output.dtype).view_as(output).mul(50).sin()
    return torch.autograd.grad((output * weights).sum(), list(encoder.parameters()))


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_match_the_dense_twin(seed):
    encoder, pixels, kept, patch = random_case(seed)
    packed, dense = encoder.patches(pixels, kept, patch), dense_twin(encoder.net, pixels, kept, patch)
    torch.testing.assert_close(packed, dense, rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(gradients(encoder, packed), gradients(encoder, dense), rtol=1e-8, atol=1e-8)


def test_keeping_every_patch_is_the_stock_network():
    encoder, pixels, _, patch = random_case(2)
    stock = encoder.net.forward_features(pixels)
    stock = F.avg_pool2d(stock, patch // densenet_stride(3)).flatten(2).transpose(1, 2)
    everything = torch.arange(stock.shape[1]).expand(len(pixels), -1)
    torch.testing.assert_close(encoder.patches(pixels, everything, patch), stock)


def test_bf16_autocast_stays_close_to_full_precision():
    encoder, pixels, kept, patch = random_case(1)
    encoder, pixels = encoder.float(), pixels.float()
    exact = encoder.patches(pixels, kept, patch)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = encoder.patches(pixels, kept, patch)
    assert rounded.dtype == torch.bfloat16
    assert (rounded - exact).norm() / exact.norm() < 0.05
    ours, theirs = (torch.cat([g.flatten() for g in gradients(encoder, y.float())]) for y in (rounded, exact))
    assert ours.dtype == torch.float32
    assert F.cosine_similarity(ours, theirs, dim=0) > 0.95


@pytest.mark.parametrize("size", [32, 44])
@pytest.mark.parametrize("training", [True, False])
def test_whole_frames_give_timms_stages_and_gradients(size, training):
    torch.manual_seed(0)
    net = timm.models.DenseNet(4, (2, 3, 2), num_classes=0, in_chans=1).double().train(training)
    plain, pixels, expected = deepcopy(net), torch.rand(3, 1, size, size, dtype=torch.double), []
    for name in ("norm0", "transition1.norm", "transition2.norm", "norm5"):
        plain.features.get_submodule(name).register_forward_hook(lambda *call: expected.append(call[2]))
    plain.forward_features(pixels)
    found = PackedDenseNet(net).train(training).stages(pixels)
    torch.testing.assert_close(found, expected)
    for stages in (found, expected):
        sum(stage.square().mean() for stage in stages).backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (net, plain)))


@pytest.mark.parametrize("name", ["conv1.weight", "norm2.bias", "conv2.weight"])
def test_in_bf16_a_nan_still_shows_in_the_gradients(name):
    encoder, pixels, kept, patch = random_case(1)
    encoder.float().net.features.denseblock1.denselayer1.get_parameter(name).data.view(-1)[0] = torch.nan
    with torch.autocast("cpu", torch.bfloat16):
        features = encoder.patches(pixels.float(), kept, patch)
    assert not all(gradient.isfinite().all() for gradient in gradients(encoder, features.float()))
