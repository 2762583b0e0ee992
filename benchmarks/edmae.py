"""The whole EDMAE step: the packed encoder on DeepSpeed with its loader, against a stock DenseNet-121."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision

from benchmarks.harness import Row, race, versus
from benchmarks.steps import activation_megabytes, configured, engine_step, matrix_seconds, plain_step
from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import Inputs
from echo_pretrain.engine import hardware
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.methods.edmae import EDMAE, EDMAEConfig
from echo_pretrain.nets.backbone import Backbone

PEER = "torchvision's DenseNet-121, dense"
# Batch, side, channels and rounds. Tuning was done on the first, in the machine's own precision.
CASES = [(16, 224, 1, 5), (7, 160, 3, 3), (70, 224, 1, 1)]
WARM_UP = 2


class StockEDMAE(EDMAE):
    """The same heads and losses on torchvision's DenseNet-121, run densely on zeroed input."""

    @staticmethod
    def build_encoder(config: EDMAEConfig, inputs: Inputs) -> Backbone:
        net: Any = torchvision.models.densenet121().features.append(torch.nn.ReLU(inplace=True))
        net.conv0 = torch.nn.Conv2d(inputs.channels, 64, 7, 2, 3, bias=False)
        net.num_features, net.forward_features = 1024, net.forward
        return Backbone(net)


def stock_step(config: Config, batch: Batch, precision: str, compiled: bool = False) -> Callable[[], None]:
    method: Any = StockEDMAE(EDMAEConfig(**config.method.model_dump()), config.data)
    method.to(batch.pixels.device, memory_format=torch.channels_last)
    if compiled:
        method.compile_with(lambda function: torch.compile(function, dynamic=False))
    return plain_step(method, batch, precision)


def rows() -> Iterator[Row]:
    ranks = Ranks()
    native = hardware.choose_precision("auto", ranks.device)
    for case in CASES:
        yield from _case_rows(ranks, native, *case, detailed=case is CASES[0])
    if native != "fp32":
        yield from _case_rows(ranks, "fp32", *CASES[0][:3], rounds=2, detailed=False)


def _case_rows(
    ranks: Ranks, precision: str, size: int, side: int, channels: int, rounds: int, detailed: bool
) -> Iterator[Row]:
    config = configured("edmae", size, f"data.size={side}", f"data.channels={channels}")
    with engine_step(config, ranks, precision) as (step, feed):
        stock = stock_step(config, feed.next(), precision)
        ours, theirs = (timing.of(size) for timing in race(step, stock, rounds=rounds, warm_up=WARM_UP))
        work = f"Whole EDMAE step, {side} px{', colour' * (channels == 3)}, batch {size}, {precision}"
        yield versus(work, "images/s", ours, PEER, theirs, "2.6x" if precision == "bf16" else "3.4x")
        if detailed:
            waited = feed.take_counts()[0] / ((rounds + WARM_UP) * ours.seconds)
            yield Row("Share of that step spent waiting for data", "%", 100 * waited, goal="under 5%")
            yield Row(
                "Its activations", "MB", activation_megabytes(step), PEER, activation_megabytes(stock), "0.4x"
            )
        if detailed and ranks.device.type == "cpu":
            yield Row("Its matrix products alone", "images/s", size / matrix_seconds(step), PEER, theirs.rate)
