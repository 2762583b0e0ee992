"""Run a probed or fine-tuned model on new files, or on a data set."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from echo_pretrain.downstream.cases import prediction_columns
from echo_pretrain.downstream.features import by_study
from echo_pretrain.downstream.mask_files import mask_file
from echo_pretrain.downstream.models import Predictor, Segmenter, load_model
from echo_pretrain.downstream.out_folder import begin_answer, lock_output, refuse_another, write_csv
from echo_pretrain.downstream.predict_inputs import Encoded, open_clips
from echo_pretrain.engine import hardware
from shards.lease import Lease
from shards.location import Location
from shards.sources import without_extension

FORMAT = 1
RECORD = "predict.json"
PREDICTIONS = "predictions.csv"
MASKS = "masks"


def predict(
    model_dir: str,
    inputs: Sequence[str],
    out: Path,
    where: str | None = None,
    precision: str = "fp32",
) -> pa.Table:
    """Writes OUT/predictions.csv, and any masks, and returns the table."""
    with lock_output(Location(out), (RECORD, PREDICTIONS)) as lease:
        return _write_predictions(model_dir, inputs, lease, where, precision)


def _write_predictions(
    model_dir: str, inputs: Sequence[str], lease: Lease, where: str | None, precision: str
) -> pa.Table:
    device, folder = hardware.default_device(), lease.folder
    hardware.tune(device)
    question = {
        "model": str(Location(model_dir)),
        "inputs": [str(Location(name)) for name in inputs],
        "where": where,
    }
    record = folder / RECORD
    refuse_another(record, FORMAT, question)
    model, stored = load_model(model_dir, device)
    clips = open_clips(inputs, where, stored, folder)
    column = clips.column
    # The record waits for a result, or it would bar a corrected command.
    content = question | clips.revision_fields
    files: dict[str, str] = {}
    if isinstance(model, Segmenter):
        for name, masks in clips.masks(model, precision):
            if not files:
                begin_answer(record, FORMAT, content, private=True)
            files[name] = _write_masks(masks, name, folder, f"{len(files):06d}-" * (column == "file"))
        parts = [pa.table({column: _text(files), "prediction": list(files.values())})]
    else:
        parts = [_table(model, column, part) for part in clips.features(model, precision)]
        lease.check()
        begin_answer(record, FORMAT, content, private=True)
    failed = pa.table({column: _text(clips.failures), "error": _text(clips.failures.values())})
    table = pa.concat_tables([*parts, failed], promote_options="default").sort_by(column)
    write_csv(folder / PREDICTIONS, table)
    # An earlier or killed run may have left masks of clips that are no longer among the inputs.
    for name in {f"{MASKS}/{name}" for name in (folder / MASKS).sizes()} - set(files.values()):
        (folder / name).remove()
    return table


def _text(values: Iterable[object]) -> pa.Array:
    """A file's name need not be valid UTF-8."""
    return pa.array([str(value).encode(errors="backslashreplace").decode() for value in values], pa.string())


def _table(model: Predictor, column: str, part: Encoded) -> pa.Table:
    clips, studies = part.features, part.studies
    cases = by_study(clips, studies, model.poolings) if model.level == "study" else clips
    table = pa.table(prediction_columns(model.labels, model.outputs(cases)))
    if model.level == "frame":
        table = table.add_column(0, "frame", [clips.frames])
    elif model.level == "study":
        case_of = {study: case for case, study in enumerate(dict.fromkeys(studies))}
        table = table.take([case_of[study] for study in studies]).add_column(0, "study", _text(studies))
    return table.add_column(0, column, _text(part.names))


def _write_masks(masks: np.ndarray, source: str, out: Location, prefix: str) -> str:
    ending, data = mask_file(masks, source)
    stem = re.sub(r"[^\w.-]", "_", without_extension(Path(source).name))[-60:]
    (out / MASKS).make()
    (out / (name := f"{MASKS}/{prefix}{stem}{ending}")).write(data)
    return name
