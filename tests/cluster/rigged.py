"""EDMAE that can be made weak, made to die, or held at one step."""

import os
import time
from pathlib import Path

import torch
from cluster.paced import Paced

from echo_pretrain.methods.edmae import EDMAEConfig


class RiggedConfig(EDMAEConfig):
    blind: bool = False
    dies: bool = False  # on the last rank


class Rigged(Paced):
    Config = RiggedConfig
    steps_taken = 0

    @torch.no_grad()
    def finish_step(self, *arguments):
        super().finish_step(*arguments)
        self.steps_taken += 1
        if self.config.blind:
            next(self.encoder().parameters()).zero_()
        if self.config.dies and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            os._exit(9)
        while (self.config.momentum, self.steps_taken) == (0.9, 6) and Path(
            os.getenv("HOLD", "/nowhere")
        ).exists():
            time.sleep(0.05)
