"""One micro-batch's forward and backward passes as a CUDA graph, replayed on static buffers."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from echo_pretrain.data.batch import Batch
from echo_pretrain.methods.base import StepResult
from shards.errors import UserError


class CapturedStep:
    """Without a GPU, a replay calls `run_step` again on the same buffers."""

    def __init__(self, run_step: Callable[[Batch], StepResult], example: Batch) -> None:
        """Calls `run_step` several times, so the caller must undo its side effects."""
        self._run_step = run_step
        self._graph: torch.cuda.CUDAGraph | None = None
        unavailable: Any = None  # a graph would freeze host values, so reading them must fail
        self._batch = Batch(
            pixels=example.pixels.clone(),
            rows=unavailable,
            random=unavailable,
            masks=None if example.masks is None else example.masks.clone(),
            prepared={name: tensor.clone() for name, tensor in example.prepared.items()},
        )
        self._result = self._capture() if example.pixels.is_cuda else _clone_result(run_step(self._batch))

    def __call__(self, batch: Batch) -> StepResult:
        _copy_tensors(_list_inputs(self._batch), _list_inputs(batch))
        if self._graph:
            self._graph.replay()
        else:
            _copy_tensors(_list_outputs(self._result), _list_outputs(self._run_step(self._batch)))
        return _clone_result(self._result)  # the next replay overwrites it

    def _capture(self) -> StepResult:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            self._run_step(self._batch)  # compiles kernels, and allocates this stream's library workspaces
            # A wait inside the capture would leave CUDA's state invalid, so find it beforehand.
            with _forbid_synchronization():
                self._run_step(self._batch)
            gc.collect()  # destroying a finished decoder or graph during the capture would invalidate it
            # `thread_local` lets other threads, such as NCCL's watchdog, keep using the GPU.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = self._run_step(self._batch)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = graph
        return result


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch announces that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _list_inputs(batch: Batch) -> dict[str, Tensor]:
    masks = {} if batch.masks is None else {"masks": batch.masks}
    return {"pixels": batch.pixels, **masks, **{f"prepared[{k}]": v for k, v in batch.prepared.items()}}


def _list_outputs(result: StepResult) -> dict[str, Tensor]:
    observations = {f"observations[{name}]": tensor for name, tensor in result.observations.items()}
    metrics = {f"metrics[{name}]": tensor for name, tensor in result.metrics.items()}
    return {"features": result.features, **metrics, **observations}


def _copy_tensors(buffers: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    # `copy_` would broadcast or convert without a word.
    expected, actual = ({k: (v.shape, v.dtype) for k, v in side.items()} for side in (buffers, sources))
    if actual != expected:
        raise UserError(
            f"The step was captured with tensors {expected}, and now has {actual}. "
            "Give `prepare_inputs` constant shapes, or set train.compile=eager."
        )
    for name, buffer in buffers.items():
        buffer.copy_(sources[name].detach())


def _clone_result(result: StepResult) -> StepResult:
    metrics, observations = (
        {name: tensor.detach().clone() for name, tensor in tensors.items()}
        for tensors in (result.metrics, result.observations)
    )
    return StepResult(metrics, result.features.detach().clone(), observations)
