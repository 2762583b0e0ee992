import pytest
import torch
from torch.nn import functional as F

from echo_pretrain.nets.clip_discriminator import ClipDiscriminator, PixelsToCells, fooling_loss, hinge_loss


def test_hinge_losses_by_hand():
    real, drawn = (
        [torch.tensor([2.0, 0.5]), torch.tensor([-1.0])],
        [torch.tensor([-3.0, 0]), torch.tensor([0.5])],
    )
    assert hinge_loss(real, drawn) == (0 + 0.5) / 2 + (0 + 1) / 2 + 2 + 1.5
    assert fooling_loss(drawn) == 1.5 - 0.5


@pytest.mark.parametrize("design", ["paper", "fast"])
def test_the_three_terms_score_each_clip_each_frame_and_each_region_alone(design):
    torch.manual_seed(0)
    judge, clips = ClipDiscriminator(design, 3, (4, 8), whole=True, tube=8), torch.rand(2, 3, 3, 16, 16)
    clip = clips[1:]
    regions = [clip[..., top : top + 8, left : left + 8] for top in (0, 8) for left in (0, 8)]
    wanted = [
        judge.temporal(clip).flatten(),
        torch.cat([judge.spatial(frame).flatten() for frame in clip.unbind(2)]),
        torch.cat([judge.temporal(region).flatten() for region in regions]),
    ]
    torch.testing.assert_close([term[1] for term in judge(clips)], wanted)


def test_cells_are_pixel_unshuffle():
    frames = torch.rand(2, 3, 8, 12)
    assert torch.equal(PixelsToCells()(frames), F.pixel_unshuffle(frames, 4))


@pytest.mark.parametrize("design", ["paper", "fast"])
@pytest.mark.parametrize("frames", [1, 2, 4])
def test_16_bit_weight_gradients_are_right_on_clips_shorter_than_the_kernel(design, frames):
    torch.manual_seed(0)
    judge, clips = (
        ClipDiscriminator(design, 1, (8, 8, 8), whole=False, tube=16),
        torch.rand(1, 1, frames, 16, 32),
    )
    weights = [weight for weight in judge.parameters() if weight.ndim == 5]
    exact = torch.autograd.grad(judge(clips)[0].sum(), weights)
    with torch.autocast("cpu"):
        score = judge(clips)[0].sum()
    for rounded, wanted in zip(torch.autograd.grad(score, weights), exact, strict=True):
        assert (rounded - wanted).norm() < 0.25 * wanted.norm()
