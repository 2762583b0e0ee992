"""A method's whole step, on the engine with its loader and in plain PyTorch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from benchmarks.synthetic import phantom_shards
from echo_pretrain.data.batch import Batch
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine import hardware
from echo_pretrain.engine.config import Config, load_config
from echo_pretrain.engine.feed import Feed
from echo_pretrain.engine.preparation import prepare
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.trainer import Trainer
from echo_pretrain.methods.base import Method, backpropagate, prepare_batch

RATE = 1e-4
PRODUCTS = {"aten::mm", "aten::addmm", "mkldnn::_linear_pointwise"}
PRODUCTS |= {"aten::convolution", "aten::convolution_backward"}


def configured(name: str, batch: int, *overrides: str) -> Config:
    sizes = [f"train.global_batch={batch}", f"train.micro_batch={batch}"]
    return load_config(name, [f"data.path={phantom_shards().folder}", "run.dir=unused", *sizes, *overrides])


@contextmanager
def engine_step(config: Config, ranks: Ranks, precision: str) -> Iterator[tuple[Callable[[], None], Feed]]:
    method, corpus, order, _ = prepare(config)
    loader = Loader(corpus, ranks.device)
    trainer = Trainer(method, config, ranks, precision, loader, order)

    def step() -> None:
        trainer.update(trainer.accumulate(feed.next), RATE)

    batches = loader.batches(order, range(10**6), Share(order.batch))
    with closing(Feed(batches)) as feed:
        yield step, feed


@contextmanager
def any_kernels() -> Iterator[None]:
    """For a peer on a GPU: unlike ours, its sums need not come in a fixed order."""
    fixed = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = True
    yield
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(fixed, warn_only=True)


def plain_step(method: Method, batch: Batch, precision: str) -> Callable[[], None]:
    """With the same clipping and fused optimizer, on a batch that is already in memory. Capturable."""
    device = batch.pixels.device
    groups = method.to(device).groups()
    batch = prepare_batch(method, batch)
    applied = torch.tensor(True, device=device)
    optimizers = {
        name: torch.optim.AdamW(group.parameters(), RATE, fused=True, capturable=device.type == "cuda")
        for name, group in groups.items()
    }

    @any_kernels()
    def step() -> None:
        with hardware.autocast(device, precision):
            result = method.step(batch, lambda group, *inputs: backpropagate(groups[group], inputs))
        for name, optimizer in optimizers.items():
            torch.nn.utils.clip_grad_norm_(groups[name].parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        observations = {name: values[None] for name, values in result.observations.items()}
        method.finish_step(applied, observations, nullcontext)

    return step


def capture_step(step: Callable[[], None]) -> Callable[[], None]:
    """A baseline's whole step, its optimizer included, as one CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    # The graph holds only addresses, so `step` must keep its tensors alive.
    return partial(lambda _: graph.replay(), step)


def activation_megabytes(step: Callable[[], None]) -> float:
    """What autograd is asked to keep for the backward pass, besides the weights."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step()
    return sum(sizes.values()) / 1e6


def matrix_seconds(step: Callable[[], None]) -> float:
    """What a step on a CPU would take if only its matrix products and convolutions took time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(event.cpu_time_total for event in profile.key_averages() if event.key in PRODUCTS) / 1e6
