"""A file or folder, on disk or behind any fsspec URL."""

from __future__ import annotations

import errno
import logging
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from shards.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

PARTIAL = ".partial"
ZIP_MEMBER = re.compile(r"(.*?\.zip)!/(.+)", re.IGNORECASE | re.DOTALL)
PATIENCE_SECONDS = 300
REFUSED = (400, 401, 403, 507)  # HTTP statuses; the last is a full store
BUSY = (errno.EIO, errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO))
# s3fs would answer from an old listing, and so miss what another process has written since.
S3_OPTIONS = {"config_kwargs": {"max_pool_connections": 64}, "use_listings_cache": False}
BROKEN_REPLIES = {
    "ConnectionError",
    "HTTPClientError",
    "ClientConnectionError",
    "ClientPayloadError",
    "IncompleteReadError",
    "ResponseParserError",
}
# What `pathlib` makes of a URL. As a path it would put results in a local folder called `s3:`.
MANGLED_URL = re.compile(r"(?!file:)[a-z][a-z\d]+:/[^/]")

# Until a kind of storage has answered once, a failure is more likely a wrong address than an outage.
_answered: set[str] = set()


class Location:
    """Holds no connection of its own, so it can be sent to another process."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        if MANGLED_URL.match(self.url):
            raise UserError(
                f"Cannot use {self.url.partition(':')[0]}: here. Either this option takes only a local "
                "path, or the URL lacks one of its two slashes."
            )
        try:
            fs, self.path = _open_url(self.url)
        except (ValueError, ImportError, OSError) as error:
            raise UserError(f"Cannot open {self}: {error}") from error
        self.is_local = isinstance(fs, LocalFileSystem)
        if self.is_local:
            self.url = self.path

    def __str__(self) -> str:
        """The URL without any password in it."""
        return re.sub(r"://[^/]*@", "://", self.url)

    def __truediv__(self, name: str) -> Location:
        if not name:
            return self
        if member := ZIP_MEMBER.fullmatch(name):
            return Location(f"zip://{member[2]}::{(self / member[1]).url}")
        inner, separator, outer = self.url.partition("::")
        inner = inner + name if inner.endswith("/") else f"{inner}/{name}"
        return self._at(inner + separator + outer, posixpath.join(self.path, name))

    def _at(self, url: str, path: str) -> Location:
        other = object.__new__(Location)
        other.url, other.path, other.is_local = url, path, self.is_local
        return other

    @property
    def fs(self) -> Any:
        return LocalFileSystem() if self.is_local else _open_url(self.url)[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        inner, separator, outer = self.url.partition("::")
        inner, path = inner.rstrip("/").removesuffix(self.name), posixpath.dirname(self.path)
        return self._at(path if self.is_local else inner + separator + outer, path)

    def sizes(self) -> dict[str, int]:
        """What is in this folder now, by name. A missing folder is empty."""
        fs = self.fs
        fs.invalidate_cache()
        with self.explained("list"):
            try:
                found = self.patiently(lambda: fs.ls(self.path, detail=True))
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error.__cause__):
                    raise FileNotFoundError(f"there is no bucket {self.path.partition('/')[0]}") from error
                return {}
        return {posixpath.basename(item["name"].rstrip("/")): item["size"] for item in found}

    def open(self) -> IO[bytes]:
        return Path(self.path).open("rb") if self.is_local else self.fs.open(self.path, "rb")

    def read(self) -> bytes:
        if self.is_local:
            return Path(self.path).read_bytes()
        return self.patiently(lambda: self.fs.cat_file(self.path))

    def read_range(self, offset: int, length: int) -> bytes:
        """Fewer bytes come back if the file ends first."""
        if not self.is_local:
            try:
                return self.patiently(lambda: self.fs.cat_file(self.path, start=offset, end=offset + length))
            except OSError as error:
                if "InvalidRange" in str(error.__cause__):
                    return b""
                raise
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def write(self, data: bytes) -> None:
        """The file appears whole, or not at all."""
        if self.is_local:
            with self.writing() as file:
                file.write(data)
        else:
            with self.explained("write"):
                self.patiently(lambda: self.fs.pipe_file(self.path, data))

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        """A file that appears whole when the block ends, or not at all."""
        with self.explained("write"):
            if not self.is_local:
                # An object opened for writing would be published even after an exception.
                with tempfile.NamedTemporaryFile() as spool:
                    yield spool
                    spool.flush()
                    self.patiently(lambda: self.fs.put_file(spool.name, self.path))
                return
            partial = Path(f"{self.path}.{os.urandom(4).hex()}{PARTIAL}")
            try:
                with partial.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    def make(self) -> None:
        """Make this folder and those above it. An object store needs none."""
        if self.is_local:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        with self.explained("remove"):
            self.patiently(lambda: self.fs.rm_file(self.path))

    def rename(self, target: Location) -> None:
        """Atomic on a disk. On an object store, a copy followed by a deletion."""
        with self.explained("rename"):
            if self.is_local:
                Path(self.path).replace(target.path)
                return
            self.patiently(lambda: self.fs.cp_file(self.path, target.path))
        self.remove()

    def patiently(self, request: Callable[[], T]) -> T:
        """Make a request that is safe to repeat, and sit out an outage of remote storage."""
        if self.is_local:
            return request()
        protocol = self.url.partition("://")[0]
        result = Retrying(
            retry=retry_if_exception(lambda error: protocol in _answered and _is_transient(error)),
            wait=wait_random_exponential(0.2, max=5),
            stop=stop_after_delay(PATIENCE_SECONDS),
            before_sleep=self._announce_retry,
            reraise=True,
        )(request)
        _answered.add(protocol)
        return result

    def _announce_retry(self, state: RetryCallState) -> None:
        if state.attempt_number == 2:
            log.warning("No answer for %s. Trying again for up to %d s.", self, PATIENCE_SECONDS)

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turn a failure of the storage into a message that names the place."""
        try:
            yield
        except Exception as error:
            if not is_storage_failure(error):
                raise
            remedy = "free space" if self.is_local else "credentials, endpoint and bucket"
            raise UserError(
                f"Cannot {action} {self}: {error}. Check the path, permissions and {remedy}."
            ) from error


def _open_url(url: str) -> tuple[Any, str]:
    return fsspec.core.url_to_fs(url, **(S3_OPTIONS if url.startswith("s3://") else {}))


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, OSError) and not type(error).__module__.startswith(("botocore", "aiohttp")):
        # s3fs gives EIO to a server's errors, but also to any refusal whose code it does not know.
        reply = getattr(error.__cause__, "response", None)
        refused = isinstance(reply, dict) and reply["ResponseMetadata"]["HTTPStatusCode"] in REFUSED
        return isinstance(error, ConnectionError | TimeoutError) or (error.errno in BUSY and not refused)
    return any(kind.__name__ in BROKEN_REPLIES for kind in type(error).__mro__)


def is_storage_failure(error: Exception) -> bool:
    # s3fs lets botocore's errors through, which share no base class with OSError.
    return isinstance(error, OSError) or type(error).__module__.startswith(("botocore", "aiohttp"))
