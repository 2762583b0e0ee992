"""All that the engine knows of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import Inputs, Reads
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.settings import Section, Tree
from echo_pretrain.upload import upload


class MethodConfig(Section):
    name: str = Field(description="edmae, cardiacnet, or `module:Class` for a method of your own.")

    def check(self, inputs: Inputs, micro_batch: int) -> None:
        """Raise `UserError` if the other sections do not fit this one."""

    def get_min_micro_batch(self) -> int:
        """The lower bound of a derived `train.micro_batch`. Batch statistics need two samples."""
        return 2

    def inherited(self) -> Tree:
        """The facts of the trained encoder that this method starts from, if any."""
        return {}


class Optimise(Protocol):
    def __call__(self, group: str, *inputs: Any) -> dict[str, Tensor]:
        """Call a group's module, back-propagate the `loss` that it returns, and give back its outputs.

        No group's weights change until the whole step is done.
        """


Whole = Callable[[nn.Module], AbstractContextManager[object]]
"""`with whole(module):` makes its parameters readable, which outside `forward` they are not on ZeRO-3."""


class StepResult(NamedTuple):
    metrics: dict[str, Tensor]
    """Scalars for `metrics.jsonl`, `loss` among them."""

    features: Tensor
    """The encoder's pooled output, [B, D], for the collapse monitor."""

    observations: Mapping[str, Tensor] = MappingProxyType({})
    """What `finish_step` needs from this micro-batch."""


class Method(nn.Module, ABC):
    """Networks and losses. Whatever is in `state_dict()` is in the checkpoint."""

    Config: ClassVar[type[MethodConfig]]
    reads: Reads
    snapshot_samples: ClassVar[int] = 8

    def __init__(self, config: Any, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        self.inputs = inputs

    @staticmethod
    @abstractmethod
    def build_encoder(config: Any, inputs: Inputs) -> nn.Module:
        """An untrained encoder, from whole frames or clips to a feature map [B, D, (T,) h, w]."""

    @abstractmethod
    def encoder(self) -> nn.Module:
        """The one being trained, whose weights fit `build_encoder`."""

    @abstractmethod
    def groups(self) -> dict[str, nn.Module]:
        """The submodules that get an optimiser each. They share no parameters."""

    @abstractmethod
    def step(self, batch: Batch, optimise: Optimise) -> StepResult:
        """One micro-batch, under autocast: call `optimise` once for each group."""

    def begin(self, corpus: Corpus) -> None:
        """Once the data is open, and before a checkpoint is loaded: read labels, or first weights."""

    def prepare_inputs(self, batch: Batch) -> Mapping[str, np.ndarray | Tensor]:
        """The host's work for one micro-batch, such as drawing masks. `step` finds it in `batch.prepared`.

        Overriding this lets the engine capture `step` in a CUDA graph. `step` must then run the same
        operators on the same shapes every time, use neither `batch.random` nor `batch.rows`, and copy
        nothing to or from the host.
        """
        return {}

    def finish_step(self, applied: Tensor, observations: Mapping[str, Tensor], whole: Whole) -> None:
        """After every step, on every rank. Unlike `end_step`, an override need not wait for the device.

        Args:
            applied: A boolean on the device. Where it is false, no state may change.
            observations: Each of `StepResult.observations`, stacked over this rank's micro-batches.
            whole: Makes a module's parameters readable on ZeRO stage 3.
        """
        if not (is_overridden(self, "end_step") or is_overridden(self, "discard_step")):
            return
        if applied:
            self.end_step(whole)
        else:
            self.discard_step()

    def end_step(self, whole: Whole) -> None:
        """After the optimisers have stepped, on every rank: moving averages, codebooks, banks."""

    def discard_step(self) -> None:
        """Called instead of `end_step` after a non-finite step: forget what `step` collected."""

    def compile_with(self, compiler: Callable[[Callable[..., Any]], Any]) -> None:
        """For `train.compile`: wrap what `step` calls, which by default is each group's `forward`."""
        for group in self.groups().values():
            group.forward = compiler(group.forward)

    def lr_scale(self, parameter: str) -> float:
        """What the learning rate is multiplied by, for a name in `named_parameters()`."""
        return 1.0

    def snapshot(self, batch: Batch) -> dict[str, Tensor]:
        """What the report shows of a checkpoint, from the same validation samples each time.

        Called on a plain copy, on one rank, without gradients.
        """
        return {}

    def validation_error(self) -> float | None:
        """Called like `snapshot`. The checkpoint with the least is kept and exported; None: the last."""
        return None


def prepare_batch(method: Method, batch: Batch) -> Batch:
    """`batch` with the method's prepared inputs on its device, as `step` expects it."""
    prepared = method.prepare_inputs(batch)
    device = batch.pixels.device
    return replace(batch, prepared={name: upload(values, device) for name, values in prepared.items()})


def backpropagate(module: nn.Module, inputs: tuple[Any, ...]) -> dict[str, Tensor]:
    """What `Optimise` does, in plain PyTorch."""
    outputs = module(*inputs)
    with torch.autocast(outputs["loss"].device.type, enabled=False):
        outputs["loss"].backward()
    return {name: value.detach() for name, value in outputs.items()}


def is_overridden(method: Method, hook: str) -> bool:
    return getattr(type(method), hook) is not getattr(Method, hook)
