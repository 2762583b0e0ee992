import numpy as np
import pytest
import torch

from echo_pretrain.nets.codebook import FRESH, Codebook, CodeStatistics, compute_perplexity, update_codebooks


def grid(*frames):
    """One clip from frames of two-dimensional features in a row."""
    return torch.tensor(frames, dtype=torch.float32).permute(2, 0, 1)[None, :, :, None]


def filled(vectors, use, frames=None, decay=0.9):
    codebook = Codebook(len(vectors), 2, frames, decay)
    codebook.vectors.copy_(torch.tensor(vectors))
    codebook.use.copy_(torch.tensor(use)[:, None])
    return codebook


def learn(codebook, *micro_batches):
    random = np.random.default_rng(0)
    size = len(codebook.vectors)
    statistics = []
    for features in micro_batches:
        _, _, queries, codes = codebook(features)
        indices = torch.from_numpy(random.integers(len(queries), size=(2, size)))
        priorities = torch.from_numpy(random.random((size, 1)))
        statistics.append(codebook.compute_statistics(queries, codes, indices, priorities))
    stacked = CodeStatistics(*(torch.stack(values)[:, None] for values in zip(*statistics, strict=True)))
    update_codebooks([codebook], stacked, torch.tensor(True))


def test_the_position_code_is_added_before_the_nearest_code_is_taken():
    codebook = filled([[0, 0], [4, 0]], [1, 1], frames=2)
    codebook.position.data = torch.tensor([[0.0, 0], [2, 1]])
    features = grid([[1, 0]], [[1, 0]]).requires_grad_()
    quantised = codebook(features)
    assert torch.equal(quantised.features, grid([[0, 0]], [[4, 0]]))
    assert quantised.commitment.item() == (1 + 0 + 1 + 1) / 4
    pulls = torch.autograd.grad(quantised.commitment, [features, codebook.position], retain_graph=True)
    assert torch.equal(pulls[0], grid([[0.5, 0]], [[-0.5, 0.5]]))
    assert pulls[1].tolist() == [[0.5, 0], [-0.5, 0.5]]
    upstream = torch.randn_like(features)
    assert torch.equal(torch.autograd.grad(quantised.features, features, upstream)[0], upstream)


def test_codes_move_by_a_count_weighted_average_over_all_micro_batches():
    codebook = filled([[0, 0], [10, 0]], [1, 2])
    learn(codebook, grid([[1, 0], [3, 0]]), grid([[2, 3], [12, 0]]))
    # Of four features, three chose code 0 (1.5 even shares, mean (2, 1)) and one code 1 (0.5 shares).
    assert codebook.use[:, 0].tolist() == pytest.approx([0.9 + 0.15, 1.8 + 0.05])
    wanted = [[0.15 * 2 / 1.05, 0.15 * 1 / 1.05], [(1.8 * 10 + 0.05 * 12) / 1.85, 0]]
    torch.testing.assert_close(codebook.vectors, torch.tensor(wanted))


def test_a_dead_code_restarts_among_the_features():
    codebook = filled([[0, 0], [99, 99]], [1, 0.051])
    learn(codebook, grid([[1, 2], [1, 2]]))
    assert codebook.vectors[1].tolist() == [1, 2] and codebook.use[1].item() == pytest.approx(FRESH)


def test_the_first_step_passes_features_through_and_fills_the_codebook_from_every_micro_batch():
    codebook, low, high = (
        Codebook(32, 2, None, 0.99),
        torch.rand(1, 2, 1, 4, 4),
        torch.rand(1, 2, 1, 4, 4) + 5,
    )
    assert torch.equal(codebook(low).features, low) and codebook(low).commitment == 0
    learn(codebook, low, high)
    assert set(codebook.vectors.floor().flatten().tolist()) == {0, 5}


def test_perplexity_counts_evenly_used_codes():
    assert compute_perplexity(torch.tensor([2.0, 0, 2, 2, 0])).item() == pytest.approx(3)
