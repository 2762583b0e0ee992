"""CardiacNet (Yang et al., ECCV 2024), which learns from clips labelled normal or abnormal.

Generator A redraws normal clips X as abnormal, and B redraws abnormal clips Y as normal. Each must undo the
other and fool a discriminator, while a transport loss drives the two classes' features apart.
docs/cardiacnet.md gives each choice that the paper leaves open, and each departure from it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import Inputs
from echo_pretrain.kernels.backend import is_gpu_formulation
from echo_pretrain.methods.base import Method, Optimise, StepResult, Whole
from echo_pretrain.methods.cardiacnet_config import CardiacNetConfig
from echo_pretrain.nets.clip_autoencoder import GREY, Generator, clip_encoder, total_stride
from echo_pretrain.nets.clip_discriminator import ClipDiscriminator, fooling_loss, hinge_loss
from echo_pretrain.nets.codebook import (
    Codebook,
    CodeStatistics,
    Quantised,
    compute_perplexity,
    update_codebooks,
)
from echo_pretrain.nets.memory_banks import MemoryBanks, embed, sinkhorn_distance, sorted_distance

Judge = Callable[[Tensor, Tensor], Tensor]
SHOWN_CLIPS = 6
FOLDS = 4


class Generators(nn.Module):
    def __init__(self, config: CardiacNetConfig, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        width, frames = config.widths[-1], inputs.frames if config.cdc and config.position_code else None
        self.a, self.b = (
            Generator(config.design, inputs.channels, config.widths, codebook)
            for codebook in [Codebook(config.codes, width, frames, config.decay) for _ in "ab"]
        )
        self.banks = (
            MemoryBanks(config.bank, width, config.decay) if config.cdc and config.transport else None
        )

    def forward(self, clips: Tensor, masked: Tensor, judge: Judge | None) -> dict[str, Tensor]:
        """`clips` and `masked` are [2, B, C, T, H, W]: X, then Y. Only the masked pairs are redrawn."""
        (x, y), weights = clips[:, : masked.shape[1]], self.config.weights
        # With an encoder for each class, any difference between the encoders would pass for separation.
        bank_clips = [clips.flatten(0, 1)] if self.banks and self.config.banks_from == "a" else []
        identity_x, identity_y = ([x], [y]) if weights.identity else ([], [])
        # In this order, generator A gets all its inputs at once.
        (drawn_x, *kept_x), (in_b, *_) = run_generator(self.b, [masked[1], *identity_x])
        (drawn_y, cycled_y, *kept_y), from_a = run_generator(
            self.a, [masked[0], drawn_x, *identity_y], bank_clips
        )
        in_a = from_a[0]
        losses = {
            "cycle": F.l1_loss(self.b(drawn_y)[0], x) + F.l1_loss(cycled_y, y),  # Eq. 1
            "commitment": in_a.commitment + in_b.commitment,  # Eq. 3
        }
        if weights.identity:
            losses["identity"] = F.l1_loss(kept_x[0], x) + F.l1_loss(kept_y[0], y)
        if judge:
            losses["adversarial"] = judge(drawn_x, drawn_y)  # Eq. 9
        if bank_clips:
            pooled = pool(from_a[-1].features).unflatten(0, (2, -1))
        else:
            pooled = torch.stack([pool(in_a.features), pool(in_b.features)])  # [2, B, D]
        embeddings = embed(pooled)
        if self.banks:
            losses |= self._bank_losses(self.banks, embeddings)
        total = torch.stack([getattr(weights, name) * loss for name, loss in losses.items()]).sum()
        seen = {
            "drawn": torch.stack([drawn_x, drawn_y]),
            "pooled": pooled,
            "embeddings": embeddings,
            "queries": torch.stack([in_a.queries, in_b.queries]),
            "codes": torch.stack([in_a.codes, in_b.codes]),
        }
        return {"loss": total, **losses, **{name: value.detach() for name, value in seen.items()}}

    def _bank_losses(self, banks: MemoryBanks, embeddings: Tensor) -> dict[str, Tensor]:
        distance = sorted_distance if self.config.matching == "sort" else sinkhorn_distance
        apart = banks.transport(embeddings, distance)
        losses = {"transport": -apart, "centroid": banks.spread(embeddings)}  # Eq. 5, maximised, and Eq. 7
        # Past the margin both rest, or they would leave encoder A nothing but the class to draw from.
        return {name: loss.where(apart < self.config.margin, loss.detach()) for name, loss in losses.items()}


def run_generator(
    generator: Generator, redrawn: Sequence[Tensor], encoded: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], list[Quantised]]:
    """The redrawing of each batch in `redrawn`, and the quantized features of those and then of `encoded`."""
    quantized = list(map(generator.codebook, _map_batches(generator.encoder, [*redrawn, *encoded])))
    return _map_batches(generator.decode, [each.features for each in quantized[: len(redrawn)]]), quantized


def _map_batches(network: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> Sequence[Tensor]:
    """A GPU runs the batches as one, which saves launches and weight casts. A CPU would need more memory."""
    if len(batches) > 1 and is_gpu_formulation(batches[0]):
        return network(torch.cat(list(batches))).split(list(map(len, batches)))
    return list(map(network, batches))


class Discriminators(nn.Module):
    def __init__(self, config: CardiacNetConfig, inputs: Inputs) -> None:
        super().__init__()
        tube = config.tube if config.local_cdd else None
        self.normal, self.abnormal = (
            ClipDiscriminator(
                config.design, inputs.channels, config.discriminator_widths, config.global_cdd, tube
            )
            for _ in range(2)
        )

    def forward(self, clips: Tensor, drawn: Tensor) -> dict[str, Tensor]:
        losses = []
        for discriminator, real, fake in zip((self.normal, self.abnormal), clips, drawn, strict=True):
            scores = [term.chunk(2) for term in discriminator(torch.cat([real, fake]))]
            losses.append(hinge_loss([term[0] for term in scores], [term[1] for term in scores]))
        return {"loss": losses[0] + losses[1]}

    def judge(self, drawn_x: Tensor, drawn_y: Tensor) -> Tensor:
        return fooling_loss(self.normal(drawn_x)) + fooling_loss(self.abnormal(drawn_y))


class CardiacNet(Method):
    Config = CardiacNetConfig
    reads = "pairs"
    snapshot_samples = 64

    def __init__(self, config: CardiacNetConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        self.generators = Generators(config, inputs)
        judged = config.cdd and (config.global_cdd or config.local_cdd)
        self.discriminators = Discriminators(config, inputs) if judged else None

    @staticmethod
    def build_encoder(config: CardiacNetConfig, inputs: Inputs) -> nn.Module:
        return clip_encoder(config.design, inputs.channels, config.widths)

    def encoder(self) -> nn.Module:
        return self.generators.a.encoder

    def groups(self) -> dict[str, nn.Module]:
        return dict(self.named_children())

    def prepare_inputs(self, batch: Batch) -> Mapping[str, np.ndarray]:
        config = self.config
        clip_count, _, frames, _, size = batch.pixels.shape
        pair_count = min(clip_count // 2, config.redrawn_pairs or clip_count)
        query_count = pair_count * frames * (size // total_stride(config.design, config.widths)) ** 2
        prepared = {"patch_mask": draw_patch_mask(pair_count, size, config, batch.random)}
        for name in "ab":
            prepared[f"restart_indices_{name}"] = batch.random.integers(query_count, size=(2, config.codes))
            prepared[f"priorities_{name}"] = batch.random.random((config.codes, 1))
        return prepared

    def step(self, batch: Batch, optimise: Optimise) -> StepResult:
        clips = batch.pixels.unflatten(0, (-1, 2)).transpose(0, 1).contiguous()
        redrawn = clips[:, : self.config.redrawn_pairs]
        masked = hide_patches(redrawn, batch.prepared["patch_mask"])
        if self.discriminators is None:
            outputs = optimise("generators", clips, masked, None)
        else:
            # Frozen, and not called through their engine: the generators' loss must leave them no gradient.
            self.discriminators.requires_grad_(False)
            try:
                outputs = optimise("generators", clips, masked, self.discriminators.judge)
            finally:  # the engine continues after a failed graph capture
                self.discriminators.requires_grad_(True)
            outputs["discriminator"] = optimise("discriminators", redrawn, outputs["drawn"])["loss"]
        statistics = [
            codebook.compute_statistics(
                queries,
                codes,
                batch.prepared[f"restart_indices_{name}"],
                batch.prepared[f"priorities_{name}"],
            )
            for name, codebook, queries, codes in zip(
                "ab", self._codebooks(), outputs["queries"], outputs["codes"], strict=True
            )
        ]
        observations = {
            field: torch.stack(values)
            for field, *values in zip(CodeStatistics._fields, *statistics, strict=True)
        }
        observations["embeddings"] = outputs["embeddings"]
        outputs["perplexity_a"], outputs["perplexity_b"] = map(compute_perplexity, observations["counts"])
        metrics = {name: value for name, value in outputs.items() if value.ndim == 0}
        return StepResult(metrics, outputs["pooled"].flatten(0, 1), observations)

    def finish_step(self, applied: Tensor, observations: Mapping[str, Tensor], whole: Whole) -> None:
        statistics = CodeStatistics(*(observations[field] for field in CodeStatistics._fields))
        update_codebooks(self._codebooks(), statistics, applied)
        if self.generators.banks:
            self.generators.banks.update(observations["embeddings"], applied)

    def as_normal(self, clips: Tensor) -> Tensor:
        """Generator B's redrawing of whole, unmasked clips."""
        return self.generators.b(clips)[0].clamp(0, 1)

    def as_abnormal(self, clips: Tensor) -> Tensor:
        return self.generators.a(clips)[0].clamp(0, 1)

    def snapshot(self, batch: Batch) -> dict[str, Tensor]:
        _, once = np.unique(batch.rows, return_index=True)  # a small validation split repeats its clips
        abnormal = torch.from_numpy(once % 2)
        pooled = torch.cat([pool(self.encoder()(batch.pixels[[number]])).float() for number in once]).cpu()
        shown = batch.pixels[:SHOWN_CLIPS].split(1)
        there, back = [self.as_abnormal, self.as_normal], [self.as_normal, self.as_abnormal]
        drawn = [there[number % 2](clip) for number, clip in enumerate(shown)]
        cycled = [back[number % 2](clip) for number, clip in enumerate(drawn)]
        pictures = {"original": shown, "redrawn": drawn, "cycled": cycled}
        middle = self.inputs.frames // 2
        snapshot = {name: torch.cat(list(clips))[:, :, middle] for name, clips in pictures.items()}
        snapshot |= {"embeddings": pooled, "abnormal": abnormal}
        snapshot["code_use"] = torch.stack([codebook.use[:, 0] for codebook in self._codebooks()])
        if abnormal.bincount(minlength=2).min() >= FOLDS:
            snapshot["validation_auc"] = torch.tensor(separation(pooled.numpy(), abnormal.numpy()))
        return snapshot

    def _codebooks(self) -> list[Codebook]:
        return [self.generators.a.codebook, self.generators.b.codebook]


