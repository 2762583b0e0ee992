"""The four-chamber plane of a beating heart, as outlines in centimetres.

The origin is the middle of the mitral valve at rest. x runs from the septum to the lateral wall, and
y from the apex to the atria. One displacement field moves the outlines and the speckle alike.
"""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.floating]

GAP_SHARE = (0.10, 0.30)
LATERAL_LAG = (0.15, 0.30)  # of a beat, in dyssynchrony
LAG_SHARES = np.array([0.5, 0, 1])  # of the long axis, the septum and the lateral wall


def contraction(phase: Points) -> Points:
    """0 at the R wave and 1 at end systole; early filling, a pause, then the atrial kick."""
    knots = (0, 0.04, 0.14, 0.28, 0.38, 0.45, 0.62, 0.82, 0.95, 1)
    return np.interp(phase % 1, knots, (0, 0.02, 0.42, 0.9, 1, 0.93, 0.27, 0.17, 0.01, 0))


def valve_opening(phase: Points) -> Points:
    knots = (0, 0.44, 0.53, 0.62, 0.76, 0.88, 0.98)
    return np.interp(phase % 1, knots, (0, 0, 1, 0.85, 0.4, 0.8, 0))


def oval(x: float, y: float, width: float, height: float, squareness: float = 2) -> Points:
    """A superellipse about (x, y) with these half axes."""
    angle = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return np.sign(circle) * np.abs(circle) ** (2 / squareness) * (width, height) + (x, y)


def area(outline: Points) -> Points:
    x, y = outline[..., 0], outline[..., 1]
    return np.abs((x * np.roll(y, 1, -1) - y * np.roll(x, 1, -1)).sum(-1)) / 2


