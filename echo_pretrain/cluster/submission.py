"""A checked job, as either scheduler is given it."""

import hashlib
import json
import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import jinja2
import yaml

from echo_pretrain.cluster.site import Options
from echo_pretrain.settings import read_tree, shipped_configs
from shards.errors import UserError

if TYPE_CHECKING:
    from echo_pretrain.downstream.finetune import FineTuning
    from echo_pretrain.engine.config import Config

log = logging.getLogger(__name__)

Command = Literal["pretrain", "doctor", "bench"]

CREDENTIAL = re.compile("SECRET|PASSWORD|(TOKEN|_KEY|KEY_ID)$", re.IGNORECASE)
URL_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")


@dataclass(frozen=True)
class Submission:
    command: str
    words: list[str]  # what follows the command
    config: "Config"
    nodes: int
    rehearse: Callable[[int], object]  # given the rank count, opens the inputs and any run to be resumed
    sources: Sequence[str | None] = ()  # what it reads besides the data

    @classmethod
    def of_config(cls, command: Command, name: str, overrides: Sequence[str], nodes: int) -> "Submission":
        from echo_pretrain.cluster.preflight import count_steps
        from echo_pretrain.engine.config import load_config

        config = load_config(name, overrides)
        config.build_method()
        return cls(command, [portable(name), *overrides], config, nodes, partial(count_steps, config))

    @classmethod
    def of_fine_tuning(cls, tuning: "FineTuning", words: list[str], nodes: int) -> "Submission":
        from echo_pretrain.cluster.outline import outline, rehearse_fine_tuning
        from echo_pretrain.downstream.encoders import TIMM_PREFIX

        run = None if tuning.run.startswith(TIMM_PREFIX) else tuning.run
        sources = [run, tuning.question.weights, *tuning.pretrained_on]
        return cls("finetune", words, outline(tuning), nodes, partial(rehearse_fine_tuning, tuning), sources)

    def check(self, options: Options) -> None:
        """Opens no path."""
        from echo_pretrain.engine.batch_sizes import resolve_batch_sizes

        if self.nodes < 1:
            raise UserError("--nodes must be at least 1.")
        refuse_passwords(self.words)
        resolve_batch_sizes(self.config, self.nodes * options.ranks_per_node)
        if not options.gpus:
            warn("no GPU is asked for, so the job will run on CPUs. Add --gpus N.")

    @property
    def name(self) -> str:
        """Valid for both schedulers, and the same whenever this run is submitted."""
        folder = self.config.run.dir.rstrip("/")
        readable = re.sub("[^a-z0-9]+", "-", PurePosixPath(folder).name.lower())[:24].strip("-")
        digest = hashlib.sha256(folder.encode(errors="replace")).hexdigest()[:6]
        return "-".join(filter(None, [self.command, readable, digest]))

    @property
    def inputs(self) -> list[str]:
        """Where the job reads from, besides its own folder."""
        paths = [entry.path for entry in self.config.data.entries]
        return list(filter(None, [*paths, self.config.run.init_from, *self.sources]))


def portable(config: str) -> str:
    """A file travels inside the job: the nodes need not see it, and a later edit changes nothing."""
    shipped = config in shipped_configs() and not Path(config).is_file()
    return config if shipped else json.dumps(read_tree(config), ensure_ascii=False)


def refuse_passwords(texts: Sequence[str]) -> None:
    if any(map(URL_PASSWORD.search, texts)):
        raise UserError(
            "A URL holds a password, which others could read in the job. "
            "Take it out, and give it to the nodes through their environment or a Secret."
        )


def warn(message: str) -> None:
    log.warning("WARNING: %s", message)


def render(template: str, **values: Any) -> str:
    """Nothing is escaped unless the template says how: `| shell` or `| yaml`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shell": shlex.quote, "yaml": _flow_yaml}
    return environment.get_template(template).render(**values)


class _QuotingDumper(yaml.SafeDumper):
    """Kubernetes' YAML reader takes a bare `y` or `1e3` for something else than text."""


_QuotingDumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"')
)


def _flow_yaml(value: Any) -> str:
    options: dict[str, Any] = {"default_flow_style": True, "sort_keys": False, "width": sys.maxsize}
    return yaml.dump(value, Dumper=_QuotingDumper, **options).strip()


def call(arguments: Sequence[str], text: str = "", environment: Mapping[str, str] | None = None) -> str:
    """A scheduler's own command, with `text` as its input."""
    try:
        done = subprocess.run(arguments, input=text, capture_output=True, encoding="utf-8", env=environment)
    except FileNotFoundError:
        raise UserError(
            f"{arguments[0]} is not on PATH. Submit from a machine that has it, or add --dry-run."
        ) from None
    if done.returncode:
        raise UserError(f"{arguments[0]} refused the job:\n{done.stderr.strip()}")
    sys.stderr.write(done.stderr)
    return done.stdout
