"""A matrix product that is as quick in fp32 as the convolutions that it replaces."""

import torch
from torch import Tensor


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without autograd.

    On a CPU, torch gives convolutions to oneDNN and fp32 products to MKL, which leaves AMD's AVX-512 unused.
    """
    if left.is_cpu and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right