class Heart:
    def __init__(self, random: np.random.Generator, ef: float, asd: bool, dyssynchrony: bool):
        # Every draw is made whatever the diagnosis, so a diagnosis changes nothing but its sign.
        self.length = random.uniform(6.4, 8.2)
        self.septal_width, self.lateral_width = random.uniform(1.7, 2.7, 2)
        self.right_width = random.uniform(2.4, 3.4)
        self.wall = random.uniform(0.8, 1.15)
        self.atrial_length = random.uniform(3.8, 4.8)
        self.atrial_widths = random.uniform(1.6, 2.1, 2)
        self.atrial_wall = random.uniform(0.5, 0.7)
        share, place = random.uniform(*GAP_SHARE), random.uniform()
        start = 0.1 + place * (0.8 - share)
        self.gap = (start, start + share) if asd else None
        self.dyssynchrony, self.lag = dyssynchrony, random.uniform(*LATERAL_LAG)
        self.tone = random.uniform(-0.1, 0.1, 3)
        moment = contraction(random.uniform() - self.lag * LAG_SHARES)
        self.lopsidedness = moment - moment.mean()
        self.crux = -0.85 * self.septal_width - self.wall / 2
        self.strain = 0.0
        self._match_ejection_fraction(ef)

    def _match_ejection_fraction(self, ef: float) -> None:
        """Bisect on the strain, so that a late wall does not show as a lower EF."""
        low, high = 0.0, 0.8
        for _ in range(12):
            self.strain = (low + high) / 2
            volumes = self.volumes(np.linspace(0, 1, 50, endpoint=False))
            if 100 * (1 - volumes.min() / volumes.max()) < ef:
                low = self.strain
            else:
                high = self.strain

    def volumes(self, phases: Points) -> Points:
        """The left ventricle in mL, by the single-plane area-length rule."""
        cavity = self.move(self.left_ventricle(), phases)
        return 8 * area(cavity) ** 2 / (3 * np.pi * np.ptp(cavity[..., 1], axis=-1))

    # Motion

    def modes(self, points: Points) -> Points:
        """[3, ..., 2] displacements at unit strain: long axis, septal side, lateral wall."""
        x, y = points[..., 0], points[..., 1]
        descent = np.interp(y, (-self.length, 0, self.atrial_length + 1), (0, -0.45 * self.length, 0))
        taper = np.interp(y, (-1.8, 0, 0.8), (1, 0.35, 0))
        septal, lateral = (
            np.clip(reach, 0, edge) * np.exp(-np.maximum(reach - edge, 0) / 1.8) * taper
            for reach, edge in (
                (-x, self.septal_width * self._bullet(y)),
                (x, self.lateral_width * self._bullet(y)),
            )
        )
        right = np.clip(self.crux - x, 0, None) * np.exp(-(((self.crux - x) / 5) ** 2)) * taper
        modes = np.zeros((3, *points.shape))
        modes[0, ..., 1] = descent * np.exp(-(((x - self.crux) / 9) ** 4))
        modes[1, ..., 0] = septal + 0.7 * right
        modes[2, ..., 0] = -lateral
        return modes

    def weights(self, phases: Points) -> Points:
        """[T, 3]: how much of each mode is present."""
        beat = contraction(phases[:, None] - self.lag * LAG_SHARES)
        if not self.dyssynchrony:
            # The walls move together, but keep one moment's unevenness, so that a frame cannot tell.
            beat = beat.mean(axis=1, keepdims=True) + self.lopsidedness
        return self.tone + self.strain * beat

    def move(self, outline: Points, phases: Points) -> Points:
        return outline + np.tensordot(self.weights(phases), self.modes(outline), 1)

    # Outlines at rest

    def _bullet(self, y: Points) -> Points:
        """A ventricle's width at y, as a share of its widest."""
        along = np.clip(-y / self.length, 0, 1)
        return np.sqrt(1 - along**2.6) * (1 - 0.15 * np.exp(-along / 0.12))

    def left_ventricle(self, margin: float = 0) -> Points:
        y = -self.length * np.sin(np.linspace(0, np.pi / 2, 24))
        septal = np.stack([-(self.septal_width + margin) * self._bullet(y), y], axis=1)
        lateral = np.stack([(self.lateral_width + margin) * self._bullet(y), y], axis=1)
        return np.concatenate([septal, lateral[::-1]]) * (1, 1 + 0.7 * margin / self.length)

    def right_ventricle(self, margin: float = 0) -> Points:
        along = np.sin(np.linspace(0, np.pi / 2, 20))
        y = -along * (0.8 * self.length + margin)
        septal = -(self.septal_width + self.wall) * self._bullet(y)
        free = septal - (self.right_width + margin) * (1 - along**1.8) ** 0.8
        return np.concatenate([np.stack([septal + 0.3, y], 1), np.stack([free, y], 1)[::-1]])

    def atrium(self, side: int, margin: float = 0) -> Points:
        """`side` is 1 for the left atrium and -1 for the right."""
        width, height = self.atrial_widths[int(side > 0)], self.atrial_length / 2
        x = self.crux + side * (width + self.atrial_wall / 2)
        return oval(x, height - 0.05, width + margin, height + margin, squareness=2.9)

    def atrial_septum(self, start: float = 0, stop: float = 1, margin: float = 0) -> Points:
        """The strip between two shares of the septum's length."""
        y = self.atrial_length * np.linspace(start, stop, 6)
        half = self.atrial_wall / 2 + margin
        sides = [np.stack([np.full(6, self.crux + x), y], axis=1) for x in (-half, half)]
        return np.concatenate([sides[0], sides[1][::-1]])

    def aortic_root(self, margin: float = 0) -> Points:
        return oval(self.crux + self.atrial_wall / 2 + 1.25, 0.5, 0.9 + margin, 1.1 + margin)

    def leaflets(self, phases: Points) -> list[Points]:
        """Two mitral and two tricuspid leaflets, each [T, 6, 2] and already moved."""
        tricuspid = self.crux - self.wall / 2
        valves = (
            (-0.85 * self.septal_width, 0.85 * self.lateral_width),
            (tricuspid - self.right_width, tricuspid),
        )
        along = np.linspace(0, 1, 6)
        angle = (0.15 + 1.15 * valve_opening(phases - self.lag / 2))[:, None] * (0.6 + 0.4 * along)
        leaflets = []
        for ends in valves:
            for x, side in zip(ends, (1, -1), strict=True):
                reach = along * 0.5 * (ends[1] - ends[0])
                swing = np.stack([side * reach * np.cos(angle), -reach * np.sin(angle)], axis=-1)
                leaflets.append(self.move(np.array([[x, 0.0]]), phases) + swing)
        return leaflets
