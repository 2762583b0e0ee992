"""The one training loop. Every rank runs it, and every decision in it is the same on all of them."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from echo_pretrain.engine.checkpoints import Progress, Tensors
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.feed import Feed
from echo_pretrain.engine.leader import Leader
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.schedule import Schedule
from echo_pretrain.engine.stopping import StopRequests, Watchdog
from echo_pretrain.engine.trainer import Trainer
from echo_pretrain.methods.base import StepResult
from echo_pretrain.upload import HostCopy, upload
from shards.errors import UserError

log = logging.getLogger(__name__)

# Early in a run, a share of the samples so far would be less than one.
LEAST_SAMPLES_JUDGED = 1000


class Tally(NamedTuple):
    """One step, over all ranks."""

    metrics: dict[str, float]
    waited: float
    damaged: int
    failed: bool
    stop: bool
    applied: bool


class QueuedStep(NamedTuple):
    """A step whose results the device may still be computing."""

    metric_names: list[str]
    totals: HostCopy
    features: HostCopy | None
    """Of all ranks, if the step is logged."""


@dataclass
class Loop:
    config: Config
    ranks: Ranks
    trainer: Trainer
    feed: Feed
    schedule: Schedule
    progress: Progress
    requests: StopRequests
    watchdog: Watchdog
    leader: Leader | None

    def __post_init__(self) -> None:
        self._saved_step = self.progress.step
        self._mistake: UserError | None = None

    @property
    def finished(self) -> bool:
        progress = self.progress
        return progress.step >= self.schedule.steps or progress.has_stalled(self.config.train.patience)

    def run(self) -> None:
        """Train to the last step, or until asked to stop. Either way the state is saved."""
        progress, stop = self.progress, False
        next_result: StepResult | None = None
        while not (self.finished or stop):
            rate = self.schedule.rate(progress.step, progress.plateau)
            queued = self._queue_update(next_result or self.trainer.accumulate(self.feed.next), rate)
            # The GPU runs the next forward and backward passes while the host handles this step's results.
            overlaps = self.trainer.plan.graph and not self._is_checkpoint_step(progress.step + 1)
            next_result = self.trainer.accumulate(self.feed.next) if overlaps else None
            tally = self._read_totals(queued)
            if tally.failed or self._too_much_damage(tally):
                break
            if tally.applied:
                self.schedule.observe(progress.step, tally.metrics["loss"], progress.plateau)
                progress.skipped_in_a_row = 0
            else:
                self._count_skip()
            progress.step += 1
            progress.damaged += tally.damaged
            self._record(tally, queued.features, rate)
            stop = tally.stop or progress.skipped_in_a_row >= self.config.train.max_skipped
            self.watchdog.expect_step()
        if next_result:
            self.trainer.discard()
        self._save_and_wait()

    def _queue_update(self, result: StepResult, rate: float) -> QueuedStep:
        """All-reduce the metrics and error flags, and update the weights unless a rank reports an error."""
        metrics = result.metrics
        self._mistake = self.feed.failure or self._folder_failure()
        stop = self.requests.pending(self.config.run.max_minutes)
        stop = stop or (self.leader is not None and self.leader.folder.stop_requested)
        notes = upload(torch.tensor([*self.feed.take_counts(), bool(self._mistake), stop]), self.ranks.device)
        sums = self.ranks.sum(torch.cat([notes, torch.stack(list(metrics.values()))]))
        _, damaged, failures, _, *totals = sums
        loss = totals[list(metrics).index("loss")]
        allowed = loss.isfinite() & (failures == 0) & (damaged <= self._damage_left)
        applied = self.trainer.update(result, rate, allowed)
        step = self.progress.step + 1
        is_logged = self._is_checkpoint_step(step) or step % self.config.train.log_every == 0 or step == 1
        features = HostCopy(self.ranks.gather(result.features)) if is_logged else None
        return QueuedStep(list(metrics), HostCopy(torch.cat([sums, applied[None]])), features)

    def _read_totals(self, queued: QueuedStep) -> Tally:
        waited, damaged, failures, stops, *totals, done = queued.totals.wait().tolist()
        means = {
            name: total / self.ranks.count for name, total in zip(queued.metric_names, totals, strict=True)
        }
        return Tally(means, waited / self.ranks.count, round(damaged), failures > 0, stops > 0, done > 0)

    def _folder_failure(self) -> UserError | None:
        try:
            if self.leader:
                self.leader.folder.check()
        except UserError as error:
            return error
        return None

    @property
    def _seen(self) -> int:
        return (self.progress.step + 1) * self.config.train.global_batch

    @property
    def _damage_left(self) -> int:
        """How many of this step's samples may be damaged."""
        most = int(self.config.data.max_damaged * max(self._seen, LEAST_SAMPLES_JUDGED))
        return max(most - self.progress.damaged, 0)

    def _too_much_damage(self, tally: Tally) -> bool:
        if tally.damaged > self._damage_left:
            damaged, seen = self.progress.damaged + tally.damaged, self._seen
            self._mistake = UserError(
                f"{damaged:,} of {seen:,} samples were damaged, which is past data.max_damaged. Run "
                "`echo-pretrain verify` and restore the files it names, or raise that share; then resume."
            )
        return self._mistake is not None

    def _count_skip(self) -> None:
        self.progress.skipped += 1
        self.progress.skipped_in_a_row += 1
        if self.leader:
            log.warning("Step %d is not finite, and is skipped.", self.progress.step + 1)
        if self.progress.skipped_in_a_row >= self.config.train.max_skipped:
            self._mistake = UserError(
                f"{self.progress.skipped_in_a_row} steps in a row were not finite (train.max_skipped). "
                "The last good weights are saved: start a new run from them with run.init_from, "
                "and a lower optim.lr."
            )

    def _is_checkpoint_step(self, step: int) -> bool:
        return step % self.config.train.checkpoint_every == 0 or step == self.schedule.steps

    def _record(self, tally: Tally, features: HostCopy | None, rate: float) -> None:
        saves = self._is_checkpoint_step(self.progress.step)
        if self.leader:
            self.leader.monitor.advance(tally.waited)
        if features:
            state = self.trainer.state() if saves else {}

            def log_line() -> float | None:
                metrics = tally.metrics | {"lr": rate}
                return (
                    self.leader.log(self.progress, metrics, features.wait(), state) if self.leader else None
                )

            if saves:
                self.watchdog.expect_validation()
                if (error := self.ranks.from_leader(log_line)) is not None:
                    self.progress.validated(error)
                self.watchdog.expect_slow_work()
                self._save(state)
            else:
                log_line()

    def _save(self, state: Tensors) -> None:
        self._saved_step = self.progress.step
        if self.leader:
            self.leader.folder.save(self.progress, state)

    def _save_and_wait(self) -> None:
        self.watchdog.expect_slow_work()
        if self._saved_step < self.progress.step:
            self._save(self.trainer.state())
        with self.ranks.together():
            if self.leader:
                self.leader.folder.wait()
        self.ranks.raise_first(self._mistake)
