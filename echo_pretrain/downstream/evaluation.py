"""Score a model on held-out patients, and write all that an evaluation leaves behind."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from echo_pretrain.downstream import cases, models, out_folder
from echo_pretrain.downstream.cases import FORMAT, METRICS, TABLE
from echo_pretrain.downstream.evaluation_page import MAPPED_CASES, Picture, evaluation_page
from echo_pretrain.downstream.features import Extractor, Features, shown
from echo_pretrain.downstream.mask_metrics import measure_frame
from echo_pretrain.downstream.metrics import intervals
from echo_pretrain.downstream.models import Model, Predictor, Segmenter
from echo_pretrain.downstream.targets import Target
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.location import Location

PAGE, CSV = "index.html", "predictions.csv"
FILE_NAMES = (METRICS, TABLE, PAGE, CSV, models.NAME)


class Scored(NamedTuple):
    """The validation and test cases."""

    table: pa.Table
    rows: np.ndarray
    embeddings: np.ndarray | None = None

    def part(self, split: str) -> "Scored":
        chosen = self.table["split"].to_numpy() == split
        embeddings = None if self.embeddings is None else self.embeddings[chosen]
        return Scored(self.table.filter(chosen), self.rows[chosen], embeddings)


def refuse_another(out: Location, question: Tree, asked: Callable[[Tree], Tree]) -> None:
    """`asked` finds the question in an earlier metrics.json."""
    out_folder.refuse_another(out / METRICS, FORMAT, question, asked, FILE_NAMES)


def score_predictor(model: Predictor, dataset: Dataset, target: Target, features: Features) -> Scored:
    target = target.at(features.rows)
    columns = _identity(dataset, target, "study" if model.level == "study" else "key")
    if model.level == "frame":
        columns["frame"] = features.frames
    columns |= cases.truth_columns(model.labels, target.values)
    columns |= cases.prediction_columns(model.labels, model.outputs(features))
    return Scored(pa.table(columns), features.rows, features.pooled["mean"][:, 0])


def score_segmenter(model: Segmenter, dataset: Dataset, target: Target) -> Scored:
    spacings, total = dataset.column("spacing"), dataset.column("mask_frames").to_numpy()[target.rows].sum()
    frames = model.probabilities(dataset, models.labelled_frames(dataset, target.rows), "fp32")
    measured = [
        {"row": row, "frame": frame}
        | measure_frame(mask, guess, model.values.tolist(), spacings[row].as_py())
        for row, frame, mask, guess in shown(frames, int(total))
    ]
    columns = {name: np.array([frame[name] for frame in measured]) for name in measured[0]}
    rows = columns.pop("row")
    return Scored(pa.table(_identity(dataset, target.at(rows), "key") | columns), rows)


def publish(out: Location, kind: str, facts: Tree, model: Model, dataset: Dataset, scored: Scored) -> Tree:
    """Returns what metrics.json holds. `facts` go there under `kind`, the command's name."""
    result: Tree = {"format": FORMAT}
    for split in ("test", "val"):
        table = scored.part(split).table
        result[split] = intervals(cases.scorer(table, model.labels), table["patient"].to_numpy())
    result[kind] = facts | out_folder.describe_revision(dataset)
    result[kind]["labels"] = [label.model_dump(mode="json") for label in model.labels]
    out_folder.begin_answer(out / METRICS, FORMAT, result)
    (out / models.NAME).write(models.model_bytes(model, dataset))
    with (out / TABLE).writing() as file:
        pq.write_table(scored.table, file)
    out_folder.write_csv(out / CSV, scored.table)
    test = scored.part("test")
    page = evaluation_page(kind, result, model.labels, test.table, *_pictures(model, dataset, test))
    (out / PAGE).write(page.encode(errors="replace"))
    return result


def _identity(dataset: Dataset, target: Target, name: str) -> cases.Columns:
    return {name: dataset.column(name).take(target.rows), "patient": target.patients, "split": target.splits}


def _pictures(model: Model, dataset: Dataset, test: Scored) -> tuple[Picture, np.ndarray, np.ndarray]:
    """A way to draw any test case, and the places and embeddings of those that the map shows."""
    mapped = np.sort(np.random.default_rng(0).permutation(len(test.rows))[:MAPPED_CASES])
    if "frame" in test.table.column_names:
        frames = test.table["frame"].to_numpy()
    else:
        frames = dataset.column("frames").to_numpy()[test.rows] // 2

    def picture(place: int) -> tuple[np.ndarray, ...]:
        row, frame = int(test.rows[place]), int(frames[place])
        pixels = dataset.frames(row, [frame])[0]
        if isinstance(model, Predictor):
            return (pixels,)
        ((*_, guess),) = model.probabilities(dataset, [(row, frame, None)], "fp32")
        return pixels, dataset.masks(row)[frame], model.values[guess.argmax(0)]

    if test.embeddings is not None:
        return picture, mapped, test.embeddings[mapped]
    clips = Extractor(model.encoder, "clip")(dataset, np.unique(test.rows[mapped]), ["mean"])
    return picture, mapped, clips.pooled["mean"][clips.rows.searchsorted(test.rows[mapped]), 0]
