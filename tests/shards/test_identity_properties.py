"""Seeded random sequences of shard, append, relabel and remove, checked against a plain model."""

import os
import random

import networkx
import pytest
from stored_data import assert_whole, read_rows, save_clip, save_table, use_fixed_key

import shards
from shards import UserError
from shards.manifest import SPLITS, revisions

pytestmark = pytest.mark.usefixtures("inline")

SEED_COUNT = int(os.environ.get("SEED_COUNT", 8))
STEP_COUNT = 9
PEOPLE = range(7)
SPELLINGS = ["{}", "00{}", "{}.0", "{:,}", " {} ", "'0{}"]


class History:
    """Runs random commands. Its graph holds the true values behind each accepted file's spellings."""

    def __init__(self, directory, seed):
        self.directory = directory
        self.out = use_fixed_key(directory / "data")
        self.random = random.Random(seed)
        self.graph = networkx.Graph()
        self.archives = []
        self.pixels = {}  # file -> seed
        self.people = {}  # file -> person
        self.splits = {}  # file -> the split in which it first appeared
        self.removed = set()

    def spell(self, number):
        return self.random.choice(SPELLINGS).format(number)

    def draw_id(self, person):
        """Each person has two record numbers."""
        return 1001 + person + self.random.choice([0, 0, 100])

    def append(self):
        archive = self.directory / f"archive{len(self.pixels)}"
        edges = []
        rows = []
        for _ in range(self.random.randint(2, 4)):
            name = f"clip{len(self.pixels)}"
            person = self.random.choice(PEOPLE)
            own_pixels = [self.pixels[file] for file in self.people if self.people[file] == person]
            is_copy = own_pixels and self.random.random() < 0.3
            self.pixels[name] = self.random.choice(own_pixels) if is_copy else len(self.pixels)
            self.people[name] = person
            tag = self.draw_id(person) if self.random.random() < 0.6 else None
            uid = f"1.2.826.{person}.{self.random.randrange(2)}" if self.random.random() < 0.3 else None
            save_clip(archive / name, self.pixels[name], tag and self.spell(tag), uid)
            table_id = self.draw_id(person) if self.random.random() < 0.5 else None
            split = self.random.choice(SPLITS) if self.random.random() < 0.1 else ""
            rows.append((name, self.spell(table_id) if table_id else "", split))
            edges += [(name, value) for value in (tag, uid, table_id, f"pixels {self.pixels[name]}") if value]
        # Varying the ratio keeps a missed link from being hidden by an equal hash.
        ratio = [self.random.random() for _ in SPLITS]
        table = save_table(archive.with_suffix(".csv"), "file,patient,split", rows)
        given_splits = {name: split for name, _, split in rows if split}
        if self.try_shard(edges, given_splits, archive, table, size=16, splits=ratio):
            self.archives.append(archive)

    def try_shard(self, edges, given_splits, archive, table=None, **options):
        """Run `shard`. It may refuse only if the model finds a contradiction too."""
        graph = networkx.compose(self.graph, networkx.Graph(edges))
        try:
            shards.shard(archive, self.out, table, **options)
        except UserError as error:
            if "removed patient:" not in str(error):  # an empty data set, and nothing to add
                people = networkx.connected_components(graph)
                assert any(self.is_contradictory(person, given_splits) for person in people), error
                return False
        self.graph = graph
        return True

    def is_contradictory(self, person, given_splits):
        stored_splits = {self.splits[file] for file in person & self.splits.keys()}
        splits = stored_splits | {given_splits[file] for file in person & given_splits.keys()}
        return len(splits) > 1 or bool(stored_splits and person & self.removed)

    def shard_again(self):
        self.try_shard([], {}, self.random.choice(self.archives))

    def rename_patient(self):
        """Relabel a stored file with another of its patient's IDs."""
        file = self.random.choice(sorted(self.random.choice(self.archives).iterdir()))
        table_id = self.draw_id(self.people[file.name])
        table = save_table(self.directory / "t.csv", "file,patient", [(file.name, self.spell(table_id))])
        self.try_shard([(file.name, table_id)], {}, file.parent, table)

    def label(self):
        rows = [(row["key"], self.random.choice("ab")) for row in read_rows(self.out).values()]
        if rows:
            shards.label(self.out, save_table(self.directory / "t.csv", "key,view", rows), "view")

    def remove(self):
        if ids := sorted(node for node in self.graph if isinstance(node, int)):
            patient_id = self.random.choice(ids)
            shards.remove(self.out, self.spell(patient_id))
            self.removed.add(patient_id)
            for file in networkx.node_connected_component(self.graph, patient_id):
                self.splits.pop(file, None)

    def run_step(self):
        commands = [self.append] * 4 + [self.shard_again, self.rename_patient, self.label, self.remove]
        command = self.random.choice(commands) if self.archives else self.append
        command()

    def check(self):
        assert_whole(self.out)
        history = [read_rows(self.out, revision) for revision in revisions(os.listdir(self.out))]  # noqa: PTH208
        for rows in history:
            for file, row in rows.items():
                assert self.splits.setdefault(file, row["split"]) == row["split"], "a clip changed split"
        for person in networkx.connected_components(self.graph):
            stored = [rows[file] for rows in history for file in person & rows.keys()]
            if person & self.removed:
                assert not stored, "a removed person is stored"
            else:
                assert len({row["split"] for row in stored}) == 1, "a person is in two splits"
                expected_pixels = {self.pixels[file] for file in person & self.pixels.keys()}
                assert {self.pixels[file] for file in person & history[-1].keys()} == expected_pixels


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_no_sequence_splits_or_moves_a_person(tmp_path, seed):
    history = History(tmp_path, seed)
    for _ in range(STEP_COUNT):
        history.run_step()
        if history.archives:
            history.check()
    assert history.archives
