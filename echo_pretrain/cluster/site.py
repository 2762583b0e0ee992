"""What a cluster wants to be told: from a site file, then from the command line."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    create_model,
)

from echo_pretrain.settings import Section, parse_yaml, validate
from shards.errors import UserError

SCHEDULERS = ("slurm", "kubernetes")
CPUS_PER_GPU = 4


def spelt(pattern: str, advice: str) -> AfterValidator:
    """Refuses text that does not match."""

    def check(text: str, field: ValidationInfo) -> str:
        if not re.fullmatch(pattern, text):
            raise UserError(f"{field.field_name}: {text!r} is not {advice}.")
        return text

    return AfterValidator(check)


T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Options(Section):
    """Those of both schedulers."""

    gpus: NonNegativeInt = Field(0, description="GPUs on each node. Each gets a rank.")
    ranks: PositiveInt | None = Field(None, description="Ranks on each node, where there are no GPUs; 1.")
    cpus: PositiveInt | None = Field(None, description="Cores for each rank; 4 with GPUs.")
    retries: NonNegativeInt = Field(2, description="Times that the job starts again after a crash; 2.")

    @property
    def ranks_per_node(self) -> int:
        if self.gpus and self.ranks not in (None, self.gpus):
            raise UserError(f"--ranks {self.ranks} does not fit --gpus {self.gpus}. Leave --ranks out.")
        return self.gpus or self.ranks or 1

    @property
    def cpus_per_rank(self) -> int | None:
        return self.cpus or (CPUS_PER_GPU if self.gpus else None)


OptionsT = TypeVar("OptionsT", bound=Options)


def with_site(given: OptionsT, site: Path | None, scheduler: str) -> OptionsT:
    """An option that was given replaces the site file's, or for a list, adds to it."""
    if site is None:
        return given
    kind: Any = type(given)
    try:
        file = validate(
            create_model("Site", __base__=Section, **{scheduler: kind}), _section(site, scheduler)
        )
    except UserError as error:
        raise UserError(f"In the site file {site}: {error}") from None
    kept = getattr(file, scheduler)
    changes = given.model_dump(exclude_unset=True)
    lists = {key: getattr(kept, key) + value for key, value in changes.items() if isinstance(value, list)}
    return kept.model_copy(update=changes | lists)


def _section(site: Path, scheduler: str) -> dict[str, Any]:
    try:
        tree = parse_yaml(site.expanduser().read_bytes(), source="It")
    except OSError as error:
        raise UserError(f"It cannot be read ({error.strerror}). Check the path.") from None
    if not isinstance(tree, dict) or not isinstance(tree.get(scheduler), dict):
        raise UserError(f"There is no `{scheduler}:` section. Put the options under one.")
    if unknown := sorted(tree.keys() - SCHEDULERS):
        raise UserError(
            f"{unknown[0]} is outside the sections {' and '.join(SCHEDULERS)}. Indent it under one."
        )
    # As on the command line, `pull-secret` is `pull_secret`; a key left blank is not set.
    return {scheduler: {key.replace("-", "_"): value for key, value in tree[scheduler].items() if value}}
