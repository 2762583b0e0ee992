"""`python -m benchmarks.defect_share RUN`: how much of a CardiacNet's difference map lies on the defect.

The patients are synthetic, and numbered past those of any phantom archive, so no run has seen them.
"""

import sys
from collections.abc import Iterator
from itertools import count, islice
from tempfile import NamedTemporaryFile

import numpy as np
import torch

from echo_pretrain.data.augment import centre_crop, resize
from echo_pretrain.downstream.redrawing import Redrawer, difference_map
from echo_pretrain.engine.hardware import default_device
from echo_pretrain.engine.run_record import load_method
from shards import prepare
from shards.phantom import VIEWS, Scan, draw_patient
from shards.phantom.archive import MAX_PATIENTS
from shards.phantom.dicom import to_dicom

PATIENTS = 15
MARGIN_CM = 0.5


def shares(redraw: Redrawer) -> Iterator[tuple[float, ...]]:
    """For each clip: the defect's share of the map and of the sector, its peak's hits, and the error."""
    inputs = redraw.method.inputs
    patients = (draw_patient(0, number) for number in count(MAX_PATIENTS))
    for patient in islice((patient for patient in patients if patient.asd), PATIENTS):
        for scan in (Scan(patient, view) for view in VIEWS):
            with NamedTemporaryFile(suffix=".dcm") as file:
                to_dicom(scan, 1).save_as(file.name, enforce_file_format=True)
                clip = prepare(file.name)
            place = clip.placement
            stored = np.stack(
                [place.fit(255 * mask[place.crop], labels=True) for mask in scan.defect(MARGIN_CM)]
            )
            defect = centre_crop(resize(torch.from_numpy(stored)[None, ..., None], inputs), inputs.size)[0, 0]
            original, normal = redraw(clip)
            difference, sector = difference_map(original, normal), original.amax((0, 1)) > 0.02
            yield (
                float((difference * defect).sum() / difference.sum()),
                float(defect.mean(0).sum() / sector.sum()),
                float(defect.flatten(1).gather(1, difference.flatten(1).argmax(1, keepdim=True)).mean()),
                float((normal - original).abs().mean()),
            )


if __name__ == "__main__":
    redrawer = Redrawer(load_method(sys.argv[1])[0], default_device())  # type: ignore[arg-type]
    on_defect, area, peak, error = np.mean(list(shares(redrawer)), axis=0)
    print(
        f"{on_defect:.1%} of the map is within {MARGIN_CM} cm of the gap, which is {area:.1%} of the sector."
    )
    print(f"The map's peak is there in {peak:.0%} of frames. The mean absolute difference is {error:.4f}.")
