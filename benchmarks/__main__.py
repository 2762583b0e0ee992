"""`python -m benchmarks [NAME ...]` prints a Markdown table, measured on one core or one GPU."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib import import_module

from cpuinfo import get_cpu_info

from benchmarks.harness import CORES, Row

GPU_NAMES = "nvidia-smi --query-gpu=name --format=csv,noheader"
DEFAULT = [
    *("edmae", "finetuning", "cardiacnet", "ranks", "downstream", "loading", "reading"),
    *("loader_overhead", "big_index", "traffic", "streaming", "ingest", "commands"),
]


def line(row: Row) -> str:
    theirs, ratio = (_figure(row.theirs), f"{row.ours / row.theirs:.2f}x") if row.theirs else ("", "")
    memory = "; ".join(f"{megabytes:,.0f}" for megabytes in row.megabytes)
    cells = [row.work, f"{_figure(row.ours)} {row.unit}", row.peer, theirs, ratio, row.goal, memory]
    return f"| {' | '.join(cells)} |"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(rows: Iterable[Row]) -> None:
    """Each row as soon as it is measured. Without a GPU, this first pins the process to one core."""
    cpu = get_cpu_info()
    machine = f"{cpu['brand_raw']} (family {cpu.get('family')}, model {cpu.get('model')})"
    if shutil.which("nvidia-smi") and (gpus := subprocess.getoutput(GPU_NAMES)).startswith("NVIDIA"):
        print(f"{gpus.splitlines()[0]}, fed by {machine}\n")
    else:
        os.sched_setaffinity(0, CORES[:1])
        os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu")
        print(f"One core of {machine}\n")
    print("| Work | Ours | Peer | Peer's | Ratio | Goal | Peak MB: ours; peer's |\n" + "|---" * 7 + "|")
    for row in rows:
        print(line(row), flush=True)


def main() -> None:
    print_table(row for name in sys.argv[1:] or DEFAULT for row in import_module(f"benchmarks.{name}").rows())


if __name__ == "__main__":
    main()
