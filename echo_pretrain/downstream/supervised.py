"""Fine-tuning as a method, so that it runs on the pretraining loop."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import DataConfig, Inputs, Reads
from echo_pretrain.data.corpus import Corpus, Pin
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.downstream.encoders import open_encoder
from echo_pretrain.downstream.mask_metrics import dice
from echo_pretrain.downstream.models import Model, Predictor, Segmenter, labelled_frames
from echo_pretrain.downstream.redaction import balance_redaction
from echo_pretrain.downstream.supervised_config import FineTuneConfig
from echo_pretrain.downstream.supervised_networks import LabelNetwork, MaskNetwork
from echo_pretrain.downstream.targets import Label, for_training, read_target
from echo_pretrain.engine.encoder_file import Encoder, estimate_statistics
from echo_pretrain.methods.base import Method, Optimise, StepResult
from shards.errors import UserError
from shards.masks import UNLABELLED

STATISTICS_STEPS, STATISTICS_BATCH = 16, 16


class Supervised(Method):
    Config = FineTuneConfig
    reads: Reads = "frames"
    snapshot_samples = 1

    def __init__(self, config: FineTuneConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        encoder, question = _encoder(config, inputs), config.task.question
        self.windowed = encoder.video or (inputs.frames > 1 and not question.wants_masks)
        if self.windowed and question.level == "frame":
            raise UserError("--level frame needs a frame encoder, and data.frames=1.")
        if encoder.video and question.wants_masks:
            raise UserError("Segmentation needs a frame encoder, such as EDMAE's. This one reads clips.")
        self.reads = "masks" if question.wants_masks else "clips" if self.windowed else "frames"
        self.network = (
            MaskNetwork(encoder, config)
            if question.wants_masks
            else LabelNetwork(encoder, config, self.windowed)
        )

    @staticmethod
    def build_encoder(config: FineTuneConfig, inputs: Inputs) -> nn.Module:
        return _encoder(config, inputs).net

    def encoder(self) -> nn.Module:
        return self.network.encoder.net

    def groups(self) -> dict[str, nn.Module]:
        return {"network": self.network}

    def begin(self, corpus: Corpus) -> None:
        question = self.config.task.question
        start = open_encoder(self.config.source, question.weights, question.random_seed)
        try:
            self.encoder().load_state_dict(start.net.state_dict())
        except RuntimeError:
            raise UserError("This encoder's weights fit one input size only. Leave data.size out.") from None
        self.read_labels(corpus.config, corpus.pins)
        corpus.keep(0, self.target.rows)
        corpus.datasets[0].borrowed_masks = self.dataset.borrowed_masks

    def read_labels(self, data: DataConfig, pins: Sequence[Pin]) -> None:
        # Its own corpus, as the few samples for the statistics are not worth caching whole shards for.
        self._corpus = Corpus(data.model_copy(update={"cache_gb": 0}), self.reads, pins)
        question, (self.dataset,) = self.config.task.question, self._corpus.datasets
        self.target = for_training(read_target(self.dataset, question, self.windowed), question)
        balance_redaction(self.dataset, self.target)
        self._corpus.keep(0, self.target.rows)
        self._order = self._corpus.order("train", STATISTICS_BATCH, seed=0)

    def lr_scale(self, parameter: str) -> float:
        usual = 1.0 if self.config.task.question.random_init else 0.5
        share = usual if self.config.encoder_lr is None else self.config.encoder_lr
        return share if ".encoder.net." in parameter else 1.0

    def prepare_inputs(self, batch: Batch) -> dict[str, np.ndarray]:
        if batch.masks is not None:
            return {}
        return {"labels": self.target.values[self.target.rows.searchsorted(batch.rows)].astype(np.float32)}

    def step(self, batch: Batch, optimise: Optimise) -> StepResult:
        outputs = optimise("network", batch.pixels, batch.prepared.get("labels", batch.masks))
        features = outputs.pop("features")
        return StepResult(outputs, features)

    def model(self) -> Model:
        """The network as it stands. The packed pass keeps no statistics, so they are measured here."""
        network, device = self.network, next(self.parameters()).device
        steps = range(STATISTICS_STEPS // (4 if self.windowed else 1))
        # Augmented, as the layers after each norm have learned to expect.
        batches = Loader(self._corpus, device).batches(self._order, steps, Share(STATISTICS_BATCH))
        if isinstance(network, MaskNetwork):
            estimate_statistics(network.segmenter, batches)
            return network.segmenter
        estimate_statistics(network.encoder, batches)
        level = self.config.task.question.level
        return Predictor(
            network.encoder, network.labels, network.heads(), level, self.windowed, moving=self.windowed
        )

    def validation_error(self) -> float:
        shuffled = np.random.default_rng(0).permutation(self.target.part("val").rows)
        model, rows = self.model(), np.sort(shuffled[: self.config.validation_clips])
        if isinstance(model, Segmenter):
            frames = model.probabilities(self.dataset, labelled_frames(self.dataset, rows), "auto")
            masks = ((truth, model.values[guess.argmax(0)]) for *_, truth, guess in frames)
            overlaps = [
                dice(truth == value, (found == value) & (truth != UNLABELLED))
                for truth, found in masks
                for value in model.values[1:]
            ]
            return 1 - float(np.nanmean(overlaps))
        features = model.features(self.dataset, rows, "auto")
        errors = map(
            Label.error, model.labels, self.target.at(features.rows).values.T, model.outputs(features)
        )
        return float(np.nanmean(list(errors)))


def _encoder(config: FineTuneConfig, inputs: Inputs) -> Encoder:
    return Encoder(
        config.inherited() | {"inputs": inputs.model_dump(mode="json", include=set(Inputs.model_fields))}
    )
