"""A batch script that saves, requeues and resumes."""

import os
import re
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Annotated

from pydantic import Field

from echo_pretrain.cluster.site import Options, Several, spelt
from echo_pretrain.cluster.submission import CREDENTIAL, Submission, call, refuse_passwords, render, warn
from shards.errors import UserError

MAX_GRACE_SECONDS = 300

Word = Annotated[str, spelt(r"[\w.,:@+-]+", "a name without spaces")]
Time = Annotated[
    str, spelt(r"(\d+-)?\d+(:\d+){0,2}", "a time limit such as 90 (minutes), 12:00:00 or 2-00:00:00")
]
Size = Annotated[str, spelt(r"(?i)\d+([KMGT]B?)?", "a size such as 200G")]
Option = Annotated[str, spelt(r"-{0,2}[A-Za-z][\w-]*([= ].+)?", "one sbatch option, such as --qos=high")]


class SlurmOptions(Options):
    partition: Word | None = Field(None, description="The partition, or several with commas.")
    account: Word | None = Field(None, description="The account to charge.")
    time: Time | None = Field(None, description="The time limit of each start, such as 12:00:00.")
    grace: int | None = Field(
        None, ge=1, le=65535, description="Seconds before the limit at which the job saves; up to 300."
    )
    gpu_type: Word | None = Field(None, description="The GPUs' type as the cluster names it, such as a100.")
    memory: Size | None = Field(None, description="Memory on each node, such as 200G.")
    setup: Several[str] = Field([], description="A shell line to run first, such as `module load cuda`.")
    image: str | None = Field(None, description="An Apptainer image that holds echo-pretrain.")
    bind: Several[str] = Field([], description="A folder to show in the image, besides the job's own.")
    sbatch: Several[Option] = Field([], description="Any other sbatch option, such as `--sbatch=--qos=high`.")


def script(job: Submission, options: SlurmOptions, here: bool = True) -> str:
    """With `here`, the job runs in this folder and this Python environment, wherever it is submitted from."""
    from echo_pretrain.cluster.preflight import local_path

    _refuse_credentials(options.setup + options.sbatch)
    if not options.time:
        warn("there is no --time, so the partition's default limit applies.")
    folder = local_path(job.config.run.dir)
    paths = filter(None, map(local_path, [job.config.run.dir, *job.inputs]))
    return render(
        "job.sbatch",
        job=job,
        options=options,
        directives=list(map(_directive, _sbatch_options(job, options))),
        workdir=str(Path.cwd()) if here else None,
        programs=sysconfig.get_path("scripts") if here else None,
        folder=str(folder.expanduser()) if folder else None,
        image=options.image and os.path.expanduser(options.image),  # noqa: PTH111 (it may be a URL)
        binds=[*map(_bind, paths), *options.bind] if options.image else [],
    )


def submit(job: Submission, options: SlurmOptions) -> str:
    """Gives what to tell the user."""
    from shards.location import Location

    text = script(job, options)
    job.rehearse(job.nodes * options.ranks_per_node)
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on PATH. Submit from a login node, or add --dry-run.")
    if options.image and "://" not in options.image and not Path(options.image).expanduser().exists():
        raise UserError(f"There is no image {options.image}. Build one from launch/apptainer.def.")
    folder = Location(job.config.run.dir)
    with folder.explained("make"):
        folder.make()
    kept = folder / f"{job.command}.sbatch"
    kept.write(text.encode())
    # Slurm drops the backslashes in a log's path.
    logs = Path(folder.path) if folder.is_local and "\\" not in folder.path else Path()
    output = [f"--output={str(logs).replace('%', '%%')}/slurm-%j.out"]
    if re.search(r"^#SBATCH (--output|-o)", text, re.MULTILINE):
        output = []
    # SBATCH_PARTITION and its like override a script's directives, but not the command line.
    flags = [word for option in _sbatch_options(job, options) for word in _arguments(option)]
    number = call(["sbatch", "--parsable", *flags, *output], text, _environment()).strip().partition(";")[0]
    lines = [f"Submitted job {number}. Its script is {kept}."]
    if output:
        lines.append(f"  Watch: tail -F {shlex.quote(str(logs / f'slurm-{number}.out'))}")
    return "\n".join([*lines, f"  End it: scancel {number}"])


def _refuse_credentials(lines: list[str]) -> None:
    refuse_passwords(lines)
    written_out = re.findall(r"""(\w+)=["']?[^\s"'$`]""", "\n".join(lines))
    if name := next((name for name in written_out if CREDENTIAL.search(name)), None):
        raise UserError(
            f"{name} looks like a credential, and the script is kept in the run folder. Export it before "
            "you submit, or have --setup read it from a file."
        )


def _environment() -> dict[str, str]:
    """Inside another job, its settings would pass through sbatch and steer the new job's srun."""
    inherited = re.compile("SLURM_(?!CONF|CLUSTERS$|JWT$)|SRUN_")
    nested = "SLURM_JOB_ID" in os.environ
    return {name: value for name, value in os.environ.items() if not (nested and inherited.match(name))}


def _sbatch_options(job: Submission, options: SlurmOptions) -> list[str]:
    values = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": options.ranks_per_node,
        "cpus-per-task": options.cpus_per_rank,
        "gres": options.gpus and ":".join(filter(None, ["gpu", options.gpu_type, str(options.gpus)])),
        "mem": options.memory,
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "signal": f"B:USR1@{_grace(options)}",
        "open-mode": "append",
    }
    extra = [option if option.startswith("-") else f"--{option}" for option in options.sbatch]
    return [*(f"--{name}={value}" for name, value in values.items() if value), "--requeue", *extra]


def _arguments(option: str) -> list[str]:
    return option.split(" ", 1) if re.match(r"[\w-]+ ", option) else [option]


def _directive(option: str) -> str:
    """sbatch reads these lines itself, with quoting rules of its own."""
    name, separator, value = [*re.split("([= ])", option, maxsplit=1), "", ""][:3]
    if re.search(r"""[\s"'#\\]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + separator + value


def _grace(options: SlurmOptions) -> int:
    limit = _seconds(options.time) if options.time else 0
    if limit and options.grace and options.grace >= limit:
        raise UserError(f"--grace {options.grace} leaves no time to train within --time {options.time}.")
    return options.grace or min(MAX_GRACE_SECONDS, -(-limit // 4) or MAX_GRACE_SECONDS)


def _seconds(time: str) -> int:
    """M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock = time.rpartition("-")
    parts = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _bind(path: Path) -> str:
    path = path.expanduser().absolute()
    if re.search('[,:"]', str(path)):
        raise UserError(f"Apptainer cannot be shown {path}, as it holds a comma, colon or quote. Rename it.")
    return str(path)
