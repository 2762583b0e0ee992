"""What `predict` reads: the clips of a data set, or loose files. A model sees the two alike."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from echo_pretrain.downstream.features import Features, clip_poolings, joined, shown
from echo_pretrain.downstream.models import Model, Predictor, Segmenter, Stored
from echo_pretrain.downstream.out_folder import describe_revision
from echo_pretrain.downstream.sampling import frames_read
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.geometry import Placement
from shards.glance import Glance, Reading
from shards.location import Location
from shards.loose import LooseClip, LooseFiles
from shards.manifest import UNFINISHED, revisions
from shards.preparation import Pick
from shards.progress import ProgressBar
from shards.sources.clip import Rejected

CLIPS_AT_ONCE = 2048
FILES_AT_ONCE = 16  # that are encoded while the workers prepare the next
A_STILL = Rejected("a still", "this model needs a cine")


class Encoded(NamedTuple):
    """Clips, or their frames, with the name and the study of each. A study is never cut in two."""

    features: Features
    names: np.ndarray
    studies: np.ndarray


class StoredClips:
    column = "key"

    def __init__(self, data: str, where: str | None) -> None:
        self._dataset = dataset = Dataset(data)
        self.revision_fields = describe_revision(dataset)
        self._rows = dataset.select(where)
        if not len(self._rows):
            raise UserError(f"No clip of {dataset.folder} passes `{where}`. Loosen it.")
        self._keys, self._studies, self._lengths = (
            dataset.column(name).take(self._rows).to_numpy() for name in ("key", "study", "frames")
        )
        self.failures: dict[str, Rejected] = {}

    def features(self, model: Predictor, precision: str) -> Iterator[Encoded]:
        usable, extract = self._lengths > model.moving, model.extractor(precision)
        self.failures = dict.fromkeys(self._keys[~usable], A_STILL)
        rows = self._rows[usable]
        if model.level == "study":
            study_of = np.unique(self._studies[usable], return_inverse=True)[1]
            part_of = (np.bincount(study_of).cumsum() // CLIPS_AT_ONCE)[study_of]
        else:
            part_of = np.arange(len(rows)) // CLIPS_AT_ONCE
        for number in np.unique(part_of):
            features = extract.by_clip(self._dataset, rows[part_of == number], clip_poolings(model.poolings))
            places = self._rows.searchsorted(features.rows)
            yield Encoded(features, self._keys[places], self._studies[places])

    def masks(self, model: Segmenter, precision: str) -> Iterator[tuple[str, np.ndarray]]:
        """Every frame's, in the source's own pixels."""
        clips = zip(self._rows.tolist(), self._lengths, strict=True)
        frames = ((row, frame, place) for place, (row, length) in enumerate(clips) for frame in range(length))
        found = shown(model.probabilities(self._dataset, frames, precision), int(self._lengths.sum()))
        geometry = self._dataset.index.read(list(Placement.__dataclass_fields__)).take(self._rows)
        for place, clip in groupby(found, lambda frame: frame[2]):
            restore = Placement(**geometry.slice(place, 1).to_pylist()[0]).restore
            yield self._keys[place], np.stack([restore(model.values[each.argmax(0)]) for *_, each in clip])


class FileClips:
    column = "file"

    def __init__(self, sources: Sequence[str], stored: Stored, out: Location) -> None:
        self._files, self._stored = LooseFiles(sources, out), stored
        self.failures = self._files.failures
        self.revision_fields: Tree = {}

    def features(self, model: Predictor, precision: str) -> Iterator[Encoded]:
        extract, poolings = model.extractor(precision), clip_poolings(model.poolings)
        numbers: dict[tuple[str, str], int] = {}
        names, studies = [], []

        def usable() -> Iterator[tuple[int, Glance]]:
            for clip in self._read(model, partial(frames_read, model.encoder.inputs, model.windowed)):
                if clip.glance.length > model.moving:
                    names.append(clip.name)
                    studies.append(numbers.setdefault(clip.study, len(numbers)))
                    yield len(names) - 1, clip.glance
                else:
                    self.failures[clip.name] = A_STILL

        clips = usable()
        batches = iter(lambda: dict(islice(clips, FILES_AT_ONCE)), {})
        encoded = (extract.by_decoded_clip(batch, poolings) for batch in batches)
        # A study's files can be anywhere among the others.
        count = None if model.level == "study" else CLIPS_AT_ONCE // FILES_AT_ONCE
        while part := list(islice(encoded, count)):
            features = joined(part)
            described = (
                np.array([known[row] for row in features.rows], object) for known in (names, studies)
            )
            yield Encoded(features, *described)

    def masks(self, model: Segmenter, precision: str) -> Iterator[tuple[str, np.ndarray]]:
        for name, _, glance in self._read(model):
            masks = model.masks(glance.clip.frames, precision)
            yield name, np.stack(list(map(glance.clip.placement.restore, masks)))

    def _read(self, model: Model, pick: Pick | None = None) -> Iterator[LooseClip]:
        with ProgressBar() as bar:
            yield from self._files.read(Reading(*self._stored, model.encoder.inputs.channels == 1, pick), bar)


def open_clips(
    inputs: Sequence[str], where: str | None, stored: Stored, out: Location
) -> StoredClips | FileClips:
    listings = (Location(name).sizes() for name in inputs)
    if not any(revisions(names) or UNFINISHED in names for names in listings):
        if where:
            raise UserError("--where filters a data set. Of files, give just those that you want.")
        return FileClips(inputs, stored, out)
    if len(inputs) > 1:
        raise UserError("Give one data set, or any number of files and folders of files.")
    return StoredClips(inputs[0], where)