def draw_patch_mask(
    pair_count: int, size: int, config: CardiacNetConfig, random: np.random.Generator
) -> np.ndarray:
    """[2, pair_count, side, side]: true for each patch to hide in frames of `size` x `size` pixels."""
    side = size // config.mask_patch
    shares = random.uniform(config.mask_min, config.mask_max, (2, pair_count, 1))
    mask = random.random((2, pair_count, side**2)).argsort() < np.round(shares * side**2)
    return mask.reshape(2, pair_count, side, side)


def hide_patches(clips: Tensor, patch_mask: Tensor) -> Tensor:
    """Each clip hides the same patches in all its frames, or the next frame would give them away."""
    side = patch_mask.shape[-1]
    patches = clips.unflatten(5, (side, -1)).unflatten(4, (side, -1))
    # Grey, not black: a black patch on a wall looks like a hole in it.
    return patches.masked_fill(patch_mask[:, :, None, None, :, None, :, None], GREY).reshape(clips.shape)


def pool(features: Tensor) -> Tensor:
    """[B, D, T, h, w] -> [B, D]"""
    return features.mean((2, 3, 4))


def separation(features: np.ndarray, abnormal: np.ndarray) -> float:
    """The cross-validated AUC of a linear classifier."""
    # Only rank 0 gets here, and the import takes over a second.
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classifier = make_pipeline(StandardScaler(), RidgeClassifier(alpha=features.shape[1]))
    return float(cross_val_score(classifier, features, abnormal, cv=FOLDS, scoring="roc_auc").mean())
