"""A sweep's YAML: a base config, changes to it, the space to search and how to search it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from echo_pretrain.cluster.preflight import check_config
from echo_pretrain.cluster.sweep.space import Search, Space
from echo_pretrain.engine.batch_sizes import resolve_batch_sizes
from echo_pretrain.engine.config import BATCH_FIELDS, Config, config_from
from echo_pretrain.settings import SHIPPED, Section, Tree, changed, flatten, read_tree, validate
from shards.errors import UserError

DEFAULT_TRIALS, MAX_TRIALS = 16, 1000
# These say how much is tried and on what, so they may change when a sweep is resumed.
FREE_ON_RESUME = {"trials", "parallel", "ranks", "cpus", "gpus", "data"}


class SweepConfig(Section):
    target: str = Field(description="The label column that the validation probe predicts.")
    metric: Literal["auc", "top1", "mae"] | None = Field(None, description="null: auc, or mae for a number.")
    data: str | None = Field(None, description="The probe's data set; null: the one trained on.")
    where: str | None = Field(None, description="A filter on the probe's clips.")
    clips: int = Field(2000, ge=2, description="The most clips that the probe takes from each split.")
    probes: PositiveInt = Field(9, description="Probes in a whole trial, evenly spaced.")
    search: Search = Field("random", description="grid, random or optuna.")
    trials: PositiveInt | None = Field(None, description="null: the whole grid, or 16.")
    seed: NonNegativeInt = Field(0, description="Of the search; run.seed is that of the training.")
    asha: bool = Field(True, description="Stop weak trials early.")
    grace: PositiveInt = Field(1, description="asha: the first probe at which a trial can be stopped.")
    reduction: float = Field(3, gt=1, description="asha: one trial in this many passes each cut.")
    ranks: PositiveInt = Field(1, description="ZeRO ranks of a trial.")
    gpus: NonNegativeInt | None = Field(None, le=1, description="Of a rank; null: 1 if Ray has any.")
    cpus: PositiveInt | None = Field(None, description="Cores of a rank; null: 1, or a GPU's share.")
    parallel: PositiveInt | None = Field(None, description="The most trials at once; null: all that fit.")


class _Settings(Section):
    sweep: SweepConfig


@dataclass(frozen=True)
class Definition:
    settings: SweepConfig
    space: Space
    base: Tree  # with the sweep's changes

    @property
    def trials(self) -> int:
        wanted = self.settings.trials or (inf if self.settings.search == "grid" else DEFAULT_TRIALS)
        return int(min(wanted, self.space.size))

    def config(self, values: Tree) -> Config:
        return config_from(changed(self.base, values))

    def example(self) -> Config:
        """A trial that could run. A bad value fails only its own trials, unless no value is good."""
        mistakes = []
        for values in self.space.extremes():
            try:
                check_config(config := self.config(values), self.settings.ranks)
                return config
            except UserError as mistake:
                mistakes.append(mistake)
        raise mistakes[0]

    def pin_batch_sizes(self, recorded: Tree | None) -> "Definition":
        """Return a copy whose trials share one derived pair of batch sizes, so that their scores compare.

        Args:
            recorded: The stored config of the sweep that is resumed, if there is one.
        """
        example = self.example()
        if not example.train.derives_batch_sizes:
            return self
        train = resolve_batch_sizes(example, self.settings.ranks, recorded).train
        sizes = {f"train.{name}": getattr(train, name) for name in BATCH_FIELDS}
        return replace(self, base=changed(self.base, sizes))


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("sweeps/*.yaml"))}


def load_definition(sweep: str, overrides: Sequence[str] = ()) -> Definition:
    path = Path(sweep) if Path(sweep).is_file() else shipped_sweeps().get(sweep)
    if path is None:
        names = ", ".join(shipped_sweeps())
        raise UserError(f"There is no sweep {sweep}. Give the path of a YAML file, or one of: {names}.")
    tree = read_tree(str(path), overrides)
    space = Space(tree.pop("space", None))
    changes = changed({}, {key: value for key, value in flatten(tree).items() if "." in key or value})
    base = changes.pop("base", None)
    if not isinstance(base, str):
        raise UserError(f"{sweep} names no config to start from. Add a line such as `base: edmae`.")
    settings = validate(_Settings, {"sweep": changes.pop("sweep", {})}).sweep
    fixed, beside = flatten(changes), path.parent / base
    definition = Definition(
        settings, space, changed(read_tree(str(beside) if beside.is_file() else base), fixed)
    )
    _check(definition, fixed)
    return definition


def _check(definition: Definition, fixed: Tree) -> None:
    for key in definition.space.keys:
        if key in fixed:
            raise UserError(f"{key} is both set and searched. To keep it fixed, add space.{key}=null.")
        if key in ("run.dir", "train.checkpoint_every"):
            raise UserError(f"The sweep sets each trial's {key} itself. Take it out of the space.")
        if key.startswith("train.preferred_"):
            raise UserError(f"{key} cannot be searched. Search {key.replace('preferred_', '')} instead.")
    if definition.settings.search == "grid" and definition.space.size == inf:
        raise UserError(
            "A grid needs a list of values for every key. Give lists, or set sweep.search=random."
        )
    if definition.trials > MAX_TRIALS:
        raise UserError(
            f"That is {definition.trials:,} trials, and a sweep takes {MAX_TRIALS:,}. Set sweep.trials."
        )
