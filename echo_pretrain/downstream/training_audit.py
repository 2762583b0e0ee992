"""Find the runs and models that were trained on given people, directly or through an earlier run."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Pin, find_pinned
from echo_pretrain.downstream import models
from echo_pretrain.downstream.cases import METRICS
from echo_pretrain.downstream.encoders import TIMM_PREFIX
from echo_pretrain.downstream.leaks import LONGEST_LINEAGE
from echo_pretrain.downstream.targets import Question, for_training, read_target
from echo_pretrain.engine import encoder_file, run_record, weights_file
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import read_removals
from shards.ingest.people import match_tombstones
from shards.location import Location

# From the most to the least serious. A result has the most serious status among its sources.
TRAINED = "Trained on them"
UNKNOWN = "May have been trained on them"
EVALUATED = "Not trained on them, but may hold their predictions or images"
CLEAR = "Not trained on them"
STATUSES = (TRAINED, UNKNOWN, EVALUATED, CLEAR)
MAX_SEARCH_DEPTH = 4


class Finding(NamedTuple):
    status: str
    reason: str = ""


class UsedRows(NamedTuple):
    """Boolean masks over the rows of a data set."""

    trained: np.ndarray
    evaluated: np.ndarray


def audit(paths: Sequence[str], data: str, tombstones: set[str]) -> dict[str, Finding]:
    """Check each run, model or encoder at or under `paths` for the people with these `tombstones`."""
    auditor = _Auditor(data, tombstones)
    findings: dict[str, Finding] = {}
    for path in paths:
        locations = list(_find_artifacts(Location(path), MAX_SEARCH_DEPTH))
        if not locations:
            raise UserError(
                f"--runs: there is no run or model at or under {Location(path)}. Nothing was removed."
            )
        findings |= {str(location): auditor.check(location.url) for location in locations}
    return findings


def format_findings(findings: dict[str, Finding]) -> Iterator[str]:
    """List the affected results under their status, and count the others."""
    for status in STATUSES[:-1]:
        matches = {path: finding.reason for path, finding in findings.items() if finding.status == status}
        if matches:
            yield f"{status}:"
            yield from (f"  {path}" + f" ({reason})" * bool(reason) for path, reason in matches.items())
    clear_count = sum(finding.status == CLEAR for finding in findings.values())
    yield f"{clear_count:,} of {len(findings):,} runs and models are not affected."


def _find_artifacts(location: Location, depth: int) -> Iterator[Location]:
    if location.name.endswith(".safetensors"):
        if location.name in location.parent.sizes():
            yield location
    elif location.fs.isdir(location.path):
        names = sorted(location.sizes())
        is_artifact = not {run_record.NAME, encoder_file.NAME, models.NAME}.isdisjoint(names)
        if is_artifact:
            yield location
        for name in names if depth else ():
            if not (is_artifact and (name.endswith(".safetensors") or name in run_record.OWN_NAMES)):
                yield from _find_artifacts(location / name, depth - 1)


class _Auditor:
    def __init__(self, data: str, tombstones: set[str]) -> None:
        self._data = data
        self._tombstones = tombstones
        self._match_rows = cache(lambda url, revision: match_tombstones(Dataset(url, revision), tombstones))

    def check(self, path: str, depth: int = 0) -> Finding:
        try:
            findings = list(self._check_artifact(path, depth))
        except UserError as error:
            return Finding(UNKNOWN, str(error))
        return min(findings, key=lambda finding: STATUSES.index(finding.status), default=Finding(CLEAR))

    def _check_artifact(self, path: str, depth: int) -> Iterator[Finding]:
        file = encoder_file.encoder_location(path)
        directory = file.parent
        names = directory.sizes()
        is_own_file = file.name in (encoder_file.NAME, models.NAME)
        if is_own_file and run_record.NAME in names:
            yield from self._check_run(run_record.read_record(directory.url), directory, depth)
        elif is_own_file and METRICS in names and (probe := _read_json(directory / METRICS).get("probe")):
            yield from self._check_probe(probe, directory, depth)
        else:
            yield from self._check_weights(file if file.name in names else directory / models.NAME)

    def _check_run(self, record: run_record.RunRecord, directory: Location, depth: int) -> Iterator[Finding]:
        data = DataConfig(**record.config["data"])
        method = record.config["method"]
        question = Question(**method["task"]["question"]) if method["name"] == "finetune" else None
        for entry, pin in zip(data.entries, record.pins, strict=True):
            select = (
                partial(_select_labeled, question)
                if question
                else partial(_select_filtered, [data.where, entry.where])
            )
            yield self._check_data(pin, entry.path, select)
        parents = [record.config["run"]["init_from"]]
        if question and not question.random_init:
            parents.append(method["source"])
        for parent in filter(None, parents):
            yield self._check_parent(parent, directory, depth)

    def _check_probe(self, probe: Tree, directory: Location, depth: int) -> Iterator[Finding]:
        question = Question(**{name: probe[name] for name in Question.model_fields if name in probe})
        # An earlier version's result does not name its revision, so the newest stands in for it.
        pin = Pin(probe["revision"], probe["fingerprint"]) if "revision" in probe else None
        yield self._check_data(
            pin, probe["data"], partial(_select_labeled, question, has_folds=bool(probe.get("folds")))
        )
        if not question.random_init:
            yield self._check_parent(probe["run"], directory, depth)

    def _check_parent(self, parent: str, directory: Location, depth: int) -> Finding:
        if parent.startswith(TIMM_PREFIX):
            return Finding(CLEAR)
        finding = self.check(parent, depth + 1) if depth < LONGEST_LINEAGE else Finding(UNKNOWN)
        if finding.status == UNKNOWN:
            # If the parent has moved, the child's own weights still list the data that they inherited.
            for name in {encoder_file.NAME, models.NAME} & directory.sizes().keys():
                inherited = {own.status for own in self._check_weights(directory / name)}
                if TRAINED in inherited:
                    finding = Finding(TRAINED)
        if finding.status in (EVALUATED, CLEAR):
            return Finding(CLEAR)
        return Finding(
            finding.status, f"started from {parent}" + f": {finding.reason}" * bool(finding.reason)
        )

    def _check_weights(self, file: Location) -> Iterator[Finding]:
        """A weights file lists its data sets' revisions, but not their paths or filters."""
        if file.name not in file.parent.sizes():
            raise UserError("its record was not found")
        _, metadata = weights_file.read(file, "an encoder or a model", models.FORMAT, "format")
        encoder = metadata.get("encoder", metadata)
        for pin in encoder["data"]:
            finding = self._check_data(
                Pin(pin["revision"], pin["fingerprint"]), self._data, partial(_select_filtered, [])
            )
            yield Finding(CLEAR) if finding.status == EVALUATED else finding
        if "heads" in metadata:
            yield Finding(UNKNOWN, f"without its {METRICS}, the data that fitted its head is not known")
        if encoder.get("continued"):
            yield Finding(UNKNOWN, "it started from a run whose record was not found")

    def _check_data(self, pin: Pin | None, path: str, select: Callable[[Dataset], UsedRows]) -> Finding:
        for candidate in (path, self._data):
            with suppress(UserError):
                if (dataset := find_pinned(candidate, pin) if pin else Dataset(candidate)) is not None:
                    break
        else:
            return Finding(UNKNOWN, "its training data was not found")
        rows = self._match_rows(dataset.folder.url, dataset.revision)
        # The rows of someone who was removed earlier are gone, so only their split can be checked.
        removed_splits = {
            split
            for removal in read_removals(dataset.folder)
            if not self._tombstones.isdisjoint(removal.tombstones)
            for fingerprint, counts in removal.clip_counts.items()
            if pin is None or fingerprint == pin.fingerprint
            for split in counts
        }
        if not rows.any() and not removed_splits:
            return Finding(CLEAR)
        used = select(dataset)
        if (rows & used.trained).any():
            return Finding(TRAINED)
        if any((used.trained & dataset.in_split(split)).any() for split in removed_splits):
            return Finding(TRAINED, "judged by split, since their rows were removed before")
        is_evaluated = any((used.evaluated & dataset.in_split(split)).any() for split in removed_splits)
        return Finding(EVALUATED if is_evaluated or (rows & used.evaluated).any() else CLEAR)


def _select_filtered(filters: Sequence[str | None], dataset: Dataset) -> UsedRows:
    """Pretraining reads the training split, and draws its snapshots from the validation split."""
    passing = np.all([dataset.passing(where) for where in (None, *filters)], 0)
    return UsedRows(passing & dataset.in_split("train"), passing & dataset.in_split("val"))


def _select_labeled(question: Question, dataset: Dataset, has_folds: bool = False) -> UsedRows:
    target = read_target(dataset, question, moving=False)
    used = UsedRows(np.zeros(len(dataset), bool), np.zeros(len(dataset), bool))
    used.evaluated[target.part("val", "test").rows] = True
    if has_folds:
        used.trained[target.rows] = True
    elif dataset.manifest.previous_fingerprints:
        # An earlier removal has changed which patients `--patients` and `--fraction` would draw.
        used.trained[target.part("train").rows] = True
    else:
        used.trained[for_training(target, question, ["train"]).rows] = True
    return used


def _read_json(file: Location) -> Tree:
    with file.explained("read"):
        try:
            return json.loads(file.read())
        except ValueError as error:
            raise UserError(f"{file} is damaged ({error}).") from None
