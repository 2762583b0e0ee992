"""Who is scanned: labels and a made-up identity, as a pure function of (seed, number)."""

from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from shards.phantom.heart import Heart

VIEWS = ("a4c", "a5c", "subcostal")
SYLLABLES = ("KA", "LO", "MIR", "TEN", "VU", "SOR", "BEL", "DRA", "NIX", "OTH", "QUE", "ZAN")


@dataclass(frozen=True)
class Patient:
    seed: int
    number: int
    name: str
    identifier: str
    born: date
    examined: date
    ef: float
    asd: bool
    dyssynchrony: bool
    heart: Heart
    views: tuple[str, ...]
    """In the order in which they were recorded."""


def draw_patient(seed: int, number: int) -> Patient:
    random = np.random.default_rng([seed, 0, number])
    # Each four patients hold the four pairs of diagnoses, so even a tiny archive has every class.
    diagnoses = np.random.default_rng([seed, 1, number // 4]).permutation(4)[number % 4]
    asd, dyssynchrony = bool(diagnoses & 1), bool(diagnoses & 2)
    ef = round(random.uniform(30, 75), 1)
    examined = date(2020, 1, 1) + timedelta(days=int(random.integers(1500)))
    return Patient(
        seed=seed,
        number=number,
        name="^".join("".join(random.choice(SYLLABLES, length)) for length in (3, 2)),
        identifier=f"SYN{random.integers(10**4):04d}{number:05d}",
        born=examined - timedelta(days=int(random.integers(18 * 365, 85 * 365))),
        examined=examined,
        ef=ef,
        asd=asd,
        dyssynchrony=dyssynchrony,
        heart=Heart(random, ef=ef, asd=asd, dyssynchrony=dyssynchrony),
        views=tuple(VIEWS[i] for i in random.permutation(len(VIEWS))),
    )
