"""What a config comes to once its data is open. Training, timing and checking a job all start here."""

from typing import NamedTuple

import torch

from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.order import Order
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.run_record import RunRecord
from echo_pretrain.engine.schedule import Schedule
from echo_pretrain.methods.base import Method


class Prepared(NamedTuple):
    method: Method
    corpus: Corpus
    order: Order
    schedule: Schedule


def prepare(config: Config, found: RunRecord | None = None) -> Prepared:
    """Writes nothing. `found` is the run that would be resumed."""
    if found:
        found.check_config(config)
    torch.manual_seed(config.run.seed)
    method, batch = config.build_method(), config.train.global_batch
    corpus = Corpus(config.data, method.reads, found.pins if found else ())
    method.begin(corpus)
    order = corpus.order("train", batch, config.run.seed, describe=True)
    steps = config.train.total_steps(order.epoch_size)
    if found:
        if not config.train.steps and corpus.describe_removals():
            steps = max(steps, found.steps)  # a removal shortens the epoch, but not the run
        found.check_steps(steps)
    return Prepared(method, corpus, order, Schedule(config.optim, steps, order.epoch_size / batch))
