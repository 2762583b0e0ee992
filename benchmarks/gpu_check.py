"""`make gpu-check`: run the GPU's tests while the baselines compile, then time each job alone."""

import os
import subprocess
import sys

import torch

from benchmarks import gpu
from benchmarks.__main__ import print_table

MAX_TEST_WORKERS = 6
WORKER_GPU_BYTES = 12 * 2**30


def main() -> int:
    if not torch.cuda.is_available():
        print("Error: PyTorch finds no GPU. `make test` checks the same code on a CPU.", file=sys.stderr)
        return 1
    # The baselines keep about 40 GB.
    memory = torch.cuda.get_device_properties(0).total_memory - 40 * 2**30
    worker_count = max(min(memory // WORKER_GPU_BYTES, (os.cpu_count() or 1) // 2, MAX_TEST_WORKERS), 1)
    command = [sys.executable, "-m", "pytest", "tests/gpu", f"--numprocesses={worker_count}", "--durations=5"]
    with subprocess.Popen(command, env=os.environ | {"GPU_CHECK": "1"}) as tests:
        cases = gpu.prepare_cases()
    print_table(gpu.time_cases(cases))
    return tests.returncode


if __name__ == "__main__":
    sys.exit(main())
