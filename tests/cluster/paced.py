"""EDMAE that dawdles while a file exists, so that a test can act in mid-run and still end quickly."""

import os
import time
from pathlib import Path

from echo_pretrain.methods.edmae import EDMAE

PACED = ("method.name=cluster.paced:Paced", "train.steps=40", "zero.stage=2", "train.global_batch=4")
ODD_FOLDER = "my runs/$(touch x) 'q'"


class Paced(EDMAE):
    def finish_step(self, *arguments):
        super().finish_step(*arguments)
        deadline = time.monotonic() + 2
        while Path(os.getenv("SLOW_WHILE", "/nowhere")).is_file() and time.monotonic() < deadline:
            time.sleep(0.05)
