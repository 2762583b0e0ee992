"""The leader's hold on a run folder. Writes happen in the background, one at a time and in order."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy

import yaml

from echo_pretrain.engine import snapshots
from echo_pretrain.engine.checkpoints import Checkpoints, Progress, Tensors
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.metrics_log import Line, MetricsLog
from echo_pretrain.engine.run_record import CHECKPOINTS, RunRecord
from shards.errors import UserError
from shards.lease import Lease
from shards.location import PARTIAL, Location

STOP_FILE = "STOP"
LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 1, 5


class RunFolder:
    def __init__(self, config: Config, lease: Lease) -> None:
        self.location, self._config, self._lease = Location(config.run.dir), config, lease
        self.checkpoints = Checkpoints(self.location / CHECKPOINTS)
        self.stop_requested = False
        self._writer = ThreadPoolExecutor(1, "writer")
        self._saving: Future[None] | None = None
        self._polling: Future[None] | None = None
        self._polled = time.monotonic()
        self._failure: Exception | None = None

    @classmethod
    @contextmanager
    def claim(cls, config: Config) -> Iterator["RunFolder"]:
        with Lease(config.run.dir) as lease:
            folder = cls(config, lease)
            try:
                yield folder
            finally:
                folder._writer.shutdown(cancel_futures=True)

    def begin(self, record: RunRecord, step: int) -> None:
        record.write(self.location)
        (self.location / "config.yaml").write(yaml.safe_dump(record.config, sort_keys=False).encode())
        self._metrics = MetricsLog(self.location, step)
        for folder in (self.checkpoints.folder, self.location / snapshots.FOLDER):
            with folder.explained("make"):
                folder.make()
        self.checkpoints.prune(step, self._config.train.keep_checkpoints)
        self._tidy()

    def log(self, line: Line) -> None:
        try:
            self._metrics.append(line)
        except UserError as error:
            self._failure = self._failure or error

    def save(self, progress: Progress, tensors: Tensors) -> None:
        """Returns once the save before it is done, so that at most two are in memory."""
        if self._saving:
            self._saving.result()
        self._saving = self._submit(self._save, deepcopy(progress), tensors)

    def save_snapshot(self, step: int, snapshot: snapshots.Snapshot) -> None:
        every = self._config.train.checkpoint_every
        self._submit(snapshots.write_snapshot, self.location, step, snapshot, every)

    def finish(self, record: RunRecord, name: str, encoder: bytes) -> None:
        self._submit((self.location / name).write, encoder)
        self._submit(record.write, self.location)
        self.wait()

    def check(self) -> None:
        """Raise if a write has failed. Now and then, also look for the stop file and publish the metrics."""
        interval = LOCAL_POLL_SECONDS if self.location.is_local else REMOTE_POLL_SECONDS
        if time.monotonic() - self._polled > interval and (self._polling is None or self._polling.done()):
            self._polled, self._polling = time.monotonic(), self._submit(self._poll)
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        self._submit(self._metrics.publish).result()
        if self._failure:
            raise self._failure

    def _submit(self, write: Callable[..., None], *arguments: object) -> Future[None]:
        def guarded() -> None:
            # Nothing follows a failed write, so a checkpoint never lacks its metrics.
            if self._failure is None:
                try:
                    self._lease.check()
                    write(*arguments)
                except Exception as error:
                    self._failure = error

        return self._writer.submit(guarded)

    def _save(self, progress: Progress, tensors: Tensors) -> None:
        self._metrics.publish()
        self.checkpoints.write(progress, tensors)
        self.checkpoints.prune(progress.step, self._config.train.keep_checkpoints)

    def _poll(self) -> None:
        if not self.location.is_local:
            self._metrics.publish()
        # The file stays until the next start, so that a job script can tell why the job ended.
        self.stop_requested |= STOP_FILE in self.location.sizes()

    def _tidy(self) -> None:
        """Remove what a stop or a kill left behind."""
        for folder in (self.location, self.location / snapshots.FOLDER):
            for name in folder.sizes():
                if name == STOP_FILE or name.endswith(PARTIAL):
                    (folder / name).remove()
