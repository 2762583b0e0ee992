import sys
from pathlib import Path


def shard(
    src: str,
    out: str,
    *,
    labels: str | None = None,
    columns: str = "",
    blank_masks: str | None = None,
    size: int | None = None,
    codec: str | None = None,
    workers: int | None = None,
    private: Path | None = None,
    ray: str | None = None,
    splits: str = "70,15,15",
    splits_from: str | None = None,
    placeholder_ids: str = "",
    trusted_ids: str = "",
    timeout: float = 300,
    sample: int | None = None,
) -> None:
    """Turn an archive of echo files into de-identified shards, or add new files and labels to them.

    Example: `echo-pretrain shard archive data --labels labels.csv --columns view,ef`

    After an interruption, run the same command again.

    Args:
        src: A folder or URL of DICOM, video, image, NIfTI or MetaImage files, or a public data set.
        out: The data set's folder or URL.
        labels: A CSV, TSV, Excel or Parquet table whose rows name files, studies or patients.
        columns: The label columns to copy, separated by commas. `ef=LVEF (%)` renames one.
        blank_masks: What a frame of zeros means in the table's masks: `unlabelled` or `background`.
        size: The side of a stored frame in pixels; 256 for a new data set.
        codec: `jpeg` (the default: fastest to read) or `h264` (about half the size).
        workers: Processes to use; every core by default.
        private: A local folder for the key and the lists that name your files; OUT.private by default.
        ray: Work on Ray: the head's HOST:PORT, `auto` or `local`.
        splits: The shares of patients for training, validation and test, unless the table gives splits.
        splits_from: Another data set with the same key. Its patients get the splits that they have there.
        placeholder_ids: Patient IDs, study UIDs or pixel hashes that identify nobody, separated by commas.
        trusted_ids: IDs of patients who do have an implausible number of IDs, studies or clips.
        timeout: The seconds that one file may take before it is rejected.
        sample: Store nothing: try this many files, draw them before and after, and project size and time.
    """
    from shards.progress import ProgressBar

    _start_arrow_without_pandas()
    arguments = src, out, labels, columns, size, codec, workers, private
    with ProgressBar() as watcher:
        if sample is None:
            from shards.job import shard

            result: object = shard(
                *arguments,
                ray=ray,
                splits=splits,
                timeout=timeout,
                blank_masks=blank_masks,
                placeholder_ids=placeholder_ids,
                trusted_ids=trusted_ids,
                splits_from=splits_from,
                watcher=watcher,
            )
        else:
            from shards.trial import try_sample

            result = try_sample(sample, *arguments, timeout=timeout, watcher=watcher)
    print(result)


def inspect(data: str, *, json: bool = False, where: str | None = None, sheet: Path | None = None) -> None:
    """Count a data set's clips by split, scanner, mode and label.

    Example: `echo-pretrain inspect data --where "view == a4c" --sheet a4c.png`

    Args:
        data: The data set's folder or URL.
        json: Print the counts as JSON.
        where: Count only the clips that pass this filter.
        sheet: Also draw a contact sheet of up to 48 clips, with their masks, into this PNG or JPEG file.
    """
    from json import dumps

    from shards.dataset import Dataset
    from shards.overview import as_text, overview

    _start_arrow_without_pandas()
    dataset = Dataset(data)
    rows = dataset.select(where)
    if sheet:
        from shards.sheets import draw_contact_sheet

        draw_contact_sheet(dataset, rows, sheet)
    counts = overview(dataset, rows)
    print(dumps(counts, indent=1) if json else as_text(counts))


def verify(data: str, *, private: Path | None = None) -> None:
    """Check every checksum, offset and split of a data set, and name what is damaged.

    Example: `echo-pretrain verify s3://bucket/data`

    Args:
        data: The data set's folder or URL.
        private: For a format 1 data set, the private directory that links its IDs; DATA.private by default.
    """
    from shards.dataset import Dataset
    from shards.errors import UserError
    from shards.ingest.people import MISSING_LINKS, find_people
    from shards.progress import ProgressBar
    from shards.verification import SPLIT_LEAK, find_damage

    _start_arrow_without_pandas()
    dataset = Dataset(data)
    with ProgressBar("clips") as watcher:
        damage = find_damage(dataset, watcher, private)
    if damage:
        print("\n".join(damage))
    if damage and all(SPLIT_LEAK in fault for fault in damage):
        raise UserError(
            f"{dataset.folder} has {len(damage):,} people in more than one split; its files are whole. "
            "`probe` and `finetune` leave those people out of the test split. To give each one split, "
            "shard into a new directory."
        )
    if damage:
        raise UserError(
            f"{dataset.folder} is damaged. Restore the files named above from a copy, or shard anew."
        )
    print(f"{dataset.folder} is whole: {len(dataset):,} clips in {len(dataset.manifest.shards):,} shards.")
    if (
        dataset.index.read_optional("identity_hashes").null_count
        and not find_people(dataset, private).is_complete
    ):
        print(MISSING_LINKS)
    if unlisted_count := sum(shard.samples for shard in dataset.manifest.shards) - len(dataset):
        print(f"Its tars hold {unlisted_count:,} samples that the index omits. `upgrade` takes them out.")


def _start_arrow_without_pandas() -> None:
    """Arrow looks for pandas once, on its first array. Where it is installed, that costs a second."""
    import pyarrow

    class NoPandas:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    finder = NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)
