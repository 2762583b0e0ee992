"""A sweep from start to end: check everything, claim the folder, run the trials, write the results."""

import logging
from collections.abc import Iterator
from typing import Any

import joblib

from echo_pretrain.cluster.preflight import count_steps
from echo_pretrain.cluster.sweep.definition import FREE_ON_RESUME, Definition
from echo_pretrain.cluster.sweep.ledger import Ledger, Probe, State, Trial, find_ledger
from echo_pretrain.cluster.sweep.results import as_text, cause, write_results
from echo_pretrain.cluster.sweep.validation import ValidationProbe
from echo_pretrain.engine.batch_sizes import describe_batch_sizes
from echo_pretrain.engine.config import Config, changed_keys, config_from
from echo_pretrain.settings import Tree
from shards.errors import UserError
from shards.lease import Lease
from shards.location import Location
from shards.ray_pool import LOCAL, ray_session

log = logging.getLogger(__name__)


class Sweep:
    def __init__(self, definition: Definition) -> None:
        """Finds what can be wrong with the command, and writes nothing."""
        self.folder = Location(definition.example().run.dir)
        self._lease, self._found = Lease(self.folder), find_ledger(self.folder)
        self.definition = definition.pin_batch_sizes(self._found.question["config"] if self._found else None)
        example = self.definition.example()
        if self.definition is not definition:
            log.info("Batch sizes: %s.", describe_batch_sizes(example, definition.settings.ranks))
        count_steps(example, definition.settings.ranks, resumes=False)
        probe = ValidationProbe(
            definition.settings, example, self._found.question["revision"] if self._found else None
        )
        self._probe_data = probe.dataset.folder.url
        question = {
            "config": example.shareable(),
            "space": definition.space.as_json(),
            "sweep": definition.settings.model_dump(exclude=FREE_ON_RESUME),
            "revision": probe.dataset.revision,
            "fingerprint": probe.dataset.fingerprint,
        }
        if self._found and (changes := _changes(self._found.question, question, example)):
            listed = "".join(f"\n  {change}" for change in changes)
            raise UserError(
                f"{self.folder} holds another sweep:{listed}\nUndo that, or choose a new run.dir."
            )
        self.ledger = find_ledger(self.folder) or Ledger(question, probe.metric)

    def run(self, address: str) -> bool:
        """Whether every trial has ended."""
        with self._lease:
            if find_ledger(self.folder) != self._found:
                raise UserError(f"Another sweep has just used {self.folder}. Run the command again.")
            # What failed may have been a node or the storage. Whatever else it was will soon fail again.
            for trial in self.ledger.trials:
                if trial.state == "failed":
                    trial.state, trial.error = "unfinished", None
            self.ledger.write(self.folder)
            if self.trials_left:
                log.info("%d trials to run, ranked by validation %s.", self.trials_left, self.ledger.metric)
                self._tune(address)
            write_results(self.folder, self.definition, self.ledger)
        return not self.trials_left

    def _tune(self, address: str) -> None:
        settings = self.definition.settings
        options: dict[str, Any] = {"log_to_driver": False}
        if address == LOCAL:
            # Ranks share cores if they must; otherwise the trial would wait for ever.
            options["num_cpus"] = max(joblib.cpu_count(), settings.ranks * (settings.cpus or 1))
        with ray_session(address, **options):
            from echo_pretrain.cluster.sweep.tuning import run_trials

            run_trials(self, address == LOCAL)

    @property
    def trials_left(self) -> int:
        unfinished = sum(trial.state == "unfinished" for trial in self.ledger.trials)
        return unfinished + max(self.definition.trials - len(self.ledger.trials), 0)

    def trials_to_run(self) -> Iterator[Trial]:
        """Each new one is chosen only when it is asked for, with all that is known by then."""
        settings, trials = self.definition.settings, self.ledger.trials
        yield from [trial for trial in trials if trial.state == "unfinished"]
        while len(trials) < self.definition.trials:
            values = self.definition.space.propose(settings.search, settings.seed, trials, self.ledger.sign)
            trials.append(Trial(len(trials) + 1, values))
            self._save()
            yield trials[-1]

    def orders(self, trial: Trial) -> Tree:
        """For ranks on any node, so with no path that depends on this process's folder."""
        try:
            tree = self.definition.config(trial.values).model_dump(mode="json")
        except UserError as mistake:
            return {"error": str(mistake)}
        tree["run"]["dir"] = (self.folder / "trials" / trial.name).url
        paths = [(tree["data"], "path"), (tree["data"], "cache_dir"), (tree["run"], "init_from")]
        for section, key in paths + [(entry, "path") for entry in tree["data"]["mix"]]:
            section[key] = section[key] and Location(section[key]).url
        settings = self.definition.settings.model_dump() | {
            "data": self._probe_data,
            "metric": self.ledger.metric,
        }
        return {"config": tree, "settings": settings, "revision": self.ledger.question["revision"]}

    def record(
        self, trial: Trial, state: State, probe: Probe | None = None, error: str | None = None
    ) -> None:
        trial.state, trial.error = state, error
        if probe:
            # After a kill, a trial may take the same probe again.
            trial.probes = [*(earlier for earlier in trial.probes if earlier.number < probe.number), probe]
        self._save()
        values = " ".join(f"{key}={as_text(value)}" for key, value in trial.values.items())
        news = f"{self.ledger.metric} {probe.score:.4f} at step {probe.step:,}" if probe else cause(trial)
        log.info(
            "Trial %s (%s)%s: %s", trial.name, values, "" if state == "unfinished" else f" {state}", news
        )
        if state != "unfinished":
            write_results(self.folder, self.definition, self.ledger)

    def _save(self) -> None:
        self._lease.check()
        self.ledger.write(self.folder)


def _changes(before: Tree, now: Tree, example: Config) -> list[str]:
    changes = [
        f"{section}.{key}: {before[section].get(key)} -> {now[section].get(key)}"
        for section in ("space", "sweep")
        for key in before[section] | now[section]
        if before[section].get(key) != now[section].get(key)
    ]
    earlier = config_from(before["config"])
    changes += changed_keys(earlier, example)
    lengths = [(config.train.steps, config.train.epochs) for config in (earlier, example)]
    if lengths[0] != lengths[1]:
        changes.append("train.steps, train.epochs: {} -> {}".format(*lengths))
    if before["fingerprint"] != now["fingerprint"]:
        changes.append("the probe's data set")
    return changes
