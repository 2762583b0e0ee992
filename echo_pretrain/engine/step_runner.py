"""Runs `Method.step` on the fastest path that works on this device."""

import logging
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from echo_pretrain.data.batch import Batch
from echo_pretrain.engine import hardware
from echo_pretrain.engine.compiling import StepPlan, compile_function
from echo_pretrain.engine.cuda_graph import CapturedStep
from echo_pretrain.engine.path_check import PathMismatchError, StepOutputs, check_kernels, check_outputs
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.zero import Group
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.methods.base import Method, StepResult, prepare_batch

log = logging.getLogger(__name__)


class StepRunner:
    def __init__(self, method: Method, plan: StepPlan, ranks: Ranks, precision: str) -> None:
        self.plan = plan
        self._method = method
        self._ranks = ranks
        self._precision = precision
        self._captured: CapturedStep | None = None

    def prepare_kernels(self, load_example: Callable[[], Batch]) -> None:
        """Compile and check them. Every rank calls this, before ZeRO partitions the parameters."""
        if self.plan.triton:
            self._attempt("Compiling", load_example, partial(check_kernels, self._method, self._precision))
        if self.plan.compile_mode:
            self._method.compile_with(self._compile)

    def capture_graph(self, load_example: Callable[[], Batch], groups: Mapping[str, Group]) -> None:
        """Every rank calls this, once the parameters have their final addresses. Alters statistics."""
        if self.plan.graph:
            self._attempt("Capturing", load_example, partial(self._capture, groups))
            self._method.zero_grad()  # a failure may have interrupted a backward pass
            _take_gradients(groups)

    def run(self, batch: Batch, groups: Mapping[str, Group], last: bool) -> StepResult:
        """Add one micro-batch's gradients to `groups`. `last` marks the final one of an optimizer step."""
        # Dropout and the like then depend on the position in the run, and on nothing else.
        torch.manual_seed(batch.random.bit_generator.random_raw())
        batch = prepare_batch(self._method, batch)
        return self._captured(batch) if self._captured else self._run_directly(batch, groups, last)

    def _run_directly(self, batch: Batch, groups: Mapping[str, Group], last: bool = True) -> StepResult:
        def optimize(group: str, *inputs: Any) -> dict[str, Tensor]:
            return groups[group].backward(inputs, last)

        torch.compiler.cudagraph_mark_step_begin()
        with hardware.autocast(self._ranks.device, self._precision), enable_triton(self.plan.triton):
            return self._method.step(batch, optimize)

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = compile_function(function, self.plan.compile_mode or "default")
        return lambda *inputs: (compiled if self.plan.compile_mode else function)(*inputs)

    def _capture(self, groups: Mapping[str, Group], example: Batch) -> None:
        def compute_outputs() -> StepOutputs:
            # Other inputs and seeds than the capture saw, so that any value frozen into the graph shows.
            batch = replace(example, pixels=example.pixels.flip(-2), random=np.random.default_rng(1))
            _take_gradients(groups)
            result = self.run(batch, groups, last=True)
            return StepOutputs(
                result.metrics["loss"].detach(), result.features.detach(), _take_gradients(groups)
            )

        expected = compute_outputs()
        batch = prepare_batch(self._method, replace(example, random=deepcopy(example.random)))
        self._captured = CapturedStep(partial(self._run_directly, groups=groups), batch)
        check_outputs("the CUDA graph", compute_outputs(), expected)

    def _attempt(
        self, action: str, load_example: Callable[[], Batch], prepare: Callable[[Batch], None]
    ) -> None:
        """If `prepare` fails on any rank, all take the reference path. A wrong result stops them all."""
        failed = False
        with self._ranks.together():
            example = load_example()
            try:
                prepare(example)
            except PathMismatchError:
                raise
            except Exception as error:
                failed = True
                log.warning(
                    "%s the step for %s failed on rank %d, so the job continues on the slower reference path "
                    "(train.compile=eager). %s: %s",
                    *(action, self.plan, self._ranks.rank, type(error).__name__, error),
                )
        if self._ranks.sum(torch.tensor(int(failed))):
            self.plan = StepPlan()
            self._captured = None


def _take_gradients(groups: Mapping[str, Group]) -> dict[str, list[Tensor]]:
    return {name: group.take_gradients() for name, group in groups.items()}
