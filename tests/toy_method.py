"""A method with two optimisers, batch statistics, dropout and a moving average, which can be made to fail."""

import os
import signal
import time

import torch
from torch import nn

from echo_pretrain.methods.base import Method, MethodConfig, StepResult

TOY = [
    *("edmae-tiny", "method={name: 'toy_method:Toy'}", "data.size=16", "data.draws=1", "optim.warmup=0"),
    *("optim.schedule=constant", "train.steps=5", "train.global_batch=8", "train.micro_batch=2"),
    *("train.precision=fp32", "train.log_every=1"),
]


class ToyConfig(MethodConfig):
    bad_loss: tuple[int, ...] = ()  # at these steps of a process, on the last rank
    bad_gradient: tuple[int, ...] = ()  # likewise, in the second group only
    pause: float = 0
    validation_seconds: float = 0


class Head(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs, spoil):
        outputs = self.net(inputs)
        loss = (outputs - 1).square().mean()
        if spoil:  # a finite value with an infinite slope
            loss = loss + (outputs - outputs.detach()).sqrt().sum()
        return {"loss": loss, "outputs": outputs}


class Toy(Method):
    Config = ToyConfig
    reads = "frames"

    def __init__(self, config, inputs):
        super().__init__(config, inputs)
        self.first = Head(self.build_encoder(config, inputs))
        self.second = Head(nn.Sequential(nn.Conv2d(3, 5, 1), nn.Dropout(0.3), nn.Conv2d(5, 1, 1)))
        self.register_buffer("average", torch.zeros(3))
        self.steps_begun = 1

    @staticmethod
    def build_encoder(config, inputs):
        return nn.Sequential(nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3))

    def encoder(self):
        return self.first.net

    def groups(self):
        return {"first": self.first, "second": self.second}

    def step(self, batch, optimise):
        last_rank = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        if last_rank and os.getenv("TOY_HANG") == str(self.steps_begun):
            signal.pause()
        time.sleep(self.config.pause)
        spoilt = last_rank and self.steps_begun in self.config.bad_loss
        first = optimise("first", batch.pixels * (torch.nan if spoilt else 1), False)
        second = optimise(
            "second", first["outputs"], last_rank and self.steps_begun in self.config.bad_gradient
        )
        seen = torch.tensor(batch.rows, dtype=torch.float32).square().mean()
        return StepResult(
            {"loss": first["loss"] + second["loss"], "seen": seen}, first["outputs"].mean((2, 3))
        )

    def end_step(self, whole):
        self.steps_begun += 1
        with whole(self.first):
            self.average.lerp_(self.first.net[1].bias.detach(), 0.5)

    def validation_error(self):
        time.sleep(self.config.validation_seconds)

    def discard_step(self):
        self.steps_begun += 1


class CapturableToy(Toy):
    """The same networks, with the host's work in `prepare_inputs`."""

    def begin(self, corpus):
        self.register_buffer("step_number", torch.tensor(1), persistent=False)
        self.register_buffer(
            "bad_steps", torch.tensor(self.config.bad_loss, dtype=torch.int64), persistent=False
        )

    def prepare_inputs(self, batch):
        return {"gain": batch.random.uniform(0.5, 1.5, 1).astype("float32")}

    def step(self, batch, optimise):
        gain = batch.prepared["gain"].masked_fill((self.bad_steps == self.step_number).any(), torch.nan)
        first = optimise("first", batch.pixels * gain, False)
        second = optimise("second", first["outputs"], False)
        features = first["outputs"].mean((2, 3))
        return StepResult({"loss": first["loss"] + second["loss"]}, features, {"features": features})

    def finish_step(self, applied, observations, whole):
        self.step_number += 1
        self.average.copy_(
            self.average.lerp(observations["features"].mean((0, 1)), 0.5).where(applied, self.average)
        )


class SynchronizingToy(CapturableToy):
    def step(self, batch, optimise):
        assert batch.pixels.max() <= 1
        return super().step(batch, optimise)
