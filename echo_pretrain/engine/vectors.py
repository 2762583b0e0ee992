"""A network's parameters as a few long vectors, for DeepSpeed to reduce, partition and update.

DeepSpeed spends a tenth of a millisecond of Python on each parameter in each step. For DenseNet-121 that is
longer than a GPU takes for the step itself.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters


class Vectors(nn.Module):
    def __init__(self, kinds: list[list[nn.Parameter]]) -> None:
        """One vector for each list of parameters."""
        super().__init__()
        self._kinds = kinds
        self.joined = nn.ParameterList(join([value.detach() for value in kind]) for kind in kinds)
        # Allocated once, so that a CUDA graph can add to them.
        self._gradients = [torch.zeros_like(vector) for vector in self.joined]
        self._gradient_views = {
            parameter: view
            for gradient, kind in zip(self._gradients, kinds, strict=True)
            for parameter, view in zip(kind, split_like(gradient, kind), strict=True)
        }

    def share_memory_with_network(self) -> None:
        """Once DeepSpeed has moved the vectors to where they will stay."""
        for vector, kind in zip(self.joined, self._kinds, strict=True):
            vector_to_parameters(vector.data, kind)

    def accumulate_gradients(self) -> None:
        """Move the gradients of the network's parameters into the accumulated ones."""
        gradients = {key: key.grad for key in self._gradient_views if key.grad is not None}
        if gradients:
            torch._foreach_add_([self._gradient_views[key] for key in gradients], list(gradients.values()))
        for parameter in gradients:
            parameter.grad = None

    def copy_gradients(self) -> list[Tensor]:
        """Each parameter's accumulated gradient."""
        return [view.clone() for view in self._gradient_views.values()]

    def clear_gradients(self) -> None:
        torch._foreach_zero_(self._gradients)

    def forward(self) -> Tensor:
        """A scalar whose gradients with respect to the vectors are the accumulated ones."""
        return torch.stack(list(map(torch.dot, self.joined, self._gradients))).sum()


def join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def split_like(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `vector` with the shapes of `tensors`."""
    return torch._utils._unflatten_dense_tensors(vector, tensors)
