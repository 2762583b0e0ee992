"""The `echo-pretrain` command. Each subcommand imports its work only when it runs."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pkgutil import resolve_name

from cyclopts import App, CycloptsError, Group, Parameter

from shards.errors import UserError

CRASHED = 1
USER_MISTAKE = 2
STOPPED = 75  # saved, and the same command resumes
INTERRUPTED = 130

COMMANDS = {
    "Try it": ["demo:demo", "phantom:phantom"],
    "Prepare data": ["archive:shard", "archive:inspect", "archive:verify"],
    "Maintain data": ["maintenance:label", "maintenance:remove", "maintenance:remask", "maintenance:upgrade"],
    "Pretrain": ["pretrain:pretrain", "report:report", "sweep:sweep", "doctor:doctor", "bench:bench"],
    "Evaluate": ["evaluation:probe", "evaluation:finetune", "evaluation:compare"],
    "Use a model": ["inference:predict", "inference:embed", "inference:export", "reconstruct:reconstruct"],
}

app = App(
    name="echo-pretrain",
    help="Pretrain echocardiography models. `echo-pretrain COMMAND --help` gives an example of each.",
    result_action="return_value",
    default_parameter=Parameter(negative=()),
)
groups = {title: Group.create_ordered(title) for title in COMMANDS}
for title, names in COMMANDS.items():
    for order, name in enumerate(names):
        app.command(resolve_name(f"{__name__}.{name}"), group=groups[title], sort_key=order)
# By name, as its options need libraries that a machine which only shards does not have.
app.command(
    f"{__name__}.submit:submit",
    name="submit",
    help="Queue a job on many nodes, with Slurm or Kubernetes.\n\n"
    "Example: `echo-pretrain submit slurm edmae --nodes 2 --gpus 2 data.path=data run.dir=runs/first`",
    group=groups["Pretrain"],
)
app.command(f"{__name__}.pod:pod", name="pod", show=False)


class _PrintHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, as a progress bar replaces standard error while it shows.
        print(self.format(record), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    for package in map(logging.getLogger, ("echo_pretrain", "shards")):
        package.handlers, package.propagate = [_PrintHandler()], False
        package.setLevel(logging.INFO)
    words = sys.argv[1:] if arguments is None else arguments
    if arguments is None and words and words[0] in ("probe", "predict", "embed", "export", "reconstruct"):
        # A fifth of these commands' start-up is spent collecting. Training needs its cycles freed promptly.
        gc.set_threshold(100_000)
    try:
        # The deepspeed launcher adds --local_rank; the same number is in the environment.
        app([word for word in words if not word.startswith("--local_rank=")], exit_on_error=False)
    except CycloptsError:
        sys.exit(USER_MISTAKE)
    except UserError as error:
        _refuse(str(error))
    except ImportError as error:
        if find_spec("torch"):
            raise
        _refuse(
            f"{error.__cause__ or error}. Without torch, echo-pretrain can only prepare data. "
            "Install it again, without --no-deps."
        )
    except BrokenPipeError:  # as in `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(CRASHED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _refuse(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(USER_MISTAKE)
