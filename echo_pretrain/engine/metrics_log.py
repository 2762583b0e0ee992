"""metrics.jsonl: one line for each logged step, with no gap or repeat after a resume."""

import json
import os
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from shards.location import Location

NAME = "metrics.jsonl"

Line = dict[str, Any]


class MetricsLog:
    def __init__(self, folder: Location, step: int) -> None:
        """Drops the lines after `step`: the job is about to take those steps again."""
        self._file = folder / NAME
        self._lines = [_encode(line) for line in read_metrics(folder) if line["step"] <= step]
        self._file.write(b"".join(self._lines))
        self._published = len(self._lines)

    def append(self, line: Line) -> None:
        self._lines.append(_encode(line))
        if self._file.is_local:
            with self._file.explained("write"), Path(self._file.path).open("ab") as file:
                file.write(self._lines[-1])

    def publish(self) -> None:
        """Make the lines so far outlast this machine. An object store cannot append, so it gets them all."""
        count = len(self._lines)
        if count == self._published:
            return
        if self._file.is_local:
            with self._file.explained("write"), Path(self._file.path).open("ab") as file:
                os.fsync(file.fileno())
        else:
            self._file.write(b"".join(self._lines[:count]))
        self._published = count


def read_metrics(folder: Location) -> list[Line]:
    lines = []
    with folder.explained("read"), suppress(FileNotFoundError):
        for text in (folder / NAME).read().splitlines():
            with suppress(ValueError):  # a line that a kill cut short
                lines.append(json.loads(text))
    return lines


def _encode(line: Line) -> bytes:
    return json.dumps({name: _plain(value) for name, value in line.items()}).encode() + b"\n"


def _plain(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if isfinite(value) else None
