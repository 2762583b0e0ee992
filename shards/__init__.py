"""Turn an archive of echocardiograms into de-identified WebDataset shards, and read them back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shards.errors import UserError

if TYPE_CHECKING:
    from shards.dataset import DamagedClip, Dataset
    from shards.ingest.relabel import label
    from shards.ingest.remask import remask
    from shards.ingest.removal import remove
    from shards.job import shard
    from shards.preparation import Prepared, prepare
    from shards.sources.clip import Rejected
    from shards.summary import Summary, Watcher

__all__ = [
    "DamagedClip",
    "Dataset",
    "Prepared",
    "Rejected",
    "Summary",
    "UserError",
    "Watcher",
    "label",
    "prepare",
    "remask",
    "remove",
    "shard",
]

# Imported on first use: a training rank needs no DICOM reader, and `--help` needs nothing at all.
_MODULES = {
    "DamagedClip": "dataset",
    "Dataset": "dataset",
    "Prepared": "preparation",
    "Rejected": "sources.clip",
    "Summary": "summary",
    "Watcher": "summary",
    "label": "ingest.relabel",
    "prepare": "preparation",
    "remask": "ingest.remask",
    "remove": "ingest.removal",
    "shard": "job",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'shards' has no attribute {name!r}")
    return getattr(import_module(f"shards.{_MODULES[name]}"), name)
