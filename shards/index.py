"""The Parquet index: one row for each clip, read a column or a row group at a time."""

from __future__ import annotations

import difflib
import threading
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shards.errors import UserError
from shards.location import Location

Result = TypeVar("Result")

ROW_GROUP = 65_536
TAR_BLOCK = 512

# docs/shard-format.md gives the meaning of each column. Label columns follow these.
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "patient": pa.string(),
        "study": pa.string(),
        "split": pa.string(),
        "anonymous": pa.bool_(),
        "frames": pa.int32(),
        "fps": pa.float64(),
        "mode": pa.string(),
        "colour": pa.bool_(),
        "scanner": pa.string(),
        "mask_frames": pa.int32(),
        "spacing": pa.float64(),
        "orientation": pa.int8(),
        "source_width": pa.int32(),
        "source_height": pa.int32(),
        "crop_left": pa.int32(),
        "crop_top": pa.int32(),
        "crop_width": pa.int32(),
        "crop_height": pa.int32(),
        "stored_width": pa.int32(),
        "stored_height": pa.int32(),
        "redacted_fraction": pa.float64(),
        "redaction_mask": pa.binary(),
        "pixel_hash": pa.string(),
        "content_hash": pa.string(),
        "region_hash": pa.string(),
        "identity_hashes": pa.string(),
        "shard": pa.int32(),
        "json_offset": pa.int64(),
        "json_bytes": pa.int32(),
        "json_crc32": pa.uint32(),
        "video_offset": pa.int64(),
        "video_bytes": pa.int64(),
    }
)

PIXEL_COLUMNS = ("pixel_hash", "content_hash", "region_hash")


class Address(NamedTuple):
    """All that must stay in memory to read a clip: 20 bytes."""

    shard: int
    json_offset: int
    json_bytes: int
    json_crc32: int


def next_member(offset: int, length: int) -> int:
    """Where the data of the following tar member starts: after padding and one header."""
    return offset + length + -length % TAR_BLOCK + TAR_BLOCK


def set_column(table: pa.Table, name: str, values: list | pa.Array) -> pa.Table:
    field = SCHEMA.field(name)
    return table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))


def add_missing_columns(table: pa.Table) -> pa.Table:
    """Give a format 1 table the later columns of `SCHEMA`, filled with nulls."""
    for position, field in enumerate(SCHEMA):
        if field.name not in table.column_names:
            table = table.add_column(position, field, pa.nulls(len(table), field.type))
    return table


def index_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=ROW_GROUP, compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


class Index:
    """Thread-safe."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self._lock = threading.Lock()
        self._addresses: dict[int, list[np.ndarray]] = {}
        self._metadata = self._with_file(pq.read_metadata)
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self.names: list[str] = self._metadata.schema.names

    def __len__(self) -> int:
        return self._starts[-1]

    def resolve(self, name: str) -> str:
        """The column that a user means, whatever the letter case."""
        if name in self.names:
            return name
        folded = {column.casefold(): column for column in self.names}
        if name.casefold() in folded:
            return folded[name.casefold()]
        near = difflib.get_close_matches(name.casefold(), folded, n=1)
        hint = f" Did you mean {folded[near[0]]!r}?" if near else ""
        labels = ", ".join(column for column in self.names if column not in SCHEMA.names)
        raise UserError(
            f"The data set has no column {name!r}.{hint} Its labels are: {labels or 'none'}. "
            "Add labels with `echo-pretrain shard SRC OUT --labels FILE --columns a,b`, or with `label`."
        )

    def read(self, columns: list[str] | None = None, group: int | None = None) -> pa.Table:
        def read(source: pa.NativeFile) -> pa.Table:
            file = pq.ParquetFile(source, metadata=self._metadata, page_checksum_verification=True)
            if group is None:
                return file.read(columns, use_threads=False)
            return file.read_row_group(group, columns, use_threads=False)

        return self._with_file(read)

    def read_optional(self, name: str) -> pa.ChunkedArray:
        """Read a column of `SCHEMA`, or return nulls if the index predates it."""
        if name in self.names:
            return self.read([name]).column(0)
        return pa.chunked_array([pa.nulls(len(self), SCHEMA.field(name).type)])

    def address(self, row: int) -> Address:
        group, position = self._find(row)
        return Address(*[column.item(position) for column in self._load_addresses(group)])

    def get_addresses(self, rows: np.ndarray) -> np.ndarray:
        """int64 [4, len(rows)]: each field of `Address`. Row numbers must not be negative."""
        self._find(rows.max(initial=0))  # raises IndexError past the last row
        groups = np.searchsorted(self._starts, rows, "right") - 1
        addresses = np.empty((len(Address._fields), len(rows)), np.int64)
        for group in np.unique(groups).tolist():
            (selected,) = (groups == group).nonzero()
            positions = rows[selected] - self._starts[group]
            for field, column in zip(addresses, self._load_addresses(group), strict=True):
                field[selected] = column[positions]
        return addresses

    def row(self, row: int, columns: list[str]) -> dict:
        group, position = self._find(row)
        return self.read(columns, group).slice(position, 1).to_pylist()[0]

    def _load_addresses(self, group: int) -> list[np.ndarray]:
        if group not in self._addresses:
            with self._lock:
                if group not in self._addresses:
                    table = self.read(list(Address._fields), group)
                    self._addresses[group] = [column.to_numpy() for column in table.columns]
        return self._addresses[group]

    def _find(self, row: int) -> tuple[int, int]:
        count = self._starts[-1]
        if not -count <= row < count:
            raise IndexError(f"row {row} is outside a data set of {count} clips")
        row = int(row) % count
        group = bisect_right(self._starts, row) - 1
        return group, row - self._starts[group]

    def _with_file(self, read: Callable[[Any], Result]) -> Result:
        file = self.file

        def attempt() -> Result:
            with (
                pa.OSFile(file.path)
                if file.is_local
                else file.fs.open(file.path, cache_type="none") as source
            ):
                return read(source)

        with file.explained("read"):
            try:
                return file.patiently(attempt)
            except (pa.ArrowException, OSError) as error:
                raise UserError(
                    f"Cannot read the index {file}: {error}. If it is damaged, restore it from a copy."
                ) from error
