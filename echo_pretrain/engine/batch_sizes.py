"""Resolve `train.global_batch` and `train.micro_batch` for a number of ranks."""

from collections.abc import Iterator
from math import ceil

from echo_pretrain.engine.config import Config
from echo_pretrain.settings import Tree
from shards.errors import UserError


def resolve_batch_sizes(config: Config, rank_count: int, recorded: Tree | None = None) -> Config:
    """Return `config` with both batch keys set, or raise `UserError` if the ranks cannot share the batch.

    Args:
        config: Its batch sizes are changed only if the user set neither of them.
        rank_count: The number of ranks that will run the job.
        recorded: The stored config of the run or sweep that is resumed, if there is one.
    """
    train = config.train
    sizes = (train.global_batch, train.micro_batch)
    recorded_sizes = recorded and (recorded["train"]["global_batch"], recorded["train"]["micro_batch"])
    if train.derives_batch_sizes:
        sizes = recorded_sizes or _derive_batch_sizes(config, rank_count)
    if sizes == recorded_sizes:
        _check_resumable(*sizes, rank_count)
    train = train.model_copy(update={"global_batch": sizes[0], "micro_batch": sizes[1]})
    train.micro_batches(rank_count)
    return config.model_copy(update={"train": train})


def describe_batch_sizes(config: Config, rank_count: int) -> str:
    """One line for the log, from a resolved config."""
    train = config.train
    return (
        f"train.global_batch={train.global_batch}, train.micro_batch={train.micro_batch} "
        f"(ranks: {rank_count}, micro-batches per rank and step: {train.micro_batches(rank_count)})"
    )


def _derive_batch_sizes(config: Config, rank_count: int) -> tuple[int, int]:
    """The (global batch, micro-batch) nearest to the preferred global batch; ties go to fewer passes."""
    target = config.train.global_batch
    candidates = []
    for micro_batch in _iterate_micro_batches(config, rank_count):
        pass_size = micro_batch * rank_count
        for pass_count in (max(target // pass_size, 1), ceil(target / pass_size)):
            candidates.append((pass_count * pass_size, micro_batch))
    return min(candidates, key=lambda sizes: (abs(sizes[0] - target), -sizes[1]))


def _iterate_micro_batches(config: Config, rank_count: int) -> Iterator[int]:
    """Yield the sizes that the method accepts, up to the preferred one, which bounds memory."""
    preferred = config.train.micro_batch
    per_rank = config.train.global_batch / rank_count
    # Without the second bound, a prime number of samples per rank would be split into tiny micro-batches.
    minimum = max(config.method.get_min_micro_batch(), ceil(min(preferred, per_rank) / 2))
    yield preferred
    for micro_batch in range(minimum, preferred):
        try:
            config.check_micro_batch(micro_batch)
        except UserError:
            continue
        yield micro_batch


def _check_resumable(global_batch: int, micro_batch: int, rank_count: int) -> None:
    pass_count = global_batch // micro_batch
    if pass_count % rank_count:
        valid_counts = ", ".join(str(count) for count in range(1, pass_count + 1) if pass_count % count == 0)
        raise UserError(
            f"run.dir was started with train.global_batch={global_batch} and "
            f"train.micro_batch={micro_batch}, which a resume keeps and which cannot be shared by "
            f"{rank_count} ranks. Resume with one of these rank counts: {valid_counts}. "
            "Or choose a new run.dir (run.init_from loads a run's weights)."
        )
