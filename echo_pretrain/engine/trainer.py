"""A method on DeepSpeed: one step of all its groups, and its whole state."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor, nn

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.data.order import Order
from echo_pretrain.engine import hardware, zero
from echo_pretrain.engine.checkpoints import OPTIMISER, WEIGHTS, Tensors, under
from echo_pretrain.engine.compiling import StepPlan, choose_step_plan
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.running_statistics import RunningStatistics
from echo_pretrain.engine.step_runner import StepRunner
from echo_pretrain.methods.base import Method, StepResult, Whole

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self, method: Method, config: Config, ranks: Ranks, precision: str, loader: Loader, order: Order
    ) -> None:
        """The method's weights must be final: ZeRO partitions them here.

        A fast path is checked and captured on one micro-batch from `loader`. No other batches may be loading
        meanwhile, because a decoder that waits for the GPU would break the capture.
        """
        self.method = method.to(ranks.device).train()
        self._ranks = ranks
        self._whole: Whole = zero.whole if config.zero.stage == 3 else nullcontext
        self._micro_batches = config.train.micro_batches(ranks.count)
        plan = StepPlan(*ranks.from_leader(lambda: choose_step_plan(config, method, ranks.device)))
        self._runner = StepRunner(method, plan, ranks, precision)
        load_example = cache(partial(_load_example, loader, order, config.train.micro_batch))
        self._runner.prepare_kernels(load_example)
        # Stages 2 and 3 save memory by taking gradients one by one. Compiled or captured, all come at once.
        flatten = config.zero.stage < 2 or plan.graph or bool(plan.compile_mode)
        full_names = {parameter: name for name, parameter in method.named_parameters()}
        self._groups = {
            name: zero.Group(
                module, config, precision, _lr_scales(method, module, full_names).__getitem__, flatten
            )
            for name, module in method.groups().items()
        }
        self._statistics = RunningStatistics(method)
        self._runner.capture_graph(load_example, self._groups)
        self._statistics.restore()
        if self.plan != StepPlan():
            log.info("Training with %s.", self.plan)

    @property
    def plan(self) -> StepPlan:
        return self._runner.plan

    def accumulate(self, next_batch: Callable[[], Batch]) -> StepResult:
        """This rank's micro-batches of one step: their mean metrics, and all their features."""
        last = self._micro_batches - 1
        results = [self._runner.run(next_batch(), self._groups, index == last) for index in range(last + 1)]
        metrics = {
            name: torch.stack([result.metrics[name].detach().float() for result in results]).mean()
            for name in results[0].metrics
        }
        observations = {
            name: torch.stack([result.observations[name] for result in results])
            for name in results[0].observations
        }
        features = torch.cat([result.features.detach().float() for result in results])
        return StepResult(metrics, features, observations)

    def update(self, result: StepResult, rate: float, allowed: Tensor | bool = True) -> Tensor:
        """Finish the step that `accumulate` began, or leave everything as it was before it.

        The step is applied if `allowed` and every gradient is finite. The device decides, and says so.
        """
        for group in self._groups.values():
            group.reduce_gradients()
        applied = torch.stack([group.check_gradients() for group in self._groups.values()]).all() & allowed
        for group in self._groups.values():
            group.step(rate, applied)
        self._statistics.commit(applied)
        self.method.finish_step(applied, result.observations, self._whole)
        return applied

    def discard(self) -> None:
        """Undo what a captured `accumulate` did to the state, when the job ends without its update."""
        self._statistics.restore()

    def weights(self, module: nn.Module) -> Tensors:
        """A copy in host memory. Every rank must take part."""
        with self._whole(module):
            return {name: _to_host(value) for name, value in module.state_dict().items()}

    def state(self) -> Tensors:
        """Weights, buffers and moments by name. All ranks take part; only the leader keeps the moments."""
        hardware.release_memory(self._ranks.device)
        tensors = {WEIGHTS + name: value for name, value in self.weights(self.method).items()}
        for name, group in self._groups.items():
            moments = ((key, value) for key, value in group.moments() if self._ranks.leads)
            tensors |= {f"{OPTIMISER}{name}/{key}": _to_host(value) for key, value in moments}
        return tensors

    def restore_optimisers(self, tensors: Tensors, updates: int) -> None:
        for name, group in self._groups.items():
            group.restore(under(tensors, f"{OPTIMISER}{name}/"), updates)


def _load_example(loader: Loader, order: Order, micro_batch: int) -> Batch:
    # As the only micro-batch of one rank, so that nothing is prefetched.
    (batch,) = loader.batches(
        order, range(1), Share(micro_batch, ranks=order.batch // micro_batch), training=False
    )
    return batch


def _lr_scales(method: Method, module: nn.Module, full_names: dict[nn.Parameter, str]) -> dict[str, float]:
    return {name: method.lr_scale(full_names[parameter]) for name, parameter in module.named_parameters()}


def _to_host(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
