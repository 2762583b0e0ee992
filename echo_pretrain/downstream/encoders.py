"""The encoder that an evaluation runs: a run's own, a timm model, or either of them untrained."""

import hashlib
import logging
from inspect import getmodule
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from echo_pretrain.data.loader import evaluation_batches
from echo_pretrain.engine import encoder_file
from echo_pretrain.engine.encoder_file import STATISTICS_SAMPLES, TIMM, Encoder
from echo_pretrain.engine.run_record import load_method, read_record
from echo_pretrain.nets.backbone import nearest_timm_name
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

log = logging.getLogger(__name__)

BATCH = 32
TIMM_PREFIX = f"{TIMM}:"
UNTRAINED = {"step": 0, "data": [], "continued": False, "stale_statistics": True}


def open_encoder(run: str, weights: str | None = None, random_seed: int | None = None) -> Encoder:
    """Untrained, with `random_seed`. Its facts say `stale_statistics` if it has none for whole frames."""
    published, trained = run.startswith(TIMM_PREFIX), random_seed is None
    if weights and not (published and trained):
        raise UserError("--weights fills a timm model: give timm:NAME as RUN, and no --random-init.")
    encoder = _published(run.removeprefix(TIMM_PREFIX)) if published else _own(run)
    if not trained:
        with torch.random.fork_rng([]):
            torch.manual_seed(random_seed)
            return Encoder(encoder.facts | UNTRAINED)
    if published:
        _fill(encoder.net.net, encoder.facts["method"]["model"], weights)
    return encoder


def ready_encoder(encoder: Encoder, dataset: Dataset, where: str | None, device: torch.device) -> Encoder:
    """On the device, and with statistics from the training split if it had none."""
    encoder.to(device).eval()
    if encoder.facts.pop("stale_statistics", False):
        rows = dataset.select(where, "train")
        if not len(rows):
            raise UserError(
                f"This encoder needs training clips for its statistics, and {dataset.folder} has none."
            )
        measure_statistics(encoder, dataset, np.random.default_rng(0).permutation(rows))
    return encoder


def measure_statistics(encoder: Encoder, dataset: Dataset, rows: np.ndarray) -> None:
    device = next(encoder.parameters()).device
    batches = evaluation_batches(
        dataset, rows[:STATISTICS_SAMPLES], encoder.inputs, encoder.video, device, BATCH
    )
    encoder_file.estimate_statistics(encoder, batches)


def digest(encoder: Encoder) -> str:
    return hashlib.sha256(encoder.to_bytes()).hexdigest()[:32]


def run_name(run: str) -> str:
    """Absolute, and without any password."""
    return run if run.startswith(TIMM_PREFIX) else str(Location(run))


def _own(run: str) -> Encoder:
    file = encoder_file.encoder_location(run)
    if file.name in file.parent.sizes() or run.endswith(".safetensors"):
        return encoder_file.load(run)
    method, config, step = load_method(run)
    log.info("The run is unfinished, so this is its checkpoint of step %d.", step)
    encoder = encoder_file.from_weights(config, step, method.encoder().state_dict())
    encoder.facts["data"] += [pin._asdict() for pin in read_record(run).pins]
    encoder.facts["stale_statistics"] = True
    return encoder


def _published(name: str) -> Encoder:
    if not timm.is_model(name):
        nearest = nearest_timm_name(name)
        raise UserError(f"timm has no model {name}. Did you mean {TIMM_PREFIX}{nearest}?")
    try:
        size = timm.get_pretrained_cfg(name).input_size[-1]  # type: ignore[union-attr]
    except RuntimeError as error:
        raise UserError(f"timm has no such weights: {error}") from None
    inputs = {"size": size, "channels": 3}
    facts = {"format": encoder_file.FORMAT, "method": {"name": TIMM, "model": name}, "inputs": inputs}
    return Encoder(facts | {"step": 0, "data": []})


def _fill(net: Any, name: str, weights: str | None) -> None:
    """Only from safetensors, as timm's other formats are pickles."""
    if weights and not (weights.endswith(".safetensors") and Path(weights).is_file()):
        raise UserError(
            f"--weights takes a .safetensors file, as nothing is unpickled. {weights} is not one."
        )
    if not (weights or net.pretrained_cfg.get("hf_hub_id")):
        raise UserError(f"timm publishes no weights for {name}. Give --weights, or --random-init.")
    # Some of timm's modules convert their models' older layouts.
    converted = getattr(getmodule(net), "checkpoint_filter_fn", lambda tensors, _: tensors)
    try:
        file = weights or hf_hub_download(net.pretrained_cfg["hf_hub_id"], "model.safetensors")
        missing = net.load_state_dict(converted(load_file(file), net), strict=False).missing_keys
    except Exception as error:
        remedy = "Check that it is this model's." if weights else "Offline, give the file with --weights."
        raise UserError(f"Cannot load {weights or name}: {str(error)[:300]} {remedy}") from None
    if missing:
        raise UserError(
            f"{weights or name} lacks {len(missing):,} of {name}'s tensors, such as {missing[0]}. "
            "Give the weights of that very model."
        )
