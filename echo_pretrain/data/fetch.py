"""From samples to their compressed bytes, many at a time."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from echo_pretrain.data.encoded import Encoded
from shards.cache import ShardCache
from shards.dataset import DamagedClip, Dataset
from shards.errors import UserError
from shards.frame_reader import WORKER_COUNT, read_frames

log = logging.getLogger(__name__)

REMOTE_THREADS = 32
MAX_SUBSTITUTES = 20


class Request(NamedTuple):
    """One sample. With `masked`, `frames` count along those that have a mask, which is fetched too."""

    source: int
    row: int
    frames: list[int]
    masked: bool = False


class Requests(NamedTuple):
    """Many samples, with each field of `Request` as an array."""

    sources: np.ndarray  # [B]
    rows: np.ndarray  # [B]
    frames: np.ndarray  # [B, T]
    masked: bool = False

    def get_request(self, index: int) -> Request:
        return Request(
            self.sources.item(index), self.rows.item(index), self.frames[index].tolist(), self.masked
        )


class Fetched(NamedTuple):
    """The samples up to the first one that failed, with substitutes in place of damaged ones."""

    sources: np.ndarray
    rows: np.ndarray
    substituted: np.ndarray
    encoded: dict[int, Encoded]  # by source, in ascending order
    masks: Sequence[np.ndarray] = ()
    error: Exception | None = None  # what the next sample raised


class _Clip(NamedTuple):
    request: Request
    files: Sequence[bytes | np.ndarray]  # one JPEG for each frame, or one H.264 file
    substituted: bool = False
    mask: np.ndarray | None = None


Substitute = Callable[[int, int], Request]
"""From an index into `Requests`, and the attempt, to the request that replaces a damaged one."""


class Fetcher:
    """Reads local JPEG frames in bulk. Every other sample, and any that fails there, is read singly."""

    def __init__(self, datasets: Sequence[Dataset], cache: ShardCache | None = None) -> None:
        self._datasets = datasets
        self._cache = cache
        self._local = all(dataset.folder.is_local for dataset in datasets)
        self._threads = ThreadPoolExecutor(WORKER_COUNT if self._local else REMOTE_THREADS, "fetch")
        self._remote_threads = ThreadPoolExecutor(REMOTE_THREADS, "fetch-remote")
        self._named: set[tuple[int, int]] = set()

    def start(self, requests: Requests, substitute: Substitute | None) -> Future[Fetched]:
        """Without `substitute`, a damaged clip is an error."""
        return self._threads.submit(self._fetch, requests, substitute)

    def close(self) -> None:
        for threads in (self._threads, self._remote_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, requests: Requests, substitute: Substitute | None) -> Fetched:
        encoded = {
            source: self._read_bulk(requests, source) for source in np.unique(requests.sources).tolist()
        }
        if all(part.lengths.all() for part in encoded.values()):
            return Fetched(requests.sources, requests.rows, np.zeros(len(requests.rows), bool), encoded)
        return self._fetch_missing(requests, substitute, encoded)

    def _read_bulk(self, requests: Requests, source: int) -> Encoded:
        """The samples of one source. Those with lengths of zero are still to be read."""
        dataset = self._datasets[source]
        selected = requests.sources == source
        frames = requests.frames[selected]
        if dataset.codec != "jpeg" or requests.masked:
            return Encoded(np.empty(0, np.uint8), np.zeros_like(frames), frames)
        return Encoded(*read_frames(dataset, requests.rows[selected], frames), frames)

    def _fetch_missing(
        self, requests: Requests, substitute: Substitute | None, encoded: dict[int, Encoded]
    ) -> Fetched:
        found: dict[int, list[np.ndarray]] = {}
        for source, part in encoded.items():
            indices = np.flatnonzero(requests.sources == source).tolist()
            found |= {indices[index]: files for index, files in part.split_complete_samples().items()}
        missing = [index for index in range(len(requests.rows)) if index not in found]
        read = partial(self._read_or_substitute, requests, substitute)
        # A local read costs less than handing it to a thread.
        results = map(read, missing) if self._local else self._remote_threads.map(read, missing)
        clips = []
        try:
            for index in range(len(requests.rows)):
                clips.append(
                    _Clip(requests.get_request(index), found[index]) if index in found else next(results)
                )
        except Exception as error:
            return _join_clips(clips, error)
        return _join_clips(clips)

    def _read_or_substitute(self, requests: Requests, substitute: Substitute | None, index: int) -> _Clip:
        request = requests.get_request(index)
        if substitute is None:
            return self._read(request)
        for attempt in range(MAX_SUBSTITUTES):
            try:
                return self._read(request)._replace(substituted=attempt > 0)
            except DamagedClip as error:
                if request[:2] not in self._named:
                    self._named.add(request[:2])
                    log.warning("%s Another clip stands in.", error)
            request = substitute(index, attempt)
        raise UserError(
            f"{MAX_SUBSTITUTES} clips in a row of {self._datasets[request.source].folder} are damaged. "
            "Run `echo-pretrain verify`, and restore the files it names from a copy."
        )

    def _read(self, request: Request) -> _Clip:
        dataset = self._datasets[request.source]
        try:
            return _read(dataset, request)
        except DamagedClip:
            if self._cache is None:
                raise
            # Only the original decides what is damaged, or nodes would disagree.
            self._cache.discard(dataset.manifest.shards[dataset.index.address(request.row).shard])
            return _read(dataset, request)


def _read(dataset: Dataset, request: Request) -> _Clip:
    row, mask = request.row, None
    with dataset.folder.explained("read"):
        if request.masked:
            frame, mask = list(dataset.masks(row).items())[request.frames[0]]
            request = request._replace(frames=[frame])
        files = dataset.packets(row, request.frames) if dataset.codec == "jpeg" else [dataset.video(row)]
    return _Clip(request, files, mask=mask)


def _join_clips(clips: list[_Clip], error: Exception | None = None) -> Fetched:
    sources = [clip.request.source for clip in clips]
    encoded = {}
    for source in sorted(set(sources)):
        part = [clip for clip in clips if clip.request.source == source]
        encoded[source] = Encoded.join([clip.files for clip in part], [clip.request.frames for clip in part])
    rows = np.array([clip.request.row for clip in clips])
    substituted = np.array([clip.substituted for clip in clips])
    masks = [clip.mask for clip in clips if clip.mask is not None]
    return Fetched(np.array(sources), rows, substituted, encoded, masks, error)
