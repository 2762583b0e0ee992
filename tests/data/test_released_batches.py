"""Compare with released-batches.json, which the released loader wrote. Never write that file again."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.data.order import Order, Pool

EXPECTED = Path(__file__).with_name("released-batches.json")
STORED = Path(__file__).parents[1] / "shards" / "format-1"
AUGMENT = {"zoom": 0.2, "rotate": 10, "shift": 0.1, "gain": 0.2, "gamma": 0.3, "flip_x": True}
ORDER_COUNT = 60


def make_order(seed):
    """A random order and a position in it. Raw bits, which NumPy keeps the same between versions."""
    bits = np.random.PCG64(seed)

    def choose(*values):
        return values[bits.random_raw() % len(values)]

    def make_pool(source):
        sizes = (1 + bits.random_raw(choose(1, 2, 7, 90)) % choose(2, 30)).astype(np.int64)
        return Pool(source, np.arange(sizes.sum()) * 3, sizes, choose(0.5, 1, 3))

    classes = [[make_pool(source) for source in range(choose(1, 2))] for _ in range(choose(1, 2))]
    batch = choose(1, 2, 3, 7, 15, 16, 33, 100, 256) * len(classes)
    return Order(classes, batch, choose(1, 2, 3), choose(0, 5, 2**32, 2**255 + 1)), choose(0, 977, 10**11)


def hash_arrays(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)).hexdigest()[:16]


def summarize_batches(reads, decoder):
    """For each micro-batch: its method's first random bits, and a projection of its pixels and masks."""
    settings = {"size": 24, "frames": 2, "window": 2, "draws": 2, "decoder": decoder, "augment": AUGMENT}
    corpus = Corpus(DataConfig(path=str(STORED / "jpeg"), **settings), reads)
    loader = Loader(corpus, torch.device("cpu"))
    summary = []
    # 36 micro-batches of the second rank: more than one chunk, with gaps between the steps.
    for batch in loader.batches(corpus.order("train", 8, 1), range(5, 23), Share(2, 1, 2)):
        values = (batch.pixels if batch.masks is None else batch.pixels[:, 0] + batch.masks).flatten()
        projection = values.double() @ torch.arange(len(values)).double().sin()
        summary.append([batch.random.bit_generator.random_raw() % 1000, round(projection.item(), 4)])
    return summary


@pytest.mark.parametrize("seed", range(ORDER_COUNT))
def test_order_matches_released_version(seed):
    order, start = make_order(seed)
    samples = order.get_samples(np.arange(start, start + 400))
    substitutes = [order.get_substitute(start + attempt, attempt).rows[0] for attempt in range(4)]
    found = hash_arrays(*samples, order.get_uniforms([start, start + 9], 3), substitutes)
    assert found == json.loads(EXPECTED.read_text())["orders"][seed]


@pytest.mark.parametrize("decoder", ["auto", "torchvision"])
@pytest.mark.parametrize("reads", ["frames", "clips", "masks"])
def test_batches_match_released_version(reads, decoder):
    expected = json.loads(EXPECTED.read_text())[reads]
    np.testing.assert_allclose(summarize_batches(reads, decoder), expected, atol=0.05)
