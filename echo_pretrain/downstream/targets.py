"""What is predicted, and on which patients: label columns as classes or numbers, or masks."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PositiveInt, model_validator

from echo_pretrain.settings import Section
from shards.dataset import Dataset
from shards.errors import UserError
from shards.ingest.people import find_people
from shards.manifest import SPLITS
from shards.masks import UNLABELLED

log = logging.getLogger(__name__)

MASK = "mask"
# Whole numbers with more values than this are a quantity, such as an ejection fraction.
MAX_NUMBERED_CLASSES = 10
MAX_CLASSES = 1000
ALL, NONE = "all", "none"  # for --classes: each value is a class, or the column is a number

Level = Literal["frame", "clip", "study"]


class Question(Section):
    """The options that `probe` and `finetune` share."""

    target: str
    rules: str | None = None  # --classes
    where: str | None = None
    level: Level = "clip"
    patients: PositiveInt | None = None
    fraction: float | None = Field(None, gt=0, le=1)
    random_init: bool = False
    weights: str | None = None
    seed: int = Field(0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.patients and self.fraction:
            raise ValueError("Give --patients or --fraction, not both.")
        if self.rules and (self.wants_masks or len(self.columns) > 1):
            raise ValueError("--classes divides one label column, so give --target just that.")
        if not self.columns or (MASK in map(str.casefold, self.columns) and len(self.columns) > 1):
            raise ValueError("--target takes label columns, separated by commas, or `mask` alone.")
        return self

    @property
    def columns(self) -> list[str]:
        return [name.strip() for name in self.target.split(",") if name.strip()]

    @property
    def random_seed(self) -> int | None:
        return self.seed if self.random_init else None

    @property
    def wants_masks(self) -> bool:
        return self.target.strip().casefold() == MASK


class Label(Section):
    """One thing to predict. Its statistics are those of the training split."""

    column: str
    suffix: str = ""  # tells its scores from those of the other labels
    classes: tuple[str, ...] = ()  # none for a number; for masks, the pixel values
    shares: tuple[float, ...] = ()  # of each class
    mean: float = 0.0
    spread: float = 1.0

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    def expected(self, values: np.ndarray) -> np.ndarray:
        """[N, outputs]: a perfect model's probabilities, or the numbers."""
        return np.eye(self.outputs)[values.astype(int)] if self.classes else values[:, None]

    def error(self, values: np.ndarray, outputs: np.ndarray) -> float:
        """What settings are chosen by. For classes it is the Brier score: smooth, and bounded."""
        known = ~np.isnan(values)
        return float(np.square((outputs[known] - self.expected(values[known])) / self.spread).sum(1).mean())


@dataclass(frozen=True)
class Target:
    labels: tuple[Label, ...]
    rows: np.ndarray  # the labelled ones
    values: np.ndarray  # [rows, labels]: a number, a class's place in `classes`, or NaN
    splits: np.ndarray
    patients: np.ndarray

    def take(self, chosen: np.ndarray) -> "Target":
        columns = self.rows, self.values, self.splits, self.patients
        return Target(self.labels, *(column[chosen] for column in columns))

    def part(self, *splits: str) -> "Target":
        return self.take(np.isin(self.splits, splits))

    def counts(self) -> dict[str, int]:
        return {split: int((self.splits == split).sum()) for split in SPLITS}

    def at(self, rows: np.ndarray) -> "Target":
        return self.take(np.searchsorted(self.rows, rows))


def read_target(dataset: Dataset, question: Question, moving: bool) -> Target:
    """Every labelled clip. With `moving`, stills are left out.

    So are the test clips of anyone who is also in another split, which a format 1 data set can hold.
    """
    if question.wants_masks:
        found = [(Label(column=MASK), np.where(dataset.column("mask_frames").to_numpy() > 0, 0, np.nan))]
    else:
        columns = list(dict.fromkeys(map(dataset.index.resolve, question.columns)))
        found = [_read_label(dataset, name, question, several=len(columns) > 1) for name in columns]
    labels, values = tuple(label for label, _ in found), np.column_stack([values for _, values in found])
    usable = dataset.passing(question.where) & (dataset.column("frames").to_numpy() > moving)
    usable &= ~np.isnan(values).all(1)
    rows = np.flatnonzero(usable & ~find_leaked_test_rows(dataset))
    splits, patients = (dataset.column(name).take(rows).to_numpy() for name in ("split", "patient"))
    values = values[rows]
    if question.level == "study" and not question.wants_masks:
        values = _study_values(labels, values, dataset.column("study").take(rows).to_numpy())
    return Target(labels, rows, values, splits, patients)


