"""`label`, `remove`, `remask` and `upgrade`: commands that change a stored data set."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Values = Annotated[list[str], Parameter(consume_multiple=True)]
OptionalValues = Annotated[tuple[str, ...], Parameter(consume_multiple=True, show_default=False)]


def label(data: str, *, labels: str, columns: str) -> None:
    """Add or correct labels by clip key. Needs neither the archive nor the private directory.

    Example: `echo-pretrain label data --labels predictions/predictions.csv --columns view=prediction`

    Args:
        data: The data set's directory or URL.
        labels: A CSV, TSV, Excel or Parquet table with a `key` column, such as `predict` writes.
        columns: The label columns to copy, separated by commas. `view=prediction` renames one.
    """
    from shards.ingest.relabel import label as write_labels

    print(write_labels(data, labels, columns))


def remove(
    data: str,
    *,
    patient: Values,
    private: Path | None = None,
    runs: OptionalValues = (),
    dry_run: bool = False,
) -> None:
    """Erase patients from every revision of a data set, for withdrawn consent. It cannot be undone.

    Example: `echo-pretrain remove data --patient 001001 001002 --runs runs probes`

    After an interruption, run the same command again.

    Args:
        data: The data set's directory or URL.
        patient: Patient IDs from the tags or a table, or `patient` or `key` values from the index.
        private: The data set's private directory; DATA.private by default.
        runs: Runs, models or directories of them. Those that were trained on the patients are listed.
        dry_run: Count the clips and list the runs, but change nothing.
    """
    from shards.ingest.removal import remove as remove_patients

    lines: list[str] = []

    def audit_runs(tombstones: set[str]) -> None:
        from echo_pretrain.downstream.training_audit import audit, format_findings

        lines.extend(format_findings(audit(runs, data, tombstones)))

    print(
        remove_patients(data, patient, private, dry_run=dry_run, before_removal=audit_runs if runs else None)
    )
    for line in lines:
        print(line)


def remask(
    src: str,
    data: str,
    *,
    private: Path | None = None,
    workers: int | None = None,
    ray: str | None = None,
    timeout: float = 300,
) -> None:
    """De-identify a data set's clips again from the archive, keeping their keys, splits and labels.

    Example: `echo-pretrain remask archive data`

    After an interruption, run the same command again.

    Args:
        src: The archive that the data set was made from. If there were several, run once for each.
        data: The data set's directory or URL.
        private: The data set's private directory; DATA.private by default.
        workers: Processes to use; every core by default.
        ray: Work on Ray: the head's HOST:PORT, `auto` or `local`.
        timeout: The seconds that one file may take before its clip is left as it is.
    """
    from shards.ingest.remask import remask as remask_clips
    from shards.progress import ProgressBar

    with ProgressBar() as watcher:
        summary = remask_clips(src, data, private, workers, ray=ray, timeout=timeout, watcher=watcher)
    print(summary)


def upgrade(data: str, *, private: Path | None = None) -> None:
    """Store a format 1 data set's identity links in its index, so that evaluation finds them anywhere.

    Example: `echo-pretrain upgrade s3://lab/data --private data.private`

    It writes a new revision with the same keys, patients, splits and pixels.

    Args:
        data: The data set's directory or URL.
        private: The data set's private directory; DATA.private by default.
    """
    from shards.ingest.upgrade import upgrade as upgrade_dataset

    print(f"The data set is in the current format, at revision {upgrade_dataset(data, private)}.")
