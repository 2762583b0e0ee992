"""A job's whole config, and which of its keys may change when a run is resumed."""

from collections.abc import Sequence
from functools import cache
from math import ceil
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    create_model,
    field_validator,
    model_validator,
)

from echo_pretrain.data.config import DataConfig
from echo_pretrain.engine.schedule import OptimConfig
from echo_pretrain.methods import find_method
from echo_pretrain.methods.base import Method, MethodConfig
from echo_pretrain.settings import Section, Tree, flatten, read_tree, validate
from shards.errors import UserError
from shards.location import Location

# These say where and how fast a run goes, and not what it computes. The data is known by its fingerprint.
FREE_ON_RESUME = {
    *("data.path", "data.decoder", "data.prefetch", "data.cache_dir", "data.cache_gb", "data.max_damaged"),
    *("train.log_every", "train.checkpoint_every", "train.keep_checkpoints", "train.max_skipped"),
    *("run.dir", "run.init_from", "run.max_minutes", "run.hang_seconds", "zero.stage", "zero.offload"),
    *("logging.tensorboard", "logging.wandb", "method.source", "train.compile"),
    *("train.preferred_global_batch", "train.preferred_micro_batch"),
}
RUN_LENGTH = {"train.steps", "train.epochs"}
BATCH_FIELDS = ("global_batch", "micro_batch")


class RunConfig(Section):
    dir: str = Field(description="The run folder, or an fsspec URL. A run that is there is resumed.")
    seed: int = Field(0, ge=0, lt=2**32, description="Fixes the weights, order, augmentation and masks.")
    init_from: str | None = Field(None, description="A run whose newest weights this one starts from.")
    max_minutes: PositiveFloat | None = Field(None, description="Save and stop this long after starting.")
    hang_seconds: PositiveFloat = Field(600, le=3600, description="A step that takes longer ends the job.")


