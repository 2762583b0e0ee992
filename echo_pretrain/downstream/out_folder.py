"""The folder of an answer. Asking the same again replaces it, and nothing else is ever overwritten."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from echo_pretrain.engine.records import check_format
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.lease import Lease
from shards.location import PARTIAL, Location
from shards.spreadsheet import csv_bytes

ROWS_AT_ONCE = 1024


@contextmanager
def lock_output(directory: Location, names: Collection[str], is_single_file: bool = False) -> Iterator[Lease]:
    """Refuse a second writer until the block ends, and delete what a killed one left of the files `names`.

    With `is_single_file`, `names` has one item, and other commands may write other files to `directory`.
    """
    _check_not_file(directory)
    is_new = directory.is_local and not Path(directory.path).exists()
    try:
        with Lease(directory, next(iter(names)) if is_single_file else "") as lease:
            for name in directory.sizes():
                # The form is NAME.RANDOM.partial.
                if name.endswith(PARTIAL) and name.rsplit(".", 2)[0] in names:
                    (directory / name).remove()
            yield lease
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only if the command was refused
                Path(directory.path).rmdir()


def _check_not_file(directory: Location) -> None:
    if directory.is_local and Path(directory.path).is_file():
        raise UserError(f"{directory} is a file, not a folder. Choose a new --out.")


def describe_revision(dataset: Dataset) -> Tree:
    """Return the fields with which every result names its data."""
    return {"revision": dataset.revision, "fingerprint": dataset.fingerprint}


def refuse_another(
    record: Location,
    format: int,
    question: Tree,
    asked: Callable[[Any], Tree] = dict,
    names: Collection[str] | None = None,
) -> None:
    """`asked` finds the question in the record, which is written before the folder's other `names`.

    Without `names`, the folder is the answer's alone.
    """
    folder = record.parent
    _check_not_file(folder)
    # A kill can leave the record half written, under another name.
    found = [name for name in folder.sizes() if not name.startswith(".") and not name.endswith(PARTIAL)]
    present = [name for name in found if names is None or name in names]
    if record.name not in found:
        if present:
            raise UserError(
                f"{folder} holds {present[0]}, which is no part of this result. Choose a new --out."
            )
        return
    try:
        with record.explained("read"):
            content = json.loads(record.read())
        check_format(content, format, record)
        earlier = asked(content)
        differing = [key for key, value in question.items() if earlier[key] != value]
    except (ValueError, KeyError, TypeError):
        differing = ["kind"]
    if differing:
        raise UserError(f"{folder} holds a result with another {differing[0]}. Choose a new --out.")


def begin_answer(record: Location, format: int, content: Tree, private: bool = False) -> None:
    """A `private` folder names its input files, so only its owner may read it."""
    with record.explained("write"):
        record.parent.make()
        if private:
            Path(record.parent.path).chmod(0o700)
    record.write(json.dumps({"format": format} | content, indent=1).encode())


def write_csv(file: Location, table: pa.Table) -> None:
    """NaN is left empty."""
    batches = (batch.to_pydict().values() for batch in table.to_batches(ROWS_AT_ONCE))
    rows = (row for columns in batches for row in zip(*columns, strict=True))
    file.write(
        csv_bytes(table.column_names, ([cell if cell == cell else None for cell in row] for row in rows))
    )
