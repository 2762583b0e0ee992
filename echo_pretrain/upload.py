"""Copies between the host and a device that do not wait for the work that is queued there."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


class HostCopy:
    """A copy to the host that is queued now and read later, whatever has been queued in between."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._tensor
