import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import zscore

from echo_pretrain.nets.memory_banks import MemoryBanks, embed, sinkhorn_distance, sorted_distance


def by_assignment(first, second):
    """Eq. 5 and 6 as written, with its gradient for `first`."""
    total, gradient = 0.0, np.zeros(first.shape)
    for dimension, (ours, theirs) in enumerate(zip(first.T.numpy(), second.T.numpy(), strict=True)):
        _, partner = linear_sum_assignment(np.subtract.outer(ours, theirs) ** 2)
        total += ((ours - theirs[partner]) ** 2).sum()
        gradient[:, dimension] = 2 * (ours - theirs[partner])
    return total, gradient


def sets(seed, count):
    torch.manual_seed(seed)
    return torch.randn(count, 5, dtype=torch.float64), 2 * torch.rand(count, 5, dtype=torch.float64)


def banks_holding(*steps, size):
    banks = MemoryBanks(size, steps[0].shape[2], decay=0.75).to(steps[0].dtype)
    for arrivals in steps:
        banks.update(arrivals[None], torch.tensor(True))
    return banks


def measure(distance, first, second):
    return distance(torch.stack([first, second]), torch.ones(len(first), dtype=torch.bool))


@pytest.mark.parametrize("count", [1, 2, 9, 40])
def test_sorting_solves_the_assignment(count):
    first, second = sets(count, count)
    assert count * measure(sorted_distance, first, second).item() == pytest.approx(
        by_assignment(first, second)[0]
    )


def test_sinkhorn_comes_close_to_the_assignment_in_value_and_gradient():
    first, second = sets(0, 12)
    total, gradient = by_assignment(first, second)
    distance = 12 * measure(sinkhorn_distance, first.requires_grad_(), second)
    assert distance.item() == pytest.approx(total, rel=0.05)
    assert np.linalg.norm(torch.autograd.grad(distance, first)[0].numpy() - gradient) < 0.1 * np.linalg.norm(
        gradient
    )


@pytest.mark.parametrize(("size", "kept"), [(20, 6), (5, 3), (1, 0)])
def test_the_live_batch_replaces_the_oldest_entries_and_empty_slots_do_not_count(size, kept):
    clips = torch.stack(sets(1, 8))
    banks, live = banks_holding(clips[:, 5:], clips[:, 2:5], size=size), clips[:, :2].clone().requires_grad_()
    total, gradient = by_assignment(*clips[:, : 2 + kept])
    distance = banks.transport(live, sorted_distance)
    assert distance.item() == pytest.approx(total / (2 + kept))
    np.testing.assert_allclose(torch.autograd.grad(distance, live)[0][0], gradient[:2] / 2)


@pytest.mark.parametrize("distance", [sorted_distance, sinkhorn_distance])
def test_masked_entries_change_neither_distance_nor_gradient(distance):
    entries = torch.stack(sets(3, 9)).requires_grad_()
    actual = distance(entries, torch.arange(9) < 4)
    expected = measure(distance, *entries[:, :4])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, entries), torch.autograd.grad(expected, entries))


def test_centroids_start_at_the_banks_mean_and_then_follow_it():
    first, second = torch.tensor([[[2.0]], [[-4.0]]]), torch.tensor([[[10.0]], [[0.0]]])
    assert banks_holding(first, second, size=4).centroids.flatten().tolist() == [3, -3.5]


def test_clips_are_pulled_to_their_own_centroid_at_unit_length():
    stored, live = torch.tensor([[[0.03, 0.04]], [[-2, 0]]]), torch.tensor([[[0.6, 0]], [[1, 1]]])
    assert MemoryBanks(4, 2, 0.75).spread(live) == 0
    assert banks_holding(stored, size=4).spread(live).item() == pytest.approx(0.8**2 + 2**2 + 1**2)


def test_embeddings_are_standard_scores_so_no_scale_or_offset_lengthens_the_distance():
    pooled = torch.stack(sets(2, 4)) * torch.tensor([1, 10, 1e3, 1e6, 1]) + 50
    np.testing.assert_allclose(embed(pooled).flatten(0, 1), zscore(pooled.flatten(0, 1)) / 5**0.5, atol=1e-8)
    assert measure(
        sorted_distance, *embed(torch.tensor([[[1e6]] * 3, [[-1e6]] * 3]))
    ).item() == pytest.approx(4)
