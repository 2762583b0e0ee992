"""The DenseNet's kernels in Triton's interpreter, against the PyTorch path in float64."""

import pytest
import timm
import torch
from densenet_cases import (
    build_densenet,
    compute_reference,
    compute_relative_errors,
    compute_results,
    compute_with_kernels,
    draw_visible_patches,
)

from echo_pretrain.kernels import backend
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.kernels.densenet import launch
from echo_pretrain.nets.packed_densenet import PackedDenseNet

TOLERANCE = 1e-3  # for the stem's gamma, whose gradient nearly cancels. The other errors are about 1e-6


def assert_matches_reference(encoder, pixels, encode, reference=None):
    actual = compute_with_kernels(encoder, pixels, encode)
    expected = compute_reference(encoder, pixels, reference or encode)
    assert compute_relative_errors(actual, expected).max() < TOLERANCE


@pytest.fixture
def small_grids(monkeypatch):
    """Each persistent program loops over several tiles, as at a real batch size."""
    for name, config in launch.LAUNCH_CONFIGS.items():
        if config.max_programs:
            monkeypatch.setitem(launch.LAUNCH_CONFIGS, name, config._replace(max_programs=2))


@pytest.mark.parametrize(
    ("growth", "blocks", "channels", "grid", "patch_size"),
    [(16, (2, 1, 1), 1, (2, 3), 16), (32, (1,), 3, (3, 2), 12)],
)
def test_patches_match_the_reference(growth, blocks, channels, grid, patch_size, small_grids):
    encoder = build_densenet(growth, blocks, channels)
    pixels = torch.rand(2, channels, grid[0] * patch_size, grid[1] * patch_size)
    visible = draw_visible_patches(2, 6, 4)
    assert_matches_reference(encoder, pixels, lambda net, pixels: [net.patches(pixels, visible, patch_size)])


def test_segmentation_stages_match_the_reference():
    encoder = build_densenet(16, (1, 1), 1)
    assert_matches_reference(encoder, torch.rand(2, 1, 26, 26), lambda net, pixels: net.stages(pixels))


def test_odd_rectangular_frames_match_timm():
    """The stem's maps are 19 x 13, and both the maximum and the average pool meet an odd size."""
    encoder = build_densenet(16, (2, 1), 3)
    assert_matches_reference(
        encoder,
        torch.rand(2, 3, 37, 26),
        lambda net, pixels: net.stages(pixels, all_stages=False),
        lambda net, pixels: [net.net.forward_features(pixels)],
    )


@torch.no_grad()
def test_evaluation_uses_the_running_statistics():
    encoder = build_densenet(16, (2, 1), 1).eval()
    assert_matches_reference(encoder, torch.rand(1, 1, 22, 22), lambda net, x: [net(x), *net.stages(x)])


def test_a_nan_pixel_reaches_the_outputs():
    pixels = torch.rand(1, 1, 16, 16)
    pixels[0, 0, 3, 3] = torch.nan
    with torch.no_grad():
        stages = compute_with_kernels(build_densenet(16, (1,), 1), pixels, PackedDenseNet.stages)
    assert all(stage.isnan().all() for stage in stages)


@pytest.mark.parametrize(
    "case", ["growth", "width", "float64", "size", "input gradient", "statistics", "frozen"]
)
def test_unsupported_calls_take_the_pytorch_path(case, monkeypatch):
    blocks = (1, 2, 1) if case == "width" else (1,)  # the third block would read 28 channels
    encoder = PackedDenseNet(
        timm.models.DenseNet(8 if case == "growth" else 16, blocks, in_chans=1, num_classes=0)
    )
    pixels = torch.rand(2, 1, 32, 32, requires_grad=case == "input gradient")
    if case == "float64":
        encoder.double()
        pixels = pixels.double()
    if case == "size":
        monkeypatch.setattr(backend, "MAX_ELEMENT_COUNT", 2 * 16 * 16 * 32 - 1)  # below the stem's features
    encoder.train(case not in ("statistics", "frozen"))
    encoder.net.features.norm0.train(case != "frozen")
    with torch.set_grad_enabled(case != "statistics"):
        with enable_triton() as operators:
            actual = compute_results(encoder, pixels, PackedDenseNet.stages)
        expected = compute_results(encoder, pixels, PackedDenseNet.stages)
    assert not operators
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
