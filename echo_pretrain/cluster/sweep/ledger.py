"""sweep.json: every trial's values, scores and fate. With their run folders, a sweep's whole state.

Ray Tune's own saved state is a pickle that leaves out ASHA's cut-offs, so it is never read.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Literal, NamedTuple

from echo_pretrain.engine import records
from echo_pretrain.settings import Tree
from shards.location import Location

FORMAT = 1
NAME = "sweep.json"
OWN_NAMES = {"run.json", "trials", "trials.csv", "best.yaml", "report.html"}

State = Literal["finished", "stopped", "unfinished", "failed"]


class Probe(NamedTuple):
    number: int  # 1 to sweep.probes: trials of different lengths are compared at the same share of them
    step: int
    score: float


@dataclass
class Trial:
    number: int
    values: Tree
    state: State = "unfinished"
    probes: list[Probe] = field(default_factory=list)
    error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.number:03d}"


@dataclass
class Ledger:
    question: Tree  # what must stay the same for the trials to be comparable
    metric: str
    trials: list[Trial] = field(default_factory=list)
    format: int = FORMAT

    @property
    def sign(self) -> int:
        return -1 if self.metric == "mae" else 1

    def ranked(self) -> list[Trial]:
        """Best first: by how far each got, and then by its last score."""

        def merit(trial: Trial) -> tuple[float, ...]:
            last = trial.probes[-1] if trial.probes else Probe(0, 0, 0)
            return trial.state != "failed", last.number, self.sign * last.score

        return sorted(self.trials, key=merit, reverse=True)

    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.state == "finished"), None)

    def write(self, folder: Location) -> None:
        (folder / NAME).write(json.dumps(asdict(self), indent=1).encode())


def find_ledger(folder: Location) -> Ledger | None:
    return records.find(folder / NAME, "sweep", FORMAT, OWN_NAMES, _ledger)


def _ledger(fields: Tree) -> Ledger:
    trials = [
        Trial(**each | {"probes": [Probe(*probe) for probe in each["probes"]]}) for each in fields["trials"]
    ]
    return replace(Ledger(**fields), trials=trials)
