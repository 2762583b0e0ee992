import torch

from echo_pretrain.kernels.patches import gather_patches, scatter_patches

PATCHES = torch.tensor([[3, 0], [1, 2]])
CELLS = [3, 0, 5, 6]  # the same, counted over both frames of four cells


def test_gathering_and_scattering_match_indexing():
    cells = torch.rand(8, 3)
    rows = gather_patches(cells, PATCHES, 4)
    assert torch.equal(rows, cells[CELLS])
    expected = torch.zeros(8, 3)
    expected[CELLS] = rows
    assert torch.equal(scatter_patches(rows, PATCHES, 4), expected)


def test_gradients_match_finite_differences():
    for move, row_count in ((gather_patches, 8), (scatter_patches, 4)):
        rows = torch.rand(row_count, 3, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(move, (rows, PATCHES, 4))
