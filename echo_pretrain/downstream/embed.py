"""Every clip's features, as Parquet."""

import json
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from echo_pretrain.downstream.encoders import open_encoder, ready_encoder, run_name
from echo_pretrain.downstream.features import Extractor, Pooling
from echo_pretrain.downstream.out_folder import describe_revision, lock_output
from echo_pretrain.downstream.targets import Level
from echo_pretrain.engine import hardware
from echo_pretrain.engine.records import check_format
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

FORMAT = 1
KEY = b"echo_pretrain"
CLIPS_AT_ONCE = 1024
IDENTITY = ("key", "patient", "study", "split")


def embed(
    run: str,
    data: str,
    out: str,
    where: str | None = None,
    level: Level = "clip",
    pooling: Pooling = "mean",
    weights: str | None = None,
    precision: str = "fp32",
) -> tuple[int, int]:
    """Gives the number of rows written, and of stills that a video encoder left out."""
    device, dataset, file = hardware.default_device(), Dataset(data), Location(out)
    hardware.tune(device)
    request = {
        "run": run_name(run),
        "data": str(dataset.folder),
        "where": where,
        "level": level,
        "pooling": pooling,
        "weights": weights,
    }
    with lock_output(file.parent, [file.name], is_single_file=True):
        _refuse_another(file, request)
        encoder = ready_encoder(open_encoder(run, weights), dataset, where, device)
        selected = dataset.select(where)
        rows = selected[dataset.column("frames").to_numpy()[selected] > encoder.video]
        if not len(rows):
            raise UserError(
                f"No usable clip of {dataset.folder} is left. Loosen --where; a video encoder needs cines."
            )
        metadata = {KEY: json.dumps({"format": FORMAT, **request, **describe_revision(dataset)}).encode()}
        extract = Extractor(encoder, level, precision=precision)
        return _write_features(file, metadata, extract, dataset, rows, pooling), len(selected) - len(rows)


def _write_features(
    file: Location,
    metadata: dict[bytes, bytes],
    extract: Extractor,
    dataset: Dataset,
    rows: np.ndarray,
    pooling: Pooling,
) -> int:
    described = dataset.index.read([*IDENTITY, *dataset.labels]).combine_chunks()
    written = 0
    with file.writing() as sink, ExitStack() as cleanup:
        for start in range(0, len(rows), CLIPS_AT_ONCE):
            features = extract(dataset, rows[start : start + CLIPS_AT_ONCE], [pooling])
            table, values = described.take(features.rows), features.pooled[pooling]
            added = {"frame": features.frames} if extract.level == "frame" else {}
            added["features"] = pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
            table = pa.table(
                dict(zip(table.column_names, table.columns, strict=True)) | added, metadata=metadata
            )
            if not written:
                writer = cleanup.enter_context(pq.ParquetWriter(sink, table.schema, use_dictionary=False))
            writer.write_table(table)
            written += len(table)
    return written


def _refuse_another(file: Location, request: Tree) -> None:
    if file.name not in file.parent.sizes():
        return
    try:
        with file.open() as opened:
            earlier = (pq.read_schema(opened).metadata or {}).get(KEY)
    except (pa.ArrowInvalid, OSError):
        earlier = None
    if earlier:
        check_format(json.loads(earlier), FORMAT, file)
    if not earlier or not request.items() <= json.loads(earlier).items():
        raise UserError(f"{file} exists, and is not these features. Give --out a new file.")
