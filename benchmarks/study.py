"""Does pretraining pay? `python -m benchmarks.study ARCHIVE OUT`, as docs/study.md describes.

ARCHIVE holds stills, and a labels.csv with `view`, `phase` and `mask`. The same command resumes.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import shards
from benchmarks.study_report import DRAWS, ENCODERS, PROBED, SEGMENTED, STARTS, probe_name, write_report
from echo_pretrain.downstream.probe import ProbeQuestion, probe
from echo_pretrain.launching import launch
from shards.location import Location

RESNET = "timm:resnet50.a1_in1k"


def steps(archive: Path, out: Path, overrides: list[str]) -> Iterator[tuple[str, Callable[[], object]]]:
    data, run = str(out / "data"), str(out / "run")
    yield "shard", partial(shards.shard, archive, data, archive / "labels.csv", "view,phase")
    yield (
        "pretrain",
        partial(launch, "pretrain", "edmae-small", f"data.path={data}", f"run.dir={run}", *overrides),
    )
    for start, flags in zip(STARTS, ([], ["--random-init"]), strict=True):
        for patients in SEGMENTED:
            name, some = (
                f"masks-{start}-{patients or 'all'}",
                ["--patients", str(patients)] if patients else [],
            )
            words = [run, data, "--target", "mask", "--config", "finetune/small", "--out", str(out / name)]
            yield name, partial(launch, "finetune", *words, *flags, *some, *overrides)
    for encoder in ENCODERS:
        source: dict[str, Any] = {
            "run": RESNET if encoder == "resnet" else run,
            "random_init": encoder == "untrained",
        }
        for patients in PROBED:
            # With every patient, a draw changes only the untrained encoder's weights.
            for draw in range(DRAWS if patients or encoder == "untrained" else 1):
                question = ProbeQuestion(
                    data=data, target="view,phase", patients=patients, seed=draw, **source
                )
                name = probe_name(encoder, patients, draw)
                yield name, partial(probe, question, str(out / name), out)


def main(archive: Path, out: Path, overrides: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    record = out / "seconds.json"
    seconds = json.loads(record.read_text()) if record.exists() else {}
    for name, step in steps(archive, out, overrides):
        if name not in seconds:
            print(f"\n{name}", flush=True)
            start = time.monotonic()
            step()
            seconds[name] = time.monotonic() - start
            Location(record).write(json.dumps(seconds, indent=1).encode())
    print(write_report(out, seconds))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
    except shards.UserError as error:
        sys.exit(f"Error: {error}")
