"""A fine-tuning's config, as far as it is known before the encoder and the data are opened."""

from echo_pretrain.data.config import Inputs
from echo_pretrain.downstream.finetune import FineTuning
from echo_pretrain.downstream.supervised_config import FineTuneConfig
from echo_pretrain.engine.batch_sizes import resolve_batch_sizes
from echo_pretrain.engine.config import Config
from echo_pretrain.engine.run_record import find_record
from echo_pretrain.settings import merged, read_tree, validate
from shards.location import Location


class _WithoutTask(FineTuneConfig):
    task: None = None  # type: ignore[assignment]

    def check(self, inputs: Inputs, micro_batch: int) -> None:
        pass


class _Outline(Config):
    method: _WithoutTask


def outline(tuning: FineTuning) -> Config:
    method = {"name": "finetune", "source": tuning.run}
    known = {"data": {"path": tuning.data}, "method": method, "run": {"dir": tuning.out}}
    return validate(_Outline, merged(read_tree(tuning.config, tuning.overrides), known))


def rehearse_fine_tuning(tuning: FineTuning, rank_count: int) -> None:
    """Open the inputs as the job will, and check that any run in its directory fits `rank_count`."""
    tuning.plan()
    if record := find_record(Location(tuning.out)):
        resolve_batch_sizes(outline(tuning), rank_count, record.config)
