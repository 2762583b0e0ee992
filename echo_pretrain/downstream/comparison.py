"""Two evaluations on the same patients."""

import io
import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from echo_pretrain.downstream import cases
from echo_pretrain.downstream.cases import FORMAT, METRICS, TABLE
from echo_pretrain.downstream.metrics import Interval, difference, intervals
from echo_pretrain.downstream.targets import Label
from echo_pretrain.engine.records import check_format
from echo_pretrain.settings import Tree
from shards.errors import UserError
from shards.location import Location


def compare(first: str, second: str) -> tuple[dict[str, dict[str, Interval]], list[Tree]]:
    """Each test score of two evaluations, and the first's less the second's, with a paired interval.

    Also gives the labels.
    """
    (ours, our_labels), (theirs, their_labels) = tested_cases(first), tested_cases(second)
    shared = [
        name for name in ours.column_names if name in ("key", "study", "frame") or name.startswith("truth")
    ]
    alike = set(shared) <= set(theirs.column_names) and ours.select(shared).equals(theirs.select(shared))
    if not alike or [label.column for label in our_labels] != [label.column for label in their_labels]:
        raise UserError(
            "A paired comparison needs the same test cases with the same labels. "
            "Give both evaluations the same DATA, --target, --classes, --level, --where and --folds."
        )
    scorers = cases.scorer(ours, our_labels), cases.scorer(theirs, their_labels)
    named = {"first": scorers[0], "second": scorers[1], "difference": difference(*scorers)}
    found = {name: intervals(scorer, ours["patient"].to_numpy()) for name, scorer in named.items()}
    return found, [label.model_dump() for label in our_labels]


def read_revision(out: str) -> int | None:
    """Return the data revision of a finished evaluation, or None if its version did not record one."""
    file = Location(out) / METRICS
    with file.explained("read"):
        result = json.loads(file.read())
    return result.get("probe", result.get("finetune")).get("revision")


def tested_cases(out: str) -> tuple[pa.Table, Sequence[Label]]:
    folder = Location(out)
    if not {METRICS, TABLE} <= folder.sizes().keys():
        raise UserError(f"There is no {folder / TABLE}. Give the --out of a finished `probe` or `finetune`.")
    with folder.explained("read"):
        result, table = (
            json.loads((folder / METRICS).read()),
            pq.read_table(io.BytesIO((folder / TABLE).read())),
        )
    check_format(result, FORMAT, folder)
    table = table.filter(table["split"].to_numpy() == "test")
    order = [(name, "ascending") for name in ("key", "study", "frame") if name in table.column_names]
    return table.sort_by(order), [
        Label(**label) for label in result.get("probe", result.get("finetune"))["labels"]
    ]
