"""From shards to batches: order -> fetch -> decode -> augment."""
