import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from echo_pretrain.nets.class_losses import dice_loss, focal_loss

RANDOM = torch.Generator().manual_seed(0)
LOGITS, TRUTH = torch.randn(4, 3, 5, 5, generator=RANDOM), torch.randint(-1, 3, (4, 5, 5), generator=RANDOM)


def test_without_focus_it_is_weighted_cross_entropy_and_skips_the_unknown():
    weights = torch.tensor([0.5, 1, 3])
    expected = F.cross_entropy(LOGITS, TRUTH, weights, ignore_index=-1, reduction="none").mean()
    assert focal_loss(LOGITS, TRUTH, weights, 0).item() == pytest.approx(expected.item())


def test_on_two_classes_it_is_torchvisions_focal_loss():
    truth = (TRUTH > 0).long()
    expected = sigmoid_focal_loss(LOGITS[:, 1] - LOGITS[:, 0], truth.float(), -1, 2, "mean")
    assert focal_loss(LOGITS[:, :2], truth, torch.ones(2), 2).item() == pytest.approx(expected.item())


def test_the_dice_loss_of_sure_predictions_is_one_less_their_dice():
    truth, predicted = torch.tensor([[[1, 1, 0, 0, -1]]]), torch.tensor([[[1, 0, 1, 0, 1]]])
    logits = 100.0 * F.one_hot(predicted.repeat(1, 1000, 1)).movedim(3, 1)
    assert dice_loss(logits, truth.repeat(1, 1000, 1)).item() == pytest.approx(0.5, abs=1e-3)
