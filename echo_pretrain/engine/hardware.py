"""Choices that follow from the machine."""

import ctypes
import os
import sys

import torch

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def default_device(local_rank: int = 0) -> torch.device:
    if os.getenv("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # A scheduler may show each rank only its own GPU.
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name", "CPU"))


def choose_precision(setting: str, device: torch.device) -> str:
    """Emulated bf16 runs, and is 80 times slower than fp32."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # A cached cast of a weight would outlive ZeRO-3's gathered copy of it.
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)


def tune(device: torch.device, ranks_on_node: int = 1) -> None:
    if "OMP_NUM_THREADS" not in os.environ and ranks_on_node > 1:
        torch.set_num_threads(max(torch.get_num_threads() // ranks_on_node, 1))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions would round to ten bits
        # Exact resuming needs kernels that add in a fixed order.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    elif sys.platform == "linux":
        # glibc hands large blocks back when they are freed, and faulting them in again halves the speed.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_ARENA_MAX, 1)  # the loader's threads would get arenas that ignore both


def release_memory(device: torch.device) -> None:
    """Hand back the freed blocks that `tune` keeps, before something large of another shape is made."""
    if device.type == "cpu" and sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
