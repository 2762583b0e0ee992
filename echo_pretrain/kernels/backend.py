"""The one place that chooses between the Triton kernels and their PyTorch references.

Kernels run only inside `enable_triton`, so a network that a user loads stays a plain PyTorch module. Kernel
modules are imported after `select_triton` returns true, because Triton is not installed on every platform.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

MIN_COMPUTE_CAPABILITY = (8, 0)
KERNEL_DTYPES = (torch.bfloat16, torch.float32)
MAX_ELEMENT_COUNT = 2**31 - 1  # the kernels compute 32-bit offsets

_selected_operators: ContextVar[set[str] | None] = ContextVar("selected_operators", default=None)


@cache
def is_triton_available(device: torch.device) -> bool:
    """Whether Triton can launch kernels on `device`."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's launcher, which needs a C compiler
    except Exception as error:
        log.warning("Triton cannot run on %s, so the slower PyTorch operators are used: %s", device, error)
        return False
    return True


@contextmanager
def enable_triton(enabled: bool = True) -> Iterator[set[str]]:
    """Let operators use their kernels. Yields a set that collects the names of those that do."""
    operators: set[str] = set()
    token = _selected_operators.set(operators if enabled else None)
    try:
        yield operators
    finally:
        _selected_operators.reset(token)


def select_triton(operator: str, dtype: torch.dtype, element_count: int, supported: bool = True) -> bool:
    """Whether this call of `operator` runs its kernels.

    Args:
        operator: The name that log messages use.
        dtype: The type of the activations.
        element_count: The size of the largest tensor that a kernel would address.
        supported: Whether the kernels cover the call's shapes and mode.
    """
    operators = _selected_operators.get()
    if operators is None or not supported or dtype not in KERNEL_DTYPES:
        return False
    if element_count > MAX_ELEMENT_COUNT:
        _warn_about_size(operator)
        return False
    operators.add(operator)
    return True


def is_gpu_formulation(tensor: Tensor) -> bool:
    """Whether an operator on `tensor` takes the formulation made for a GPU, not the one made for oneDNN.

    That holds on any accelerator, with or without Triton. It also holds on a CPU inside `enable_triton`,
    where float64 then runs the GPU's formulation on the kernels' PyTorch references. Exports never take it.
    """
    if torch.compiler.is_exporting():
        return False
    if not tensor.is_cpu:
        return True
    # Reading a context variable would break a traced graph.
    return not torch.compiler.is_compiling() and _selected_operators.get() is not None


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a convolution of `tensor` would run under the current autocast state."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


@cache
def _warn_about_size(operator: str) -> None:
    log.warning(
        "%s uses the slower PyTorch operators, because a tensor exceeds the kernels' limit of %d elements. "
        "Lower train.micro_batch.",
        operator,
        MAX_ELEMENT_COUNT,
    )
