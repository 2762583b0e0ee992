"""A job from start to end: check everything, claim the folder, resume, loop, export."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from math import ceil
from typing import Any, NamedTuple

import safetensors.torch
import torch

from echo_pretrain.data.decode import choose_library
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine import encoder_file, hardware, weights_file
from echo_pretrain.engine.batch_sizes import describe_batch_sizes, resolve_batch_sizes
from echo_pretrain.engine.checkpoints import WEIGHTS, Checkpoint, Progress, Tensors, under
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.feed import Feed
from echo_pretrain.engine.leader import Evaluate, Leader
from echo_pretrain.engine.loop import Loop
from echo_pretrain.engine.preparation import prepare
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.run_record import RunRecord, find_record
from echo_pretrain.engine.snapshots import Photographer
from echo_pretrain.engine.stopping import StopRequests, Watchdog
from echo_pretrain.engine.trainer import Trainer
from shards.errors import UserError
from shards.location import Location

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    step: int
    steps: int

    @property
    def finished(self) -> bool:
        return self.step == self.steps


def pretrain(
    config: Config, ranks: Ranks, requests: StopRequests | None = None, evaluate: Evaluate | None = None
) -> Outcome:
    """Every rank calls this. A user's mistake is raised on all of them, as a `SharedMistake`."""
    with ExitStack() as cleanup:
        watchdog = cleanup.enter_context(closing(Watchdog(config.run.hang_seconds)))
        watchdog.expect_slow_work()
        job = _Job(config, ranks)
        if ranks.from_leader(job.is_finished):
            log.info("This run has finished its %d steps. Raise train.steps to go on.", job.steps)
            return Outcome(job.steps, job.steps)
        log.info("Batch sizes: %s.", describe_batch_sizes(job.config, ranks.count))
        leader, trainer, progress = job.resume(cleanup, evaluate)
        feed = cleanup.enter_context(closing(job.feed(progress.step)))
        requests = requests or StopRequests()
        loop = Loop(job.config, ranks, trainer, feed, job.schedule, progress, requests, watchdog, leader)
        loop.run()
        if not loop.finished:
            return Outcome(progress.step, job.steps)
        if progress.step < job.steps:
            log.info(
                "Ending at step %d: none has beaten step %d on validation.", progress.step, progress.best_step
            )
        watchdog.expect_slow_work()
        job.export(trainer, leader, progress)
        return Outcome(progress.step, progress.step)


class _Job:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        """Finds what can be wrong with the command, and writes nothing."""
        self.ranks = ranks
        self.precision = ranks.from_leader(
            lambda: hardware.choose_precision(config.train.precision, ranks.device)
        )
        fields = ranks.from_leader(
            lambda: (record := find_record(Location(config.run.dir))) and asdict(record)
        )
        self.found = RunRecord.from_json(fields) if fields else None
        with ranks.together():
            config = resolve_batch_sizes(config, ranks.count, self.found.config if self.found else None)
            self.config = self.found.with_origin(config) if self.found else config
            self.share = Share(config.train.micro_batch, ranks.rank, ranks.count, ranks.nodes)
            self.method, self.corpus, self.order, self.schedule = prepare(config, self.found)
            self.steps, self.loader = self.schedule.steps, Loader(self.corpus, ranks.device)
            if ranks.leads:
                self.photographer = Photographer(self.method, self.corpus, self.loader, self.precision)
        leaders_pins = ranks.from_leader(lambda: self.corpus.pins)
        with ranks.together():
            if leaders_pins != [list(pin) for pin in self.corpus.pins]:
                raise UserError(
                    "data.path holds other data than on rank 0. Give every node the same data set."
                )

    def is_finished(self) -> bool:
        exported = self.found is not None and self.found.exported_step == self.steps
        return exported and encoder_file.NAME in Location(self.config.run.dir).sizes()

    def resume(
        self, cleanup: ExitStack, evaluate: Evaluate | None
    ) -> tuple[Leader | None, Trainer, Progress]:
        """The leader hands the checkpoint round, so no other rank needs to reach the run folder."""
        leader, checkpoint = None, Checkpoint(Progress(), b"")
        with self.ranks.together():
            if self.ranks.leads:
                leader = cleanup.enter_context(Leader(self.config, self.photographer, evaluate))
                checkpoint = leader.begin(self.found, self._record())
        progress = Progress.from_json(self.ranks.from_leader(lambda: asdict(checkpoint.progress)))
        tensors = Checkpoint(progress, self.ranks.share_bytes(checkpoint.data)).tensors()
        if tensors:
            self.method.load_state_dict(under(tensors, WEIGHTS))
        trainer = Trainer(self.method, self.config, self.ranks, self.precision, self.loader, self.order)
        trainer.restore_optimisers(tensors, progress.step - progress.skipped)
        return leader, trainer, progress

    def feed(self, step: int) -> Feed:
        # A run with only its export left still needs a first batch.
        steps = range(step, max(self.steps, step + 1))
        with self.ranks.together():
            return Feed(self.loader.batches(self.order, steps, self.share))

    def export(self, trainer: Trainer, leader: Leader | None, progress: Progress) -> None:
        weights = self._best_encoder(leader) if progress.best_step else trainer.weights(self.method.encoder())
        step = progress.best_step or progress.step
        data = map(encoder_file.data_facts, self.corpus.datasets, self.corpus.pins)
        encoder = encoder_file.from_weights(self.config, step, weights, data)
        steps = range(ceil(min(encoder_file.STATISTICS_SAMPLES, self.order.epoch_size) / self.order.batch))
        with self.ranks.together(), hardware.autocast(self.ranks.device, self.precision):
            batches = self.loader.batches(self.order, steps, self.share, training=False)
            encoder_file.estimate_statistics(encoder.to(self.ranks.device), batches)
        for norm in encoder_file.running_norms(encoder):
            for statistic in (norm.running_mean, norm.running_var):
                statistic.copy_(self.ranks.sum(statistic) / self.ranks.count)
            norm.num_batches_tracked.mul_(self.ranks.count)
        with self.ranks.together():
            if leader:
                leader.finish(encoder)

    def _best_encoder(self, leader: Leader | None) -> Tensors:
        with self.ranks.together():
            data = weights_file.to_bytes(leader.best_encoder()) if leader else b""
        return safetensors.torch.load(self.ranks.share_bytes(data))

    def _record(self) -> RunRecord:
        start: dict[str, Any] = {
            "ranks": self.ranks.count,
            "zero_stage": self.config.zero.stage,
            "offload": self.config.zero.offload,
            "device": hardware.device_name(self.ranks.device),
            "threads": torch.get_num_threads(),
            "precision": self.precision,
            "compile": self.config.train.compile,
            "decoder": choose_library(self.config.data.decoder),
            "torch": str(torch.__version__),
        }
        if removals := self.corpus.describe_removals():
            start["removals"] = removals
        exported, starts = (self.found.exported_step, self.found.starts) if self.found else (None, [])
        return RunRecord(self.config.shareable(), self.corpus.pins, self.steps, exported, [*starts, start])
