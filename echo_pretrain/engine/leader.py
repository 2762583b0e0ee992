"""What rank 0 alone does: it holds the run folder, logs, and saves."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor

from echo_pretrain.engine import encoder_file
from echo_pretrain.engine.checkpoints import WEIGHTS, Checkpoint, Progress, Tensors, under
from echo_pretrain.engine.collapse import collapse_metrics
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.metrics_log import Line
from echo_pretrain.engine.monitor import Monitor
from echo_pretrain.engine.run_folder import RunFolder
from echo_pretrain.engine.run_record import RunRecord, best_checkpoint, find_record
from echo_pretrain.engine.snapshots import Photographer
from echo_pretrain.methods.base import Method
from shards.errors import UserError

log = logging.getLogger(__name__)

Evaluate = Callable[[int, Method], dict[str, float]]
"""Gets the step and a plain copy of the method at each scheduled checkpoint. Its numbers are logged."""


class Leader(ExitStack):
    def __init__(self, config: Config, photographer: Photographer, evaluate: Evaluate | None) -> None:
        super().__init__()
        self._config, self._photographer, self._evaluate = config, photographer, evaluate

    def begin(self, found: RunRecord | None, record: RunRecord) -> Checkpoint:
        """Claim the folder, in which `found` was seen, and give the state to start from."""
        # A new run reads its first weights before it makes its folder.
        checkpoint = None if found else self._first_weights()
        self.folder, self._record = self.enter_context(RunFolder.claim(self._config)), record
        if find_record(self.folder.location) != found:
            raise UserError(f"Another job has just used {self.folder.location}. Run the command again.")
        checkpoint = checkpoint or self.folder.checkpoints.newest() or self._first_weights()
        step = checkpoint.progress.step
        _announce(record, step)
        record.starts[-1]["step"] = step
        self.folder.begin(record, step)
        if not step:
            self._snapshot(0, under(checkpoint.tensors(), WEIGHTS))
        self.monitor = Monitor(self._config, step, record.steps)
        self.enter_context(self.monitor.showing())
        return checkpoint

    def log(
        self, progress: Progress, metrics: dict[str, float], features: Tensor, state: Tensors
    ) -> float | None:
        """`state` is empty except at a scheduled checkpoint. Gives the validation error, if there is one."""
        line: Line = {"step": progress.step, **metrics, **collapse_metrics(features)}
        line |= self.monitor.speed(progress.step) | {"skipped": progress.skipped, "damaged": progress.damaged}
        if state:
            line |= self._snapshot(progress.step, under(state, WEIGHTS))
        if state and (error := self._photographer.method.validation_error()) is not None:
            line["val_error"] = error
        if state and self._evaluate:
            line |= self._evaluate(progress.step, self._photographer.method)
        self.folder.log(line)
        self.monitor.show(line)
        return line.get("val_error")

    def best_encoder(self) -> Tensors:
        method, best = self._photographer.method, best_checkpoint(self._config.run.dir)
        method.load_state_dict(under(best.tensors(), WEIGHTS))
        return method.encoder().state_dict()

    def finish(self, encoder: encoder_file.Encoder) -> None:
        self._record.exported_step = self._record.steps
        self.folder.finish(self._record, encoder_file.NAME, encoder.to_bytes())

    def _snapshot(self, step: int, weights: Tensors) -> Line:
        if weights:
            self._photographer.method.load_state_dict(weights)
        snapshot = self._photographer.take()
        self.folder.save_snapshot(step, snapshot)
        return {name: value.item() for name, value in snapshot.items() if value.ndim == 0}

    def _first_weights(self) -> Checkpoint:
        if not self._config.run.init_from:
            return Checkpoint(Progress(), b"")
        checkpoint = best_checkpoint(self._config.run.init_from)
        theirs = {name: value.shape for name, value in under(checkpoint.tensors(), WEIGHTS).items()}
        ours = {name: value.shape for name, value in self._photographer.method.state_dict().items()}
        if unlike := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise UserError(
                f"run.init_from: {len(unlike)} tensors of that run, such as {unlike[0]}, do not fit this "
                "network. Give both runs the same method section and data.channels."
            )
        return Checkpoint(Progress(), checkpoint.data)


def _announce(record: RunRecord, step: int) -> None:
    *earlier, start = record.starts
    how = "{ranks} x {device}, {precision}, ZeRO stage {zero_stage}, decoding with {decoder}".format_map(
        start
    )
    log.info("%s %d steps on %s.", f"Resuming after {step} of" if step else "Starting", record.steps, how)
    settings = {key: value for key, value in start.items() if key != "removals"}
    if step and (changed := [key for key, value in settings.items() if earlier[-1].get(key, value) != value]):
        log.info(
            "Changed since the last start: %s. The order stays; rounding will differ.", ", ".join(changed)
        )
