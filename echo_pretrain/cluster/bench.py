"""Time a config's loader and its step, apart and together. Nothing is written."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import torch

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.decode import choose_library
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine import hardware
from echo_pretrain.engine.batch_sizes import resolve_batch_sizes
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.preparation import prepare
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.schedule import Plateau
from echo_pretrain.engine.trainer import Trainer

LEAST_STEPS = 2
ENDLESS = range(10**9)
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Speeds:
    """Samples a second over all ranks, and the bytes of the rank that needed most."""

    setup: str
    loader_samples_per_s: float
    step_samples_per_s: float
    samples_per_s: float
    bound_by: str
    peak_host_bytes: int
    peak_gpu_bytes: int | None
    steps: int
    projected_seconds: float


def measure(config: Config, ranks: Ranks, seconds: float) -> Speeds:
    """Every rank calls this. Each of the three timings takes `seconds`, or two steps if that is longer."""
    precision = ranks.from_leader(lambda: hardware.choose_precision(config.train.precision, ranks.device))
    with ranks.together():
        config = resolve_batch_sizes(config, ranks.count)
        batch = config.train.global_batch
        per_step = config.train.micro_batches(ranks.count)
        method, corpus, order, schedule = prepare(config)
        share = Share(config.train.micro_batch, ranks.rank, ranks.count, ranks.nodes)
        data_loader = Loader(corpus, ranks.device)
    trainer = Trainer(method, config, ranks, precision, data_loader, order)
    with ranks.together():
        batches = data_loader.batches(order, ENDLESS, share)
        first = next(batches)
    steps, rate = schedule.steps, schedule.rate(0, Plateau())

    def train(next_batch: Callable[[], Batch]) -> None:
        trainer.update(trainer.accumulate(next_batch), rate)

    def load() -> None:
        for _ in islice(batches, per_step):
            pass

    with closing(batches):
        # What the loader has made ahead of need would flatter it.
        ahead = -(-2 * config.data.prefetch // per_step)
        loader = batch * _steps_per_second(load, ranks, seconds, ahead)
        step = batch * _steps_per_second(lambda: train(lambda: first), ranks, seconds, 1)
        both = batch * _steps_per_second(
            lambda: train(batches.__next__), ranks, seconds, ahead * (loader < step)
        )
    host, gpu = _peak_bytes(ranks)
    setup = (
        f"{ranks.count} x {hardware.device_name(ranks.device)}, {precision}, ZeRO stage {config.zero.stage}, "
        f"decoding with {choose_library(config.data.decoder)}, "
        f"train.global_batch={batch}, train.micro_batch={config.train.micro_batch}"
    )
    bound_by = "loader" if loader < step else "step"
    return Speeds(setup, loader, step, both, bound_by, host, gpu or None, steps, steps * batch / both)


def _steps_per_second(step: Callable[[], None], ranks: Ranks, seconds: float, warm_up: int) -> float:
    def slowest(start: float) -> float:
        """The same on every rank, so they stop together."""
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return ranks.gather(torch.tensor([time.perf_counter() - start], device=ranks.device)).max().item()

    for _ in range(warm_up):
        step()
    slowest(0)
    start, count, taken = time.perf_counter(), 0, 0.0
    while count < LEAST_STEPS or taken < seconds:
        # Ever more steps between two waits, so that a GPU's queue fills as it does in training.
        step_count = 1 + count // 4
        for _ in range(step_count):
            step()
        count += step_count
        taken = slowest(start)
    return count / taken


def _peak_bytes(ranks: Ranks) -> list[int]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES
    gpu = torch.cuda.max_memory_reserved() if ranks.device.type == "cuda" else 0
    return ranks.gather(torch.tensor([[host, gpu]], device=ranks.device)).amax(0).tolist()