class TrainConfig(Section):
    steps: PositiveInt | None = Field(None, description="Optimiser steps. Replaces `epochs` when set.")
    epochs: PositiveFloat | None = Field(None, description="Passes over the training clips.")
    global_batch: int = Field(
        32, ge=1, le=2**20, description="Samples in a step, over all ranks. Unset: the preferred value."
    )
    micro_batch: PositiveInt = Field(
        16, description="Samples in one forward pass on one rank. Unset: the preferred value."
    )
    preferred_global_batch: int = Field(
        32, ge=1, le=2**20, description="With neither key above set, the nearest that fits the ranks is used."
    )
    preferred_micro_batch: int = Field(
        16, ge=1, le=2**20, description="With neither key above set, it is lowered if the ranks need that."
    )
    precision: Literal["auto", "bf16", "fp32"] = Field("auto", description="auto: bf16 where it is native.")
    compile: Literal["auto", "eager", "kernels", "graphs"] = Field(
        "auto",
        description="auto: the fastest path for the device. eager: plain PyTorch. kernels: Triton kernels "
        "and `torch.compile`. graphs: those in CUDA graphs.",
    )
    log_every: PositiveInt = Field(10, description="Steps between lines of metrics.jsonl.")
    checkpoint_every: PositiveInt = Field(1000, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(2, ge=2, description="The newest ones that are kept.")
    max_skipped: PositiveInt = Field(10, description="Non-finite steps in a row that stop the job.")
    patience: PositiveInt | None = Field(
        None, description="Fine-tuning ends after this many checkpoints without a lower validation error."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_batch_sizes(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in BATCH_FIELDS}

    def model_post_init(self, context: Any, /) -> None:
        # This leaves `model_fields_set` alone, so it still says which keys the user set.
        for name in set(BATCH_FIELDS) - self.model_fields_set:
            object.__setattr__(self, name, getattr(self, f"preferred_{name}"))

    @property
    def derives_batch_sizes(self) -> bool:
        """Whether neither batch key is set, so that `resolve_batch_sizes` may choose both."""
        return self.model_fields_set.isdisjoint(BATCH_FIELDS)

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if not (self.steps or self.epochs):
            raise ValueError("The run has no length. Set train.steps or train.epochs.")
        return self

    def total_steps(self, epoch_size: int) -> int:
        return self.steps or ceil((self.epochs or 0) * epoch_size / self.global_batch)

    def micro_batches(self, ranks: int) -> int:
        """How many each rank takes in a step."""
        count, left = divmod(self.global_batch, self.micro_batch * ranks)
        if left:
            raise UserError(
                f"train.global_batch={self.global_batch} cannot be shared by {ranks} "
                f"rank{'s' * (ranks > 1)} at train.micro_batch={self.micro_batch}. Make it a multiple of "
                f"{self.micro_batch * ranks}, or change train.micro_batch or the number of ranks."
            )
        return count


class ZeroConfig(Section):
    stage: Annotated[int, Field(ge=0, le=3)] = Field(1, description="The ZeRO stage, 0 to 3.")
    offload: bool = Field(False, description="Keep the optimiser's state in host memory.")

    @model_validator(mode="after")
    def _offload_needs_zero(self) -> Self:
        if self.offload and not self.stage:
            raise ValueError("zero.offload needs zero.stage=1, 2 or 3.")
        return self


class LoggingConfig(Section):
    tensorboard: bool = Field(True, description="Write TensorBoard's event files to RUN/tensorboard.")
    wandb: str | None = Field(None, description="A Weights & Biases project to send the numbers to.")

    @field_validator("wandb")
    @classmethod
    def _is_a_project(cls, name: str | None) -> str | None:
        """`logging.wandb=false` must not send a run to a project of that name."""
        if name and name.lower() in ("true", "yes", "on", "1"):
            raise ValueError("logging.wandb takes a project's name, as in logging.wandb=echo.")
        return None if name and name.lower() in ("false", "no", "off", "none", "0") else name


class Config(Section):
    data: DataConfig
    method: SerializeAsAny[MethodConfig]
    optim: OptimConfig = OptimConfig()
    train: TrainConfig
    zero: ZeroConfig = ZeroConfig()
    logging: LoggingConfig = LoggingConfig()
    run: RunConfig

    @model_validator(mode="after")
    def _sections_fit(self) -> Self:
        if self.train.compile in ("kernels", "graphs") and self.zero.stage == 3:
            raise ValueError(
                f"train.compile={self.train.compile} needs whole parameters. "
                "Set zero.stage to 0, 1 or 2, or train.compile=auto."
            )
        self.check_micro_batch(self.train.micro_batch)
        return self

    def check_micro_batch(self, micro_batch: int) -> None:
        """Raise `UserError` unless the method accepts this size with the other sections."""
        if find_method(self.method.name).reads == "pairs" and micro_batch % 2:
            raise UserError("train.micro_batch must be even: it holds as many normal clips as abnormal ones.")
        self.method.check(self.data, micro_batch)

    def build_method(self) -> Method:
        return find_method(self.method.name)(self.method, self.data)

    def shareable(self) -> Tree:
        """Every key with its value, and no password that a URL may hold."""
        tree = self.model_dump(mode="json")
        urls = [(tree["data"], "path"), (tree["run"], "dir"), (tree["run"], "init_from")]
        for section, key in urls + [(entry, "path") for entry in tree["data"]["mix"]]:
            section[key] = section[key] and str(Location(section[key]))
        return tree


def load_config(config: str, overrides: Sequence[str] = ()) -> Config:
    return config_from(read_tree(config, overrides))


def config_from(tree: Tree) -> Config:
    # With every section there, a missing value is reported by its whole key.
    tree = tree | {section: tree.get(section) or {} for section in Config.model_fields}
    name = tree["method"].get("name") if isinstance(tree["method"], dict) else None
    if not isinstance(name, str):
        raise UserError("method.name is not set. Start from a shipped config, such as edmae-tiny.")
    return validate(_config_type(find_method(name)), tree)


@cache
def _config_type(method: type[Method]) -> type[Config]:
    return create_model("Config", __base__=Config, method=(method.Config, ...))


def changed_keys(before: Config, now: Config) -> list[str]:
    """The changes that would alter a run's result, besides its length, each as `key: old -> new`."""
    old, new = _deciding(before), _deciding(now)
    keys = ["method.name"] if type(before.method) is not type(now.method) else new
    return [f"{key}: {old.get(key)} -> {new[key]}" for key in keys if old.get(key) != new[key]]


def _deciding(config: Config) -> Tree:
    keys = flatten(config.model_dump(mode="json"))
    keys["data.mix"] = [{"weight": entry.weight, "where": entry.where} for entry in config.data.mix]
    return {key: value for key, value in keys.items() if key not in FREE_ON_RESUME | RUN_LENGTH}
