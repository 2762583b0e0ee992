"""`train.compile`: which of the fast paths a job takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from echo_pretrain.engine.config import Config
from echo_pretrain.kernels.backend import is_triton_available
from echo_pretrain.methods.base import Method, is_overridden


class StepPlan(NamedTuple):
    """The defaults are the reference path."""

    triton: bool = False
    compile_mode: str | None = None
    """The mode of `torch.compile`, if it is used."""

    graph: bool = False
    """Whether the engine captures `Method.step`."""

    def __str__(self) -> str:
        parts = {
            "Triton kernels": self.triton,
            "torch.compile": self.compile_mode,
            "CUDA graphs": self.graph or self.compile_mode == "reduce-overhead",
        }
        return " and ".join(name for name, used in parts.items() if used) or "eager PyTorch"


def choose_step_plan(config: Config, method: Method, device: torch.device) -> StepPlan:
    if config.train.compile == "eager":
        return StepPlan()
    triton = is_triton_available(device)
    capturable = is_overridden(method, "prepare_inputs") and config.zero.stage < 3
    if config.train.compile == "auto":
        return StepPlan(triton, graph=capturable and device.type == "cuda")
    if config.train.compile == "kernels":
        return StepPlan(triton, "default")
    # Without the hook, only the networks can be captured, which `torch.compile` does itself.
    return StepPlan(triton, "default" if capturable else "reduce-overhead", capturable)


def compile_function(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False, mode=mode)
    if mode != "reduce-overhead":
        return compiled
    # The outputs last only until the next replay.
    return lambda *inputs: tree_map_only(Tensor, torch.clone, compiled(*inputs))
