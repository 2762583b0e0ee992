"""The loader as the loop sees it: timed, and never failing in the middle of a step."""

import time
from collections.abc import Generator
from dataclasses import replace
from itertools import chain

from echo_pretrain.data.batch import Batch
from shards.errors import UserError


class Feed:
    def __init__(self, batches: Generator[Batch, None, None]) -> None:
        """Waits for the first batch, so that unreadable data is found before anything is written."""
        self.close = batches.close
        self._last = next(batches)
        self._batches = chain([self._last], batches)
        self.failure: UserError | None = None
        self._waited, self._damaged = 0.0, 0

    def next(self) -> Batch:
        start = time.perf_counter()
        try:
            self._last = self._last if self.failure else next(self._batches)
        except UserError as error:
            # The other ranks are waiting for this one's gradients. Go through the step, then discard it.
            self.failure, self._last = error, replace(self._last, damaged=0)
        self._waited += time.perf_counter() - start
        self._damaged += self._last.damaged
        return self._last

    def take_counts(self) -> tuple[float, int]:
        """Seconds waited and samples replaced, since the last call."""
        counts, self._waited, self._damaged = (self._waited, self._damaged), 0.0, 0
        return counts
