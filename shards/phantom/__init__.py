"""A synthetic echo archive with known labels, so that everything can be tried without a download.

patient (labels, identity) -> heart (shape, motion) -> scan (pose, pixels) -> dicom -> archive
"""

from shards.phantom.archive import write_archive
from shards.phantom.patient import VIEWS, Patient, draw_patient
from shards.phantom.scan import Scan

__all__ = ["VIEWS", "Patient", "Scan", "draw_patient", "write_archive"]
