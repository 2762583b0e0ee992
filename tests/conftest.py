import logging
import os

import pytest

# No test may look for cloud credentials, and small tensors gain nothing from threads.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"
if not os.environ.get("GPU_CHECK"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command takes over these loggers, which would hide them from `caplog` in later tests."""
    for package in map(logging.getLogger, ("echo_pretrain", "shards")):
        package.handlers, package.propagate = [], True


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """24 training, 4 validation and 4 test clips of noise; `asd` alternates."""
    from tiny_data import noise_clips, write_dataset

    splits = ["train"] * 24 + ["val"] * 4 + ["test"] * 4
    folder = tmp_path_factory.mktemp("small") / "data"
    write_dataset(folder, noise_clips(32), splits=splits, labels={"asd": [n % 2 for n in range(32)]})
    return folder
