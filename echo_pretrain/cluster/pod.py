"""The first process of a Pod. torchrun and deepspeed would lose the signal or the ranks' exit status."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence

from echo_pretrain.engine.stopping import SIGNALS

# Ranks end together. One that is still there so much later is waiting for a dead one.
STRAGGLER_SECONDS = 60


def run_ranks(command: Sequence[str], node: int, nodes: int, count: int) -> tuple[list[int], bool]:
    """Each rank's exit status, and whether they were asked to stop."""
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        for rank in ranks:
            rank.send_signal(number)

    for number in SIGNALS:
        signal.signal(number, forward)
    for local in range(count):
        place = {"RANK": node * count + local, "WORLD_SIZE": nodes * count}
        place |= {"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": count}
        ranks.append(subprocess.Popen(command, env=os.environ | {key: str(n) for key, n in place.items()}))
    while all(rank.poll() is None for rank in ranks):
        time.sleep(0.2)
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.2)
    for rank in ranks:
        rank.kill()
    return [rank.wait() for rank in ranks], bool(received)
