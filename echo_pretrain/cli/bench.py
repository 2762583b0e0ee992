from __future__ import annotations

import logging
import sys
from dataclasses import asdict
from datetime import timedelta
from json import dumps
from typing import TYPE_CHECKING

from echo_pretrain.cli import USER_MISTAKE
from shards.errors import UserError

if TYPE_CHECKING:
    from echo_pretrain.cluster.bench import Speeds

ADVICE = {
    "loader": "The loader bounds this job. Give each rank more cores, or remote data a larger cache.",
    "step": "The step bounds this job. Add ranks, or raise train.micro_batch if memory allows.",
}


def bench(config: str, /, *overrides: str, seconds: float = 5, json: bool = False) -> None:
    """Time a config's loader and step, and project its run. Also runs under torchrun and srun.

    Example: `echo-pretrain bench edmae-tiny data.path=data train.micro_batch=32`

    Args:
        config: A YAML file, or a shipped config. It needs no run.dir.
        overrides: Changes to it, each as key=value.
        seconds: How long each of the three timings takes.
        json: Print the figures as JSON.
    """
    from contextlib import redirect_stdout

    # DeepSpeed logs to standard output.
    with redirect_stdout(sys.stderr):
        import torch

        from echo_pretrain.cluster.bench import measure
        from echo_pretrain.cluster.preflight import config_without_run
        from echo_pretrain.engine.ranks import Ranks, SharedMistake

    ranks = Ranks()
    if not ranks.leads:
        logging.getLogger("echo_pretrain").setLevel(logging.WARNING)
    try:
        with ranks.together():
            settings = config_without_run(config, overrides)
        speeds = measure(settings, ranks, seconds)
    except torch.OutOfMemoryError:
        raise UserError("The GPU ran out of memory. Lower train.micro_batch, or raise zero.stage.") from None
    except SharedMistake:
        if ranks.leads:
            raise
        sys.exit(USER_MISTAKE)
    if ranks.leads:
        print(dumps(asdict(speeds), indent=1) if json else _summary(speeds), flush=True)
    ranks.leave()


def _summary(speeds: Speeds) -> str:
    gpu = f", {speeds.peak_gpu_bytes / 2**30:.1f} GiB on its GPU" if speeds.peak_gpu_bytes else ""
    time = timedelta(seconds=round(speeds.projected_seconds))
    return (
        f"{speeds.setup}\n"
        f"  Loader alone  {speeds.loader_samples_per_s:10,.1f} samples/s\n"
        f"  Step alone    {speeds.step_samples_per_s:10,.1f} samples/s\n"
        f"  Together      {speeds.samples_per_s:10,.1f} samples/s\n"
        f"  Peak memory of a rank: {speeds.peak_host_bytes / 2**30:.1f} GiB{gpu}\n"
        f"  {speeds.steps:,} steps would take {time}, without checkpoints.\n"
        f"{ADVICE[speeds.bound_by]}"
    )
