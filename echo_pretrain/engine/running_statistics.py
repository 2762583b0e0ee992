"""BatchNorm's running statistics, which a forward pass changes and a skipped step must put back."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from echo_pretrain.engine.encoder_file import running_norms
from echo_pretrain.engine.vectors import join, split_like


class RunningStatistics:
    def __init__(self, module: nn.Module) -> None:
        """Makes the buffers views of one vector for each type, which a step handles in a few kernels."""
        buffers_by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for norm in running_norms(module):
            for buffer in norm.buffers():
                buffers_by_dtype[buffer.dtype].append(buffer)
        self._vectors: list[tuple[Tensor, Tensor]] = []  # the current values, and the committed ones
        for buffers in buffers_by_dtype.values():
            vector = join(buffers)
            for buffer, view in zip(buffers, split_like(vector, buffers), strict=True):
                buffer.data = view
            self._vectors.append((vector, vector.clone()))

    def commit(self, applied: Tensor) -> None:
        """Keep the changes since the last commit if `applied`, a boolean on the device; else undo them."""
        for current, committed in self._vectors:
            torch.where(applied, current, committed, out=committed)
        self.restore()

    def restore(self) -> None:
        for current, committed in self._vectors:
            current.copy_(committed)
