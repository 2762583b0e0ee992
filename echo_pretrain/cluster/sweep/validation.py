"""The probe that ranks trials: a linear head, fitted on training patients and scored on validation ones."""

import numpy as np
import pyarrow as pa
import torch

from echo_pretrain.cluster.sweep.definition import SweepConfig
from echo_pretrain.data.config import MOVING
from echo_pretrain.data.decode import use_decoder
from echo_pretrain.downstream import cases
from echo_pretrain.downstream.encoders import measure_statistics
from echo_pretrain.downstream.features import Extractor
from echo_pretrain.downstream.heads import best_head
from echo_pretrain.downstream.redaction import balance_redaction
from echo_pretrain.downstream.targets import Question, for_training, read_target
from echo_pretrain.engine import encoder_file
from echo_pretrain.engine.config import Config
from echo_pretrain.methods import find_method
from echo_pretrain.methods.base import Method
from echo_pretrain.settings import validate
from shards.dataset import Dataset
from shards.errors import UserError

SPLITS = ("train", "val")
POOLINGS = ("mean", "max", "grid")


class ValidationProbe:
    def __init__(self, settings: SweepConfig, config: Config, revision: int | None = None) -> None:
        """Every trial gets the same clips."""
        self._config = config
        self.dataset = Dataset(settings.data or config.data.entries[0].path, revision)
        video = find_method(config.method.name).reads in MOVING
        question = validate(Question, {"target": settings.target, "where": settings.where})
        if len(question.columns) > 1 or question.wants_masks:
            raise UserError("sweep.target takes one label column.")
        target = for_training(read_target(self.dataset, question, video), question, SPLITS)
        balance_redaction(self.dataset, target)
        shuffled = np.random.default_rng(0).permutation(len(target.rows))
        parts = [shuffled[target.splits[shuffled] == split][: settings.clips] for split in SPLITS]
        self._statistics_rows, (label,) = target.rows[parts[0]], target.labels
        self._target = target.take(np.sort(np.concatenate(parts)))
        fitting = ["auc", "top1"] if label.classes else ["mae"]
        self.metric = settings.metric or fitting[0]
        if self.metric not in fitting:
            raise UserError(
                f"sweep.metric={self.metric} does not fit {label.column}. Use {' or '.join(fitting)}."
            )
        for split, part in zip(SPLITS, parts, strict=True):
            if len(np.unique(target.values[part])) < 2:
                raise UserError(
                    f"The probe's {split} clips all have the same {label.column}, so it cannot rank trials. "
                    "Choose another sweep.target, raise sweep.clips, or label more patients."
                )

    def score(self, method: Method, device: torch.device) -> float:
        target, (label,) = self._target, self._target.labels
        encoder = encoder_file.from_weights(self._config, 0, method.encoder().state_dict()).to(device)
        with use_decoder(self._config.data.decoder):
            measure_statistics(encoder, self.dataset, self._statistics_rows)
            features = Extractor(encoder, "clip", precision="auto")(self.dataset, target.rows, POOLINGS)
        head = best_head("linear", features.pooled, label, target.values[:, 0], target.splits)
        held_out = target.splits == "val"
        outputs = head(features.take(held_out).pooled, label)
        table = pa.table(
            cases.truth_columns([label], target.values[held_out])
            | cases.prediction_columns([label], [outputs])
        )
        with np.errstate(all="ignore"):
            return cases.scorer(table, [label])(np.ones((1, len(table))))[self.metric].item()
