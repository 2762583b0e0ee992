"""What is done with a trained encoder. Nothing in pretraining depends on it."""
