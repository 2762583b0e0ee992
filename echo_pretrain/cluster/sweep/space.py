"""The keys that a sweep searches, and the values that its next trial gets."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf, prod
from typing import Any, Literal, Self

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from pydantic import model_validator

from echo_pretrain.cluster.sweep.ledger import Trial
from echo_pretrain.settings import Section, Tree, validate
from shards.errors import UserError

Search = Literal["grid", "random", "optuna"]

RANDOM_STARTS = 5  # trials that Optuna sees the end of before it models anything
DRAWS = 100  # that may be spent on finding values that no trial has had
FORMS = "Give a list such as [0.5, 0.75], or a range such as {min: 1e-4, max: 1e-2, log: true}."


class Range(Section):
    min: float
    max: float
    log: bool = False
    integer: bool = False

    @model_validator(mode="after")
    def _can_be_drawn_from(self) -> Self:
        if self.min >= self.max or (self.log and self.min <= 0):
            raise ValueError("min must be below max, and with log: true, above 0.")
        if self.integer and (self.min % 1 or self.max % 1):
            raise ValueError("With integer: true, min and max must be whole numbers.")
        return self

    def rounded(self, value: float) -> float:
        """To as many digits as a person would write."""
        return round(value) if self.integer else float(np.clip(float(f"{value:.4g}"), self.min, self.max))


class Space:
    def __init__(self, tree: Any) -> None:
        found = dict(_dimensions(tree)) if isinstance(tree, dict) else {}
        self.keys = {key: dimension for key, dimension in found.items() if dimension}
        if not self.keys:
            raise UserError(f"The sweep has no keys under `space:`. {FORMS}")
        self.size = prod(len(each) if isinstance(each, list) else inf for each in self.keys.values())

    def as_json(self) -> Tree:
        return {key: each if isinstance(each, list) else each.model_dump() for key, each in self.keys.items()}

    def extremes(self) -> Iterator[Tree]:
        """Every key's first value; then each other value, one at a time; then every key's last."""
        values = {
            key: each if isinstance(each, list) else [each.rounded(each.min), each.rounded(each.max)]
            for key, each in self.keys.items()
        }
        first = {key: each[0] for key, each in values.items()}
        yield first
        yield from (first | {key: value} for key, each in values.items() for value in each[1:])
        yield {key: each[-1] for key, each in values.items()}

    def propose(self, search: Search, seed: int, earlier: Sequence[Trial], sign: int) -> Tree:
        """A function of the trials so far, so there is no state to lose. Higher `sign * score` is better."""
        taken = [trial.values for trial in earlier]
        for attempt in range(0 if search == "grid" else DRAWS):
            own_seed = int(np.random.SeedSequence([seed, len(earlier), attempt]).generate_state(1)[0])
            values = self._draw(own_seed, earlier if search == "optuna" and not attempt else [], sign)
            if values not in taken or (attempt == DRAWS - 1 and self.size == inf):
                return values
        grid = (dict(zip(self.keys, values, strict=True)) for values in product(*self.keys.values()))
        return next(values for values in grid if values not in taken)

    def _draw(self, seed: int, earlier: Sequence[Trial], sign: int) -> Tree:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_STARTS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        distributions = {key: _distribution(each) for key, each in self.keys.items()}
        for trial in (trial for trial in earlier if trial.state != "unfinished"):
            # Optuna ranks a pruned trial by how far it got, and then by its score there.
            scores = {probe.number: sign * probe.score for probe in trial.probes if trial.state != "failed"}
            finished = trial.state == "finished"
            known = optuna.trial.create_trial(
                state=TrialState.COMPLETE if finished else TrialState.PRUNED,
                value=sign * trial.probes[-1].score if finished else None,
                intermediate_values=scores,
                distributions=distributions,
                params={
                    key: each.index(trial.values[key]) if isinstance(each, list) else trial.values[key]
                    for key, each in self.keys.items()
                },
            )
            study.add_trial(known)
        drawn = study.ask(distributions).params
        return {
            key: each[drawn[key]] if isinstance(each, list) else each.rounded(drawn[key])
            for key, each in self.keys.items()
        }


def _distribution(dimension: list[Any] | Range) -> optuna.distributions.BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    if dimension.integer:
        return IntDistribution(int(dimension.min), int(dimension.max), dimension.log)
    return FloatDistribution(dimension.min, dimension.max, dimension.log)


def _dimensions(tree: Tree, prefix: str = "") -> Iterator[tuple[str, list[Any] | Range | None]]:
    """Keys may be dotted or nested. None takes a key out of the search."""
    for name, value in tree.items():
        key = prefix + name
        if isinstance(value, dict) and not value.keys() & Range.model_fields.keys():
            yield from _dimensions(value, f"{key}.")
        elif isinstance(value, dict):
            try:
                yield key, validate(Range, value)
            except UserError as error:
                raise UserError(f"space.{key} is not a range: {error} {FORMS}") from None
        elif isinstance(value, list) and value:
            yield key, [each for place, each in enumerate(value) if each not in value[:place]]
        elif value is None:
            yield key, None
        else:
            raise UserError(f"space.{key} has nothing to choose from. {FORMS}")
