from collections import Counter

import numpy as np
import pytest

from echo_pretrain.data.order import Order, Pool


def pool(sizes, source=0, weight=1.0):
    return Pool(source, np.arange(sum(sizes)) * 3 + 1, np.array(sizes), weight)


def items(order, start, count):
    samples = order.get_samples(np.arange(start, start + count))
    return list(zip(*(field.tolist() for field in samples[:3]), strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_each_epoch_lists_each_clip_and_draw_once(seed):
    random = np.random.default_rng(seed)
    clips = pool(random.integers(1, 12, random.choice([1, 2, 7, 90])))
    batch, draws = int(random.choice([1, 2, 6, 32, 100, 192])), int(random.integers(1, 4))
    order = Order([[clips]], batch, draws, seed)
    expected = [(0, row, draw) for row in clips.rows for draw in range(draws)]
    assert order.epoch_size == len(expected)
    for epoch in (0, 1, 2, 10**9):
        assert sorted(items(order, epoch * len(expected), len(expected))) == expected


@pytest.mark.parametrize("seed", range(10))
def test_pairs_alternate_and_each_stream_keeps_its_own_epochs(seed):
    random = np.random.default_rng(seed)
    pools = [pool(random.integers(1, 9, 5), source, random.uniform(0.5, 3)) for source in range(4)]
    found = items(Order([pools[:2], pools[2:]], int(random.choice([2, 12, 256])), 1, seed), 0, 2000)
    assert {source for source, _, _ in found[::2]} == {0, 1}
    assert {source for source, _, _ in found[1::2]} == {2, 3}
    for stream in pools:
        rows, size = [row for source, row, _ in found if source == stream.source], len(stream.rows)
        assert sorted(rows[:size]) == sorted(rows[size : 2 * size]) == list(stream.rows)


def test_data_sets_mix_by_weight_even_below_one_sample_a_batch():
    weights = [70, 29, 1]
    order = Order([[pool([5, 5], source, weight) for source, weight in enumerate(weights)]], 8, 1, 0)
    counts = Counter(source for source, _, _ in items(order, 0, 4000))
    assert [counts[source] / 40 for source in range(3)] == pytest.approx(weights, abs=0.2)


def test_a_position_does_not_depend_on_what_was_asked_before():
    def fresh():
        return Order([[pool([9] * 40)]], 16, 2, 5)

    order = fresh()
    whole, uniforms = items(order, 0, 2000), order.get_uniforms([0], 2000)
    for start in np.random.default_rng(0).integers(0, 1990, 20).tolist():
        assert items(fresh(), start, 10) == whole[start : start + 10]
        assert (fresh().get_uniforms([start], 10) == uniforms[start : start + 10]).all()


def test_epochs_and_seeds_shuffle_differently():
    orders = [Order([[pool([50] * 8)]], 4, 1, seed) for seed in (0, 1)]
    epochs = [[row for _, row, _ in items(order, start, 400)] for order in orders for start in (0, 400)]
    correlations = np.corrcoef([*epochs, np.arange(400)])
    assert np.abs(correlations[np.triu_indices(5, 1)]).max() < 0.3


@pytest.mark.parametrize("nodes", [2, 8, 64])
def test_nodes_share_only_the_shards_at_the_ends_of_lanes(nodes):
    order = Order([[pool([16] * 640)]], 128, 1, 0)
    shards = np.array([row // 3 // 16 for _, row, _ in items(order, 0, 16 * 640)]).reshape(
        -1, nodes, 128 // nodes
    )
    assert sum(len(np.unique(shards[:, node])) for node in range(nodes)) < 640 + nodes


def test_the_order_of_a_released_run_never_changes():
    order = Order([[pool([3, 4, 2])]], 4, 2, 7)
    assert items(order, 20, 4) == [(0, 19, 1), (0, 19, 0), (0, 22, 0), (0, 4, 1)]
    assert order.get_uniforms([20], 1)[0, 0] == pytest.approx(0.59451979)
