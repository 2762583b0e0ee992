"""What can be known of a job before it waits for a machine."""

from collections.abc import Sequence
from pathlib import Path

from echo_pretrain.engine.batch_sizes import resolve_batch_sizes
from echo_pretrain.engine.config import Config, config_from
from echo_pretrain.engine.preparation import prepare
from echo_pretrain.engine.run_record import find_record
from echo_pretrain.settings import read_tree
from shards.location import Location

UNNAMED = "unnamed"


def config_without_run(config: str, overrides: Sequence[str]) -> Config:
    """For commands that train nothing to keep, and so need no run.dir."""
    tree = read_tree(config, overrides)
    if isinstance(run := tree.get("run") or {}, dict):
        tree["run"] = {"dir": UNNAMED} | run
    return config_from(tree)


def check_config(config: Config, ranks: int) -> None:
    """Opens no path."""
    resolve_batch_sizes(config, ranks)
    config.build_method()


def count_steps(config: Config, rank_count: int, resumes: bool = True) -> int:
    """Opens the data, and any run that would be resumed, as the job will."""
    record = find_record(Location(config.run.dir)) if resumes else None
    config = resolve_batch_sizes(config, rank_count, record.config if record else None)
    return prepare(config, record).schedule.steps


def local_path(url: str) -> Path | None:
    """None for remote storage. Unlike `Location`, it never connects."""
    url = url.removeprefix("file://")
    return None if "://" in url else Path(url)