def find_leaked_test_rows(dataset: Dataset) -> np.ndarray:
    """Return a mask of the test clips whose person is also in another split."""
    return find_people(dataset).in_several_splits & dataset.in_split("test")


def count_relabeled_clips(old: Dataset, new: Dataset, question: Question) -> int:
    """Count the clips of `old` whose target values, or selection by `question.where`, differ in `new`."""

    def read_values(dataset: Dataset) -> dict[str, tuple]:
        if question.wants_masks:
            # A sample's JSON holds the checksum of its masks.
            has_masks = pc.greater(dataset.column("mask_frames"), 0)
            columns = [pc.if_else(has_masks, dataset.column("json_crc32"), None)]
        else:
            columns = [dataset.column(name) for name in question.columns]
        selected = dataset.passing(question.where)
        keys, *values = (column.filter(selected).to_pylist() for column in (dataset.column("key"), *columns))
        rows = zip(keys, zip(*values, strict=True), strict=True)
        return {key: row for key, row in rows if any(value is not None for value in row)}

    old_values = read_values(old)
    new_values = read_values(new)
    return sum(old_values.get(key) != new_values.get(key) for key in old.column("key").to_pylist())


def for_training(target: Target, question: Question, wanted: Sequence[str] = SPLITS) -> Target:
    """With only the training patients asked for, and with their statistics in its labels."""
    target = target.part(*wanted)
    for label, values in zip(target.labels, target.values.T, strict=True):
        if empty := [split for split in wanted if np.isnan(values[target.splits == split]).all()]:
            filtered = f" and passes `{question.where}`" if question.where else ""
            raise UserError(
                f"No usable clip in the {empty[0]} split has a value for {label.column}{filtered}. Label "
                f"patients in each of: {', '.join(wanted)}. A video encoder cannot use stills."
            )
    target = target.take((target.splits != "train") | np.isin(target.patients, _draw(target, question)))
    if question.wants_masks:
        return target
    return replace(target, labels=tuple(map(_measured, target.labels, target.part("train").values.T)))


def folds(target: Target, count: int, untestable: np.ndarray, seed: int) -> Iterator[Target]:
    """Each fold is tested once, with the next as its validation. `untestable` rows always train."""
    patients = np.setdiff1d(target.patients, target.patients[untestable])
    if not 3 <= count <= len(patients):
        raise UserError(
            f"--folds is {count}, and takes from 3 to {len(patients):,}: the labelled patients that the "
            "encoder was not pretrained on."
        )
    groups = np.array_split(np.random.default_rng(seed).permutation(patients), count)
    for number in range(count):
        tested, validating = (np.isin(target.patients, groups[(number + ahead) % count]) for ahead in (0, 1))
        yield replace(target, splits=np.select([tested, validating], ["test", "val"], "train"))


def mask_label(dataset: Dataset, training_rows: np.ndarray) -> Label:
    blank: list[bool] = []

    def count(row: int) -> np.ndarray:
        masks = dataset.masks(row).values()
        blank.extend([not mask.any() for mask in masks])
        return np.sum([np.bincount(mask.ravel(), minlength=UNLABELLED + 1) for mask in masks], 0)

    with ThreadPoolExecutor() as threads, dataset.folder.explained("read"):
        pixels = sum(threads.map(count, training_rows.tolist()), np.zeros(UNLABELLED + 1))[:UNLABELLED]
    values = np.union1d([0], np.flatnonzero(pixels))
    if len(values) < 2:
        raise UserError("The training masks hold only background, so there is nothing to learn.")
    if 2 * sum(blank) > len(blank):
        log.warning(
            "%d of %d training masks are all zeros, and teach that nothing is there. If those frames were "
            "only left unlabelled, shard again with --blank-masks unlabelled.",
            sum(blank),
            len(blank),
        )
    shares = pixels[values] / pixels.sum()
    return Label(column=MASK, classes=tuple(map(str, values)), shares=tuple(shares.tolist()))


