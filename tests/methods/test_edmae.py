import numpy as np
import pytest
import torch
from scipy import ndimage

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import Inputs
from echo_pretrain.methods.base import prepare_batch
from echo_pretrain.methods.edmae import EDMAE, EDMAEConfig

PIXELS = torch.rand(4, 1, 32, 32, generator=torch.Generator().manual_seed(0))


def build(**settings):
    torch.manual_seed(0)
    config = EDMAEConfig(name="edmae", growth=4, blocks=(2, 2), patch=8, head_width=8, **settings)
    return EDMAE(config, Inputs(size=32))


def batch(pixels=PIXELS):
    return Batch(pixels, np.arange(4), np.random.default_rng(0))


def step(method):
    def optimise(group, *inputs):
        outputs = method.groups()[group](*inputs)
        outputs["loss"].backward()
        return outputs

    return method.step(prepare_batch(method, batch()), optimise).metrics


def test_a_quarter_is_visible_and_the_drawing_cannot_see_the_rest():
    method = build()
    shown = method.snapshot(batch())
    visible = shown["masked"] == PIXELS
    assert visible.float().mean((1, 2, 3)).tolist() == [0.25] * 4
    other = method.snapshot(batch(torch.where(visible, PIXELS, 1 - PIXELS)))
    assert torch.equal(other["reconstructed"], shown["reconstructed"])


def test_the_reconstruction_loss_is_the_error_on_hidden_pixels():
    method = build(alignment=0.5)
    last = method.online.decoder[-1]
    torch.nn.init.zeros_(last.weight)
    torch.nn.init.ones_(last.bias)  # draws 0.2 + 0.2 everywhere
    hidden = method.snapshot(batch())["masked"] != PIXELS
    losses = {name: value.item() for name, value in step(method).items()}
    assert losses["reconstruction"] == pytest.approx(((PIXELS[hidden] - 0.4) / 0.2).square().mean().item())
    assert losses["loss"] == pytest.approx(losses["reconstruction"] + 0.5 * losses["alignment"])


def test_only_the_online_networks_get_gradients():
    method = build()
    step(method)
    assert all(parameter.grad.abs().sum() > 0 for parameter in method.online.parameters())
    assert all(parameter.grad is None for parameter in method.target.parameters())


def test_without_alignment_there_is_no_target():
    method = build(alignment=0)
    assert set(step(method)) == {"loss", "reconstruction"}
    assert not any(name.startswith("target") for name in method.state_dict())


def test_a_block_of_visible_patches_is_in_one_piece_and_keeps_off_the_black():
    pixels = 0.1 + torch.rand(50, 1, 32, 32, generator=torch.Generator().manual_seed(0)) / 3
    pixels[..., :8] = 0
    shown = build(masking="block").snapshot(batch(pixels))["masked"][:, 0, ::8, ::8] != 0.5
    assert shown.sum((1, 2)).tolist() == [4] * 50
    assert not shown[:, :, 0].any()
    assert {ndimage.label(grid, np.ones((3, 3)))[1] for grid in shown} == {1}
    assert shown[:, :, 1:].any(0).all()


def test_standardising_by_frame_takes_out_the_gain_and_leaves_the_black_alone():
    online, pixels = build(standardise="frame").online, 0.1 + PIXELS / 2
    pixels[..., :8], pixels[3] = 0, 0
    dim, bright = ((x - online.scale(x)[0]) / online.scale(x)[1] for x in (pixels / 2, pixels))
    torch.testing.assert_close(dim, bright)
    sector = pixels[0, ..., 8:]
    torch.testing.assert_close(bright[0, ..., 8:], (sector - sector.mean()) / sector.std(correction=0))
    assert not bright[..., :8].any()
    assert not bright[3].any()
