"""A real S3 server (SeaweedFS) on the loopback interface. Import the `s3` fixture, or use `S3Server`."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import fsspec
import pytest
import s3fs

BUCKET = "echo"
SERVICES = ("master", "volume", "filer", "s3")


def require_weed():
    if shutil.which("weed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs SeaweedFS: `weed` is not on PATH")


class S3Server:
    """Inside `with`, `s3://echo/...` reaches this server, here and in child processes.

    `stop()` and `start()` make an outage: the port and the objects stay the same.
    """

    def __init__(self, folder):
        require_weed()
        self.folder = Path(folder)
        self.ports = _free_ports([f"{name}.port{kind}" for name in SERVICES for kind in ("", ".grpc")])
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.endpoint,
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
        }
        self.process = None

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, self.environment))
            stack.enter_context(patch.dict(fsspec.config.conf, {"s3": {"endpoint_url": self.endpoint}}))
            stack.callback(s3fs.S3FileSystem.clear_instance_cache)
            stack.callback(self.stop)
            self.start()
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exits.close()

    @property
    def fs(self):
        return s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)

    def url(self, name=""):
        """A place in the bucket; a new one, unless it is named."""
        return f"s3://{BUCKET}/{name or os.urandom(4).hex()}"

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        options = [
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=50",
            "-volume.preStopSeconds=0",
            "-s3",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in self.ports.items()),
        ]
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *options], stdout=log, stderr=log, cwd=self.folder
            )
        deadline = time.monotonic() + 120
        while not self._serves():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"weed did not start:\n{(self.folder / 'weed.log').read_text()[-2000:]}")
            time.sleep(0.2)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def _serves(self):
        """The port opens some seconds before objects can be stored."""
        try:
            socket.create_connection(("127.0.0.1", self.ports["s3.port"]), 1).close()
            if not self.fs.exists(BUCKET):
                self.fs.mkdir(BUCKET)
            self.fs.pipe_file(f"{BUCKET}/.ready", bytes(4096))
            return len(self.fs.cat_file(f"{BUCKET}/.ready")) == 4096
        except OSError:
            return False


def _free_ports(names):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: held.getsockname()[1] for name, held in zip(names, sockets, strict=True)}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
