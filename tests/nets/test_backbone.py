import pytest
import torch

from echo_pretrain.nets.backbone import Backbone, pixel_mask


@pytest.mark.parametrize(
    "name", ["resnet10t", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224", "vit_tiny_patch16_224"]
)
def test_a_timm_encoder_sees_only_the_kept_patches_and_trains_all_it_uses(name):
    torch.manual_seed(0)
    encoder = Backbone.from_timm(name, size=64, channels=1).eval()
    pixels, kept = torch.rand(2, 1, 64, 64), torch.tensor([[0, 3], [1, 2]])
    features = encoder.patches(pixels, kept, patch=32)
    assert features.shape == (2, 2, encoder.width)
    other_hidden = torch.where(pixel_mask(kept, (2, 2), 32), pixels, torch.rand_like(pixels))
    assert torch.equal(encoder.patches(other_hidden, kept, patch=32), features)
    features.square().sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in encoder.parameters())
