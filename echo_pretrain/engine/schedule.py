"""The `optim` section, and the learning rate of each step."""

from dataclasses import dataclass
from math import cos, pi
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from echo_pretrain.settings import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimConfig(Section):
    name: Literal["adamw", "adam"] = Field("adamw", description="adam adds the decay to the gradient.")
    lr: PositiveFloat = Field(1e-3, description="The peak learning rate.")
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="Adam's two averaging rates.")
    # At 1e-8, Adam turns the rounding noise of a zero gradient into steps that differ between set-ups.
    eps: PositiveFloat = Field(1e-6, description="Gradients well below this barely move a weight.")
    weight_decay: NonNegativeFloat = Field(0.05, description="Not applied to biases and norms.")
    clip: NonNegativeFloat = Field(1.0, description="The largest gradient norm; 0: no clipping.")
    schedule: Literal["constant", "cosine", "plateau", "step"] = Field("cosine", description="After warm-up.")
    warmup: NonNegativeInt = Field(0, description="Steps over which the rate rises from zero.")
    step_epochs: PositiveFloat = Field(400, description="step: epochs between cuts.")
    patience: NonNegativeInt = Field(10, description="plateau: epochs without a lower loss before a cut.")
    factor: float = Field(0.1, gt=0, le=1, description="step and plateau: what a cut multiplies by.")


@dataclass
class Plateau:
    """All that a schedule remembers. It is in the checkpoint."""

    cuts: int = 0
    best: float | None = None
    stale_epochs: int = 0
    loss_sum: float = 0.0
    loss_count: int = 0


@dataclass(frozen=True)
class Schedule:
    config: OptimConfig
    steps: int
    steps_per_epoch: float

    def rate(self, step: int, plateau: Plateau) -> float:
        """For the step that follows `step` finished ones."""
        config = self.config
        peak = config.lr * min((step + 1) / (config.warmup + 1), 1)
        match config.schedule:
            case "cosine":
                progress = max(step - config.warmup, 0) / max(self.steps - config.warmup, 1)
                return peak * (1 + cos(pi * progress)) / 2
            case "step":
                return peak * config.factor ** (step // (config.step_epochs * self.steps_per_epoch))
            case "plateau":
                return peak * config.factor**plateau.cuts
        return peak

    def observe(self, step: int, loss: float, plateau: Plateau) -> None:
        """Take the training loss of the step that follows `step` finished ones."""
        plateau.loss_sum += loss
        plateau.loss_count += 1
        if (step + 1) // self.steps_per_epoch == step // self.steps_per_epoch:
            return
        mean, plateau.loss_sum, plateau.loss_count = plateau.loss_sum / plateau.loss_count, 0.0, 0
        if plateau.best is None or mean < plateau.best:
            plateau.best, plateau.stale_epochs = mean, 0
        elif plateau.stale_epochs < self.config.patience:
            plateau.stale_epochs += 1
        else:
            plateau.cuts, plateau.stale_epochs = plateau.cuts + 1, 0