def _read_label(dataset: Dataset, name: str, question: Question, several: bool) -> tuple[Label, np.ndarray]:
    column, suffix = dataset.column(name), f"_{name}" * several
    kind = (question.rules or "").strip().casefold()
    if question.rules and kind not in (ALL, NONE):
        rules = tuple(rule.strip() for rule in question.rules.split(","))
        return Label(column=name, classes=rules), _by_rules(dataset, name, rules)
    distinct = pc.unique(column.filter(dataset.passing(question.where))).drop_null().sort()
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        numbers = distinct.to_numpy()
        many = len(numbers) > 2 and (len(numbers) > MAX_NUMBERED_CLASSES or (numbers % 1).any())
        if kind == NONE or (many and kind != ALL):
            return Label(column=name, suffix=suffix), column.cast(pa.float64()).to_numpy()
    elif kind == NONE:
        raise UserError(f"{name} does not hold numbers, so leave out --classes {NONE}.")
    if len(distinct) > MAX_CLASSES:
        raise UserError(
            f"{name} has {len(distinct):,} different values; the most classes is {MAX_CLASSES:,}."
        )
    label = Label(column=name, suffix=suffix, classes=distinct.cast(pa.string()).to_pylist())
    return label, pc.index_in(column, distinct).cast(pa.float64()).to_numpy()


def _by_rules(dataset: Dataset, name: str, rules: tuple[str, ...]) -> np.ndarray:
    if len(rules) < 2:
        raise UserError("--classes takes `all`, `none`, or two or more values or rules: '>=55,<=50'.")
    parts = (re.split(r"\s+and\s+", rule, flags=re.I) for rule in rules)
    members = np.array([np.all([dataset.matching(name, part) for part in rule], 0) for rule in parts])
    if shared := np.count_nonzero(members.sum(0) > 1):
        raise UserError(f"{shared:,} clips fit more than one of --classes. Make the rules exclusive.")
    return np.where(members.any(0), members.argmax(0), np.nan)


def _study_values(labels: tuple[Label, ...], values: np.ndarray, studies: np.ndarray) -> np.ndarray:
    """Each clip gets the one value that its study has."""
    names, study_of = np.unique(studies, return_inverse=True)
    least, most = np.full((2, len(names), len(labels)), np.nan)
    np.fmin.at(least, study_of, values)
    np.fmax.at(most, study_of, values)
    for label, differing in zip(labels, (least < most).sum(0), strict=True):
        if differing:
            raise UserError(
                f"{label.column} differs between the clips of {differing:,} studies. Leave out --level study."
            )
    return most[study_of]


def _draw(target: Target, question: Question) -> np.ndarray:
    """Training patients. A smaller draw is part of a larger one, and every class is among the first."""
    training = target.part("train")
    patients, patient_of = np.unique(training.patients, return_inverse=True)
    count = question.patients or max(round((question.fraction or 1) * len(patients)), 1)
    if count > len(patients):
        raise UserError(f"--patients is {count:,}, but {len(patients):,} training patients are labelled.")
    place = np.random.default_rng(question.seed).permutation(len(patients))
    in_turn = place[patient_of].argsort()
    for label, values in zip(target.labels, training.values[in_turn].T, strict=True):
        if label.classes:
            firsts = patient_of[in_turn[np.unique(values, return_index=True)[1]]]
            place[firsts] -= len(patients) * (place[firsts] >= 0)
    return patients[place.argsort()[:count]]


def _measured(label: Label, values: np.ndarray) -> Label:
    values = values[~np.isnan(values)]
    if len(np.unique(values)) < 2:
        raise UserError(f"{label.column} has one value only in training, so there is nothing to learn.")
    if label.classes:
        shares = np.bincount(values.astype(int), minlength=label.outputs) / len(values)
        return label.model_copy(update={"shares": tuple(shares.tolist())})
    return label.model_copy(update={"mean": float(values.mean()), "spread": float(values.std())})
