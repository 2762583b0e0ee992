import shlex
import sys

from echo_pretrain.cli import STOPPED
from shards.errors import UserError


def sweep(sweep_yaml: str, /, *overrides: str, ray: str = "local") -> None:
    """Search config keys with Ray Tune, rank the trials by a validation probe, and write best.yaml.

    Example: `echo-pretrain sweep edmae-tiny data.path=data run.dir=sweeps/first sweep.target=view`

    After an interruption, run the same command again.

    Args:
        sweep_yaml: A YAML file, or a shipped sweep: edmae, edmae-tiny or cardiacnet.
        overrides: Changes to it, each as key=value. run.dir is the sweep's folder.
        ray: The head's HOST:PORT, `auto`, or `local` for a private Ray on this machine.
    """
    from rich.console import Console
    from rich.table import Table

    from echo_pretrain.cluster.sweep.definition import load_definition
    from echo_pretrain.cluster.sweep.driver import Sweep
    from echo_pretrain.cluster.sweep.results import table

    job = Sweep(load_definition(sweep_yaml, overrides))
    complete = job.run(ray)
    headings, *rows = (row[:-1] for row in table(job.definition, job.ledger))
    shown = Table(*headings, box=None)
    for row in rows:
        shown.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000
    console.print(shown)
    print(f"Report: {job.folder / 'report.html'}")
    if not complete:
        print("Stopped and saved. The same command resumes.")
        sys.exit(STOPPED)
    if not job.ledger.best():
        failed = next(trial for trial in job.ledger.trials if trial.error)
        raise UserError(f"No trial finished. Trial {failed.name} failed with:\n{failed.error}")
    print(f"Train the best: echo-pretrain pretrain {shlex.quote(str(job.folder / 'best.yaml'))}")
