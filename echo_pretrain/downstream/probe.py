"""How much a frozen encoder knows about a label."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import pyarrow as pa

from echo_pretrain.downstream import evaluation, leaks
from echo_pretrain.downstream.encoders import TIMM_PREFIX, open_encoder, ready_encoder, run_name
from echo_pretrain.downstream.feature_cache import cached_features
from echo_pretrain.downstream.features import CLIPS, POOLINGS, Extractor, Features, Pooling
from echo_pretrain.downstream.heads import Kind, best_head
from echo_pretrain.downstream.models import Predictor
from echo_pretrain.downstream.out_folder import lock_output
from echo_pretrain.downstream.redaction import balance_redaction
from echo_pretrain.downstream.sampling import FRAMES_PER_CLIP
from echo_pretrain.downstream.targets import Question, Target, folds, for_training, read_target
from echo_pretrain.engine import hardware
from echo_pretrain.engine.encoder_file import Encoder
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.ingest.people import find_people
from shards.lease import Lease
from shards.location import Location

FLAT_BYTES = 2**30  # past this, the flattened map is tried only when asked for
COPIES = 3  # of the features, that fitting holds at once


class ProbeQuestion(Question):
    run: str
    data: str
    head: Kind = "linear"
    only_pooling: Pooling | None = None
    folds: int | None = None
    precision: Literal["fp32", "bf16"] = "fp32"


def probe(
    question: ProbeQuestion, out: str, cache: Path | None = None, pretrained_on: Sequence[str] = ()
) -> Tree:
    """Writes the evaluation to `out`, and returns what its metrics.json holds."""
    if question.wants_masks:
        raise UserError("A probe predicts label columns. For masks, use `finetune`.")
    with lock_output(Location(out), evaluation.FILE_NAMES) as lease:
        return _run_probe(question, lease, cache, pretrained_on)


def _run_probe(
    question: ProbeQuestion, lease: Lease, cache: Path | None, pretrained_on: Sequence[str]
) -> Tree:
    device, dataset, folder = hardware.default_device(), Dataset(question.data), lease.folder
    hardware.tune(device)
    asked = question.model_dump() | {"run": run_name(question.run), "data": str(dataset.folder)}
    defaults = ProbeQuestion.model_construct().model_dump()  # type: ignore[call-arg]
    evaluation.refuse_another(folder, asked, lambda was: defaults | was["probe"])
    encoder = open_encoder(question.run, question.weights, question.random_seed)
    labelled = read_target(dataset, question, encoder.video)
    balance_redaction(dataset, labelled)
    targets, verdict = _held_out(question, labelled, dataset, encoder, pretrained_on)
    extract = Extractor(
        ready_encoder(encoder, dataset, question.where, device), question.level, precision=question.precision
    )
    poolings = _poolings(question, extract, dataset, labelled.rows)
    rows = np.unique(np.concatenate([target.rows for target in targets]))
    features = cached_features(extract, dataset, rows, sorted({"mean", *poolings}), cache)
    fits = [_fit(question, extract, dataset, target, features, poolings) for target in targets]
    model, parts = fits[0][0], [scored for _, scored in fits]
    scored = evaluation.Scored(
        pa.concat_tables(part.table for part in parts),
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.embeddings for part in parts]),
    )
    facts = asked | {"step": encoder.facts["step"], "leaks": verdict, **_choices(model)}
    facts["clips"] = targets[0].counts()
    lease.check()
    return evaluation.publish(folder, "probe", facts, model, dataset, scored)


def _held_out(
    question: ProbeQuestion, labelled: Target, dataset: Dataset, encoder: Encoder, elsewhere: Sequence[str]
) -> tuple[list[Target], str]:
    """One target for each fold, and the verdict on leaks."""
    targets = [labelled]
    if question.folds is not None:
        # A run's untrained twin gets the run's folds, so that the two can be compared.
        twin = question.random_init and not question.run.startswith(TIMM_PREFIX)
        trained = open_encoder(question.run) if twin else encoder
        seen = leaks.exposure(question.run, trained.facts, dataset, elsewhere).seen
        # A clip that names nobody could be anybody's.
        untestable = seen | dataset.column("anonymous").to_numpy()
        by_person = replace(labelled, patients=find_people(dataset).person_ids[labelled.rows])
        targets = list(folds(by_person, question.folds, untestable[labelled.rows], question.seed))
    targets = [for_training(target, question) for target in targets]
    tested = np.concatenate([target.part("test").rows for target in targets])
    return targets, leaks.verdict(question, question.run, encoder.facts, dataset, tested, elsewhere)


def _poolings(question: ProbeQuestion, extract: Extractor, dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Those that validation chooses among."""
    cines = (dataset.column("frames").to_numpy()[rows] > 1).any()
    one_clip = extract.pool(extract.encoder.blank(extract.windowed), list(POOLINGS))
    count = len(rows) * (FRAMES_PER_CLIP if cines and question.level == "frame" else 1)
    sizes = {name: count * values.nbytes for name, values in one_clip.items()}
    finest = "flat" if sizes["flat"] <= FLAT_BYTES and question.head != "knn" else "grid"
    if question.only_pooling:
        poolings: list[str] = [question.only_pooling]
    elif question.head == "attentive":
        poolings = [CLIPS if question.level == "study" else finest]
    else:
        moving = ["motion"] if cines and question.level != "frame" else []
        poolings = list(dict.fromkeys(["mean", "max", "grid", *moving, finest]))
    needed = COPIES * sum(sizes.get(name, 0) for name in poolings)
    if needed > psutil.virtual_memory().total:
        raise UserError(
            f"Probing {len(rows):,} clips needs about {needed / 1e9:,.0f} GB of memory. "
            "Use --pooling mean, or fewer clips with --where."
        )
    return poolings


def _fit(
    question: ProbeQuestion,
    extract: Extractor,
    dataset: Dataset,
    target: Target,
    features: Features,
    poolings: list[str],
) -> tuple[Predictor, evaluation.Scored]:
    if not (used := np.isin(features.rows, target.rows)).all():
        features = features.take(used)
    cases, pooled = target.at(features.rows), {name: features.pooled[name] for name in poolings}
    heads = [
        best_head(question.head, pooled, label, values, cases.splits)
        for label, values in zip(target.labels, cases.values.T, strict=True)
    ]
    lengths = dataset.column("frames").to_numpy()[target.part("train").rows]
    # To a head that has only met moving hearts, a still would be one that has stopped.
    moving = extract.windowed or bool((lengths > 1).all() and any(head.pooling == "motion" for head in heads))
    model = Predictor(extract.encoder, target.labels, heads, question.level, extract.windowed, moving)
    return model, evaluation.score_predictor(model, dataset, target, features.take(cases.splits != "train"))


def _choices(model: Predictor) -> Tree:
    chosen: Tree = {}
    for label, head in zip(model.labels, model.heads, strict=True):
        settings = {"classes": label.classes or None, "pooling": head.pooling, **head.settings}
        chosen |= {name + label.suffix: value for name, value in settings.items()}
    return chosen
