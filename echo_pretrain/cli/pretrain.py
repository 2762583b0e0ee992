import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from echo_pretrain.cli import CRASHED, STOPPED, USER_MISTAKE

if TYPE_CHECKING:
    from echo_pretrain.engine.ranks import Ranks
    from echo_pretrain.engine.stopping import StopRequests

log = logging.getLogger(__name__)


def pretrain(config: str, /, *overrides: str) -> None:
    """Train a method, or resume the run in run.dir. Also runs under deepspeed, torchrun and srun.

    Example: `echo-pretrain pretrain edmae-tiny data.path=data run.dir=runs/first train.steps=500`

    Exit status: 0 finished; 75 stopped and saved, so run it again; 2 needs your attention; 1 crashed.

    Args:
        config: A YAML file, or a shipped config such as edmae, edmae-tiny or cardiacnet.
        overrides: Changes to it, each as key=value.
    """
    as_job(partial(_train, config, overrides))


def as_job(work: Callable[["Ranks", "StopRequests"], int]) -> None:
    """Run `work` as one rank of a job, and exit with the status that it gives."""
    from echo_pretrain.engine.stopping import StopRequests

    requests = StopRequests()
    # Before torch is imported, which takes long enough for a signal to arrive.
    with requests.listening():
        from echo_pretrain.engine.ranks import Ranks, SharedMistake, lost_contact

        ranks = Ranks()
        if not ranks.leads:
            logging.getLogger("echo_pretrain").setLevel(logging.WARNING)
        try:
            status = work(ranks, requests)
        except SharedMistake as mistake:
            if ranks.leads:
                print(f"Error: {mistake}", file=sys.stderr, flush=True)
            status = USER_MISTAKE
        except RuntimeError as error:
            if not lost_contact(error):
                raise
            log.error(
                "Error: lost contact with another rank. The same command resumes from the last checkpoint."
            )
            sys.exit(CRASHED)
        with suppress(RuntimeError):
            ranks.leave()
    if status:
        sys.exit(status)


def stopped(step: int, steps: int) -> int:
    log.info("Stopped and saved at step %d of %d. The same command resumes.", step, steps)
    return STOPPED


def _train(config: str, overrides: Sequence[str], ranks: "Ranks", requests: "StopRequests") -> int:
    from echo_pretrain.engine.config import load_config

    with ranks.together():
        settings = load_config(config, overrides)
    from echo_pretrain.engine import job

    outcome = job.pretrain(settings, ranks, requests)
    if not outcome.finished:
        return stopped(*outcome)
    log.info("Finished. Report: %s", ranks.from_leader(lambda: _report(settings.run.dir)))
    return 0


def _report(run: str) -> str:
    from echo_pretrain.report.run import write_report

    return str(write_report(run))
