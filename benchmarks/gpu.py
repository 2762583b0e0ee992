"""Whole jobs on a GPU at their defaults, each beside its baseline. Needs a GPU; `make gpu-check` runs it."""

import gc
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import Any, NamedTuple

import torch

from benchmarks import finetuning
from benchmarks.edmae import stock_step
from benchmarks.harness import Row, Timing, race, versus
from benchmarks.plain_cardiacnet import convert_to_stock_layers
from benchmarks.steps import capture_step, configured, plain_step
from benchmarks.synthetic import phantom_shards, scratch
from echo_pretrain.data.batch import Batch
from echo_pretrain.data.decode import choose_library
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.downstream.finetune import FineTuning
from echo_pretrain.downstream.targets import Question
from echo_pretrain.engine import hardware
from echo_pretrain.engine.config import Config, config_from
from echo_pretrain.engine.job import pretrain
from echo_pretrain.engine.preparation import prepare
from echo_pretrain.engine.ranks import Ranks

LOG_EVERY = 10  # the default, so that a job pays for its logging
WARM_UP_LINES = 3
BASELINE_STEPS = 10  # between two waits, so that the GPU's queue fills
CHANNELS_LAST = {torch.nn.Conv2d: torch.channels_last, torch.nn.Conv3d: torch.channels_last_3d}
GRAPH_MODES = (False, True)
EDMAE_OVERRIDES = ("data.draws=8",)  # as for an archive; the phantom has fewer clips than a batch


class Baseline(NamedTuple):
    name: str
    step: Callable[[], None]
    megabytes: float


class Case(NamedTuple):
    work: str
    unit: str
    batch_size: int
    build_config: Callable[[], Config]
    baselines: list[Baseline]


def rows() -> Iterator[Row]:
    yield from time_cases(prepare_cases())


def prepare_cases() -> list[Case]:
    """Compile and capture the baselines. It takes minutes, during which the GPU may do other work."""
    ranks = Ranks()
    precision = hardware.choose_precision("auto", ranks.device)
    large = configure_job("edmae", 256, 200, *EDMAE_OVERRIDES)
    small = configure_job("edmae", 16, 400, *EDMAE_OVERRIDES)
    cardiacnet = configure_job("cardiacnet", 4, 80, "data.domain=asd")

    def build_edmae(config: Config, compiled: bool) -> Callable[[], None]:
        return stock_step(config, load_batch(config, ranks), precision, compiled)

    def build_cardiacnet() -> Callable[[], None]:
        method: Any = cardiacnet.build_method()
        method = convert_to_stock_layers(method)
        for layer in method.modules():
            if memory_format := CHANNELS_LAST.get(type(layer)):
                layer.to(memory_format=memory_format)
        return plain_step(method, load_batch(cardiacnet, ranks), precision)

    def build_finetuning() -> Callable[[], None]:
        return finetuning.build_step(
            torch.rand(128, 1, 224, 224, device=ranks.device), precision, packed=False
        )

    stock = "torchvision's DenseNet-121"
    plain = "stock layers, cuDNN's fastest kernels"
    large_baselines = [build_baseline(f"{stock}, compiled", partial(build_edmae, large, True), graph=True)]
    small_baselines = [
        build_baseline(stock, partial(build_edmae, small, False), graph) for graph in GRAPH_MODES
    ]
    cardiacnet_baselines = [build_baseline(plain, build_cardiacnet, graph) for graph in GRAPH_MODES]
    timm_baselines = [build_baseline("timm's DenseNet-121", build_finetuning, graph=True)]
    # Fine-tuning starts from the first job's encoder, so its config is built later.
    configure_tuning = partial(configure_finetuning, large.run.dir, 128)
    return [
        Case("Whole EDMAE job", "images/s", 256, lambda: large, large_baselines),
        Case("Whole EDMAE job", "images/s", 16, lambda: small, small_baselines),
        Case("Whole `cardiacnet` job", "clips/s", 4, lambda: cardiacnet, cardiacnet_baselines),
        Case("Whole fine-tuning job", "images/s", 128, configure_tuning, timm_baselines),
    ]


def time_cases(cases: list[Case]) -> Iterator[Row]:
    """Nothing else may use the GPU meanwhile."""
    for case in cases:
        config = case.build_config()
        actual, data_wait = time_job(config)
        work = f"{case.work}, batch {case.batch_size}"
        for baseline in case.baselines:
            (timing,) = race(lambda step=baseline.step: [step() for _ in range(BASELINE_STEPS)])  # type: ignore[misc]
            expected = Timing(timing.seconds, baseline.megabytes, BASELINE_STEPS * case.batch_size)
            yield versus(work, case.unit, actual, baseline.name, expected)
        yield Row(f"{work}: waiting for data ({choose_library(config.data.decoder)})", "%", 100 * data_wait)


def time_job(config: Config) -> tuple[Timing, float]:
    """The speed and the fraction of data wait that the job logs between warm-up and its checkpoint."""
    _, megabytes = measure_peak_memory(lambda: pretrain(config, Ranks()))
    lines = list(map(json.loads, Path(config.run.dir, "metrics.jsonl").read_text().splitlines()))
    if lines[-1]["skipped"]:
        raise RuntimeError(f"{lines[-1]['skipped']} steps of {config.run.dir} were not finite.")
    lines = lines[WARM_UP_LINES:-1]
    rate = harmonic_mean([line["samples_per_s"] for line in lines])
    return Timing(1, megabytes, rate), mean(line["data_wait"] for line in lines)


def configure_job(name: str, batch_size: int, step_count: int, *overrides: str) -> Config:
    length = [f"train.steps={step_count}", f"train.log_every={LOG_EVERY}"]
    return configured(name, batch_size, f"run.dir={scratch()}", *length, *overrides)


def configure_finetuning(run: str, batch_size: int) -> Config:
    overrides = [f"train.{key}={batch_size}" for key in ("global_batch", "micro_batch")]
    overrides += ["data.frames=1", "train.steps=200", *EDMAE_OVERRIDES]
    data = str(phantom_shards().folder)
    tuning = FineTuning(run, data, Question(target="view"), str(scratch()), "finetune/default", overrides)
    return config_from(tuning.plan()[0])


def load_batch(config: Config, ranks: Ranks) -> Batch:
    _, corpus, order, _ = prepare(config)
    (batch,) = Loader(corpus, ranks.device).batches(order, range(1), Share(order.batch))
    return batch


def build_baseline(name: str, build_step: Callable[[], Callable[[], None]], graph: bool) -> Baseline:
    def warm_up() -> Callable[[], None]:
        step = capture_step(build_step()) if graph else build_step()
        step()
        return step

    return Baseline(f"{name}, {'in one CUDA graph' if graph else 'eager'}", *measure_peak_memory(warm_up))


def measure_peak_memory(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result of `function`, and the most megabytes that it added on the GPU."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), (torch.cuda.max_memory_allocated() - before) / 1e6
