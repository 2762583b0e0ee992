import numpy as np
import pytest
from jobs import job, train
from tiny_data import noise_clips, write_dataset


@pytest.fixture(scope="session")
def labeled_run(tmp_path_factory):
    """A pretraining run that the Triton kernels cover, and its data set with labels and masks."""
    directory = tmp_path_factory.mktemp("labeled")
    clips = noise_clips(24)
    masks = [{2: (clip[2, ..., 0] > 128).astype(np.uint8)} for clip in clips]
    splits = ["train"] * 16 + ["val", "test"] * 4
    labels = {"ef": np.arange(24.0), "view": ["a", "b", "c"] * 8}
    write_dataset(directory / "data", clips, splits=splits, masks=masks, labels=labels)
    train(job(directory / "run", directory / "data", "train.steps=1", "method.growth=16"))
    return directory / "run", directory / "data"
