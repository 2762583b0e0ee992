"""One clip of one heart: where the probe is, and the pixels and masks that it gives.

Tissue is painted along the beams (depth x angle), blurred, speckled, compressed and then
scan-converted, so that speckle and blur widen with depth as they do in a scanner.
"""

from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from shards.phantom.heart import Points, oval
from shards.phantom.patient import VIEWS, Patient

Image = NDArray[np.uint8]

HEIGHT, WIDTH = 300, 400
APEX = np.array([WIDTH // 2, 28])
RADIUS = 244
SAMPLES, BEAMS = 224, 144
UNLABELLED = 255
VENTRICLE, MYOCARDIUM, ATRIUM = 1, 2, 3

TILT = {"a4c": (-25, 25), "a5c": (-25, 25), "subcostal": (35, 85)}  # degrees from apex-up
BLOOD, MUSCLE, SEPTUM, VALVE, PERICARDIUM = 3, 85, 150, 170, 190  # echo amplitudes
SUBPIXEL_BITS = 4


class Scan:
    def __init__(self, patient: Patient, view: str):
        self.patient, self.view, self.heart = patient, view, patient.heart
        self._stream = [patient.seed, 2, patient.number, VIEWS.index(view)]
        random = np.random.default_rng(self._stream)
        self.fps = float(random.integers(30, 46))
        self.heart_rate = float(random.integers(60, 101))
        seconds = np.arange(random.integers(48, 73)) / self.fps
        self.phases = random.uniform() + seconds * self.heart_rate / 60
        self.brightness = random.uniform(45, 85)
        self.half_angle = np.radians(random.uniform(37, 45))
        self._place_heart(random)

    def _place_heart(self, random: np.random.Generator) -> None:
        """Turn and shift the heart, then go just deep enough to keep its chambers in the sector."""
        heart = self.heart
        tilt = np.radians(random.uniform(*TILT[self.view]))
        self.rotation = np.array([[np.cos(tilt), np.sin(tilt)], [-np.sin(tilt), np.cos(tilt)]])
        chambers = [heart.left_ventricle(0.3), heart.atrium(1), heart.atrium(-1)]
        outline = heart.move(np.concatenate(chambers), self.phases[::4]).reshape(-1, 2) @ self.rotation
        outline += (x := random.uniform(-1, 1) - outline[:, 0].mean(), 0)
        y = (np.abs(outline[:, 0]) / np.tan(self.half_angle) - outline[:, 1]).max()
        self.origin = np.array([x, y + random.uniform(0.2, 1.5)])
        self.depth = np.hypot(*(outline + np.array([0, self.origin[1]])).T).max() * random.uniform(1.06, 1.3)

    @property
    def cm_per_pixel(self) -> float:
        return float(self.depth / RADIUS)

    # Coordinates

    def _to_pixels(self, points: Points) -> Points:
        return (points @ self.rotation + self.origin) / self.cm_per_pixel + APEX

    def _polar(self, x: Points, y: Points) -> tuple[Points, Points]:
        """Centimetres from the probe -> (beam, sample)."""
        beam = (np.arctan2(x, y) / self.half_angle + 1) / 2 * (BEAMS - 1)
        return beam, np.hypot(x, y) / self.depth * (SAMPLES - 1)

    def _to_beams(self, points: Points) -> Points:
        placed = points @ self.rotation + self.origin
        return np.stack(self._polar(placed[..., 0], np.maximum(placed[..., 1], 0.01)), axis=-1)

    # Pixels

    def frames(self) -> Image:
        """[T, HEIGHT, WIDTH] B-mode frames, black outside the sector."""
        random = np.random.default_rng([*self._stream, 1])
        echoes = self._echoes(random)
        y, x = np.mgrid[:HEIGHT, :WIDTH]
        polar = self._polar((x - APEX[0]) * self.cm_per_pixel, (y - APEX[1]) * self.cm_per_pixel)
        beam, sample = (axis.astype(np.float32) for axis in polar)
        maps = cv2.convertMaps(beam, sample, cv2.CV_16SC2)
        # Automatic gain: the mean brightness is drawn, so that it says nothing about the heart.
        by_area = np.average(echoes.mean(axis=(0, 2)), weights=np.arange(SAMPLES))
        gain = float(self.brightness / by_area)
        return np.stack(
            [cv2.remap(cv2.convertScaleAbs(e, alpha=gain), *maps, cv2.INTER_LINEAR) for e in echoes]
        )

    def _echoes(self, random: np.random.Generator) -> NDArray[np.float32]:
        """[T, SAMPLES, BEAMS] compressed echo strength."""
        speckle = _speckle(random, SAMPLES)
        noise = _speckle(random, 4 * SAMPLES) * random.uniform(2, 5)
        fading = np.linspace(1, random.uniform(0.6, 1.1), SAMPLES, dtype=np.float32)[:, None]
        shading = fading * _clouds(random, 6, 0.2)
        rest, modes = self._speckle_motion()
        weights = self.heart.weights(self.phases).astype(np.float32)
        echoes = np.empty((len(weights), SAMPLES, BEAMS), np.float32)
        for t, tissue in enumerate(self._tissue(random)):
            x, y = rest - (weights[t] @ modes).reshape(rest.shape)
            moved = cv2.remap(speckle, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
            blurred = cv2.GaussianBlur(tissue.astype(np.float32), (7, 5), 1.3, sigmaY=1.0)
            start = random.integers(3 * SAMPLES)
            echoes[t] = np.sqrt(blurred * shading * moved + noise[start : start + SAMPLES]) - 1.3
        return np.maximum(echoes, 0, out=echoes)

    def _speckle_motion(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each sample's [2, SAMPLES, BEAMS] place, and how each of the heart's modes shifts it."""
        angle = np.linspace(-self.half_angle, self.half_angle, BEAMS)
        radius = np.linspace(0.1, self.depth, SAMPLES)[:, None, None]
        points = (radius * np.stack([np.sin(angle), np.cos(angle)], -1) - self.origin) @ self.rotation.T
        rest = self._to_beams(points)
        modes = (self._to_beams(points + 0.1 * self.heart.modes(points)) - rest) / 0.1
        return (
            np.moveaxis(rest, -1, 0).astype(np.float32, order="C"),
            np.moveaxis(modes, -1, 1).reshape(3, -1).astype(np.float32),
        )

    def _tissue(self, random: np.random.Generator) -> Image:
        """[T, SAMPLES, BEAMS] echo amplitude."""
        chest = 30 * _clouds(random, 12, 0.6)
        chest += 70 * np.exp(-np.arange(SAMPLES) / random.uniform(8, 25))[:, None] * _clouds(random, 30, 0.5)
        tissue = np.repeat(chest.clip(0, 255).astype(np.uint8)[None], len(self.phases), axis=0)
        for outline, amplitude in self._layers():
            moved = _fixed(self._to_beams(self.heart.move(outline, self.phases)))
            for frame, polygon in zip(tissue, moved, strict=True):
                cv2.fillPoly(frame, [polygon], amplitude, shift=SUBPIXEL_BITS)
        leaflets = _fixed(self._to_beams(np.stack(self.heart.leaflets(self.phases), axis=1)))
        for frame, lines in zip(tissue, leaflets, strict=True):
            cv2.polylines(frame, list(lines), False, VALVE, 2, shift=SUBPIXEL_BITS)
        return tissue

    def _layers(self) -> list[tuple[Points, int]]:
        """Outlines and their amplitudes, from back to front."""
        heart = self.heart

        def walls(extra: float) -> list[Points]:
            atria = [heart.atrium(side, 0.3 + extra) for side in (1, -1)]
            return [heart.left_ventricle(heart.wall + extra), heart.right_ventricle(0.5 + extra), *atria]

        layers = [(outline, PERICARDIUM) for outline in walls(0.25)]
        layers += [(outline, MUSCLE) for outline in walls(0)]
        layers += [(heart.right_ventricle(), BLOOD), (heart.left_ventricle(heart.wall), MUSCLE)]
        layers += [(heart.atrial_septum(margin=0.4), SEPTUM), (heart.left_ventricle(), BLOOD)]
        layers += [(heart.atrium(side), BLOOD) for side in (1, -1)]
        if self.view == "a5c":
            layers += [(heart.aortic_root(0.28), VALVE), (heart.aortic_root(), BLOOD)]
            layers += [(heart.left_ventricle(), BLOOD)]
        if self.view == "subcostal":
            liver = oval(heart.crux - heart.right_width - 4.3, -3, 2.7, 6.5)
            layers.insert(0, (liver, 55))
        if heart.gap:
            layers.append((heart.atrial_septum(*heart.gap, margin=0.45), BLOOD))
        return layers

    # Ground truth

    @cached_property
    def labelled_frames(self) -> tuple[int, int]:
        """End diastole and end systole."""
        volumes = self.heart.volumes(self.phases)
        return int(volumes.argmax()), int(volumes.argmin())

    def masks(self) -> Image:
        """[T, HEIGHT, WIDTH] labels at end diastole and end systole, UNLABELLED elsewhere."""
        heart = self.heart
        layers = [(heart.atrium(1), ATRIUM)]
        if self.view == "a5c":
            layers.append((heart.aortic_root(0.28), 0))
        layers += [(heart.left_ventricle(heart.wall), MYOCARDIUM), (heart.left_ventricle(), VENTRICLE)]
        masks = np.full((len(self.phases), HEIGHT, WIDTH), UNLABELLED, np.uint8)
        labelled = list(self.labelled_frames)
        masks[labelled] = self._paint(layers, self.phases[labelled])
        return masks

    def defect(self, margin_cm: float = 0) -> Image:
        """[T, HEIGHT, WIDTH]: 1 within `margin_cm` of the gap in the atrial septum, if there is one."""
        layers = []
        if gap := self.heart.gap:
            share = margin_cm / self.heart.atrial_length
            layers = [(self.heart.atrial_septum(gap[0] - share, gap[1] + share, margin_cm), 1)]
        return self._paint(layers, self.phases)

    def _paint(self, layers: list[tuple[Points, int]], phases: Points) -> Image:
        images = np.zeros((len(phases), HEIGHT, WIDTH), np.uint8)
        for outline, label in layers:
            moved = _fixed(self._to_pixels(self.heart.move(outline, phases)))
            for image, polygon in zip(images, moved, strict=True):
                cv2.fillPoly(image, [polygon], label, shift=SUBPIXEL_BITS)
        return images


def _fixed(points: Points) -> NDArray[np.int32]:
    return np.round(points * 2**SUBPIXEL_BITS).astype(np.int32, order="C")


def _speckle(random: np.random.Generator, samples: int) -> NDArray[np.float32]:
    """The envelope of random scatterers under the beam's blur: Rayleigh, with a mean of one."""
    scatterers = random.standard_normal((samples, BEAMS, 2), np.float32)
    envelope = np.linalg.norm(cv2.GaussianBlur(scatterers, (0, 0), 1.0, sigmaY=0.7), axis=-1)
    return envelope / envelope.mean()


def _clouds(random: np.random.Generator, cells: int, spread: float) -> NDArray[np.float32]:
    """A smooth positive field near one."""
    coarse = random.standard_normal((cells, cells), np.float32)
    return np.exp(spread * cv2.resize(coarse, (BEAMS, SAMPLES), interpolation=cv2.INTER_CUBIC))
