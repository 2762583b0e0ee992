from pathlib import Path


def phantom(out: Path, *, patients: int = 60, seed: int = 0, workers: int | None = None) -> None:
    """Write a synthetic DICOM archive with masks and labels, to try everything without a download.

    Example: `echo-pretrain phantom archive --patients 100`

    Args:
        out: A new or empty folder. An earlier phantom there is replaced.
        patients: How many patients, each with one clip of each of three views.
        seed: The same seed gives the same bytes.
        workers: Processes to use; every core by default.
    """
    import shlex

    from rich.console import Console
    from rich.progress import Progress

    from shards.phantom import VIEWS, write_archive

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Scanning synthetic hearts", total=patients)
        write_archive(out, patients, seed, workers, on_patient=lambda: progress.advance(task))
    print(f"Wrote {patients * len(VIEWS)} synthetic clips of {patients} patients to {out}. Next:")
    labels = ["--labels", str(out / "labels.csv"), "--columns", "view,ef,asd,dyssynchrony"]
    print(" ", shlex.join(["echo-pretrain", "shard", str(out), "data", *labels]))
