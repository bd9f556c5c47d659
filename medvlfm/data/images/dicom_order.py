"""Reads where and when each DICOM frame was taken, and sorts a series by that."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from medvlfm.data.images.dicom import (
    explaining_dicom,
    frame_count,
    functional_groups,
    read_dataset,
    without_image,
)
from medvlfm.data.images.limits import MAX_FRAMES
from medvlfm.errors import BadSample

# Radiographs and photographs. The files of such a series are views, each with an exposure of its own.
_VIEW_MODALITIES = ("CR", "DX", "MG", "IO", "PX", "RG", "XC")
LATERAL_VIEWS = {"ll", "rl", "lat", "lateral"}
_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
)
# What sorts the frames at one position, or without one. Each is the first of its fields that a frame has.
_COUNTERS = (
    ("InStackPositionNumber",),
    ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    ("NominalCardiacTriggerDelayTime", "TriggerTime"),
    ("InstanceNumber",),
)
# The cosine of about 2.5 degrees.
_PARALLEL = 0.999


class _Place(NamedTuple):
    normal: np.ndarray | None
    position: np.ndarray | None
    # The counters, and then the times. None for one that is missing.
    keys: tuple[float | str | None, ...]


class Header(NamedTuple):
    """It holds identifiers, which must reach no message or file."""

    # With the patient's ID, since some anonymisers give all studies one UID. None without a UID.
    study: tuple[str, str] | None
    # None for a view, which stands alone.
    series: str | None
    # Sorts a study's files: frontal views first, then as they were taken.
    rank: tuple[bool, float, float]
    frames: list[_Place]


def read_header(file: BinaryIO, origin: str) -> Header:
    with explaining_dicom(origin):
        dataset = read_dataset(file, origin, stop_before_pixels=True)
        if "Rows" not in dataset:
            raise without_image(origin)
        if not 0 < (count := frame_count(dataset)) <= MAX_FRAMES:
            raise BadSample(f"{origin} does not have 1 to {MAX_FRAMES:,} frames. Export a part of it.")
        patient, study, series, modality, view = (
            (_field([dataset], _text, name) or "")
            for name in ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "Modality", "ViewPosition")
        )
        series_number, instance = (
            _field([dataset], _number, n) or 0 for n in ("SeriesNumber", "InstanceNumber")
        )
        return Header(
            study=(patient, study) if study else None,
            series=series if series and modality.upper() not in _VIEW_MODALITIES else None,
            rank=(view.lower() in LATERAL_VIEWS, series_number, instance),
            frames=[_place([dataset, *functional_groups(dataset, at, _GROUPS)]) for at in range(count)],
        )


def frames_in_order(series: Sequence[Header]) -> list[tuple[int, int]]:
    """Each as its file's place in `series` and its own in that file. Ties keep the order given."""
    frames = [(file, frame) for file, header in enumerate(series) for frame in range(len(header.frames))]
    places = [series[file].frames[frame] for file, frame in frames]
    columns = [_depths(places), *zip(*(place.keys for place in places), strict=True)]
    complete = [column for column in columns if None not in column]
    return [row[-1] for row in sorted(zip(*complete, frames, strict=True))]


def _depths(places: Sequence[_Place]) -> Sequence[float | None]:
    """Along the slices' normal, if they have one in common."""
    first, depths = places[0].normal, []
    for normal, position, _ in places:
        if first is None or normal is None or position is None or abs(normal @ first) < _PARALLEL:
            return [None]
        depths.append(round(float(position @ first), 2))
    return depths


def _place(sources: list[Dataset]) -> _Place:
    normal = _field(sources, _normal, "ImageOrientationPatient")
    position = _field(sources, lambda value: _vector(value, 3), "ImagePositionPatient")
    keys: list[float | str | None] = [_field(sources, _number, *names) for names in _COUNTERS]
    keys.append(_field(sources, _text, "FrameAcquisitionDateTime", "AcquisitionDateTime"))
    for event in ("Acquisition", "Content"):
        date, time = (_field(sources, _text, event + part) for part in ("Date", "Time"))
        keys.append(time and f"{date}{time}")
    return _Place(normal, position, tuple(keys))


def _field[T](sources: list[Dataset], parse: Callable[[Any], T], *names: str) -> T | None:
    """From the last source that has it. A malformed field counts as missing: the pixels may be sound."""
    for name in names:
        for source in reversed(sources):
            with suppress(ValueError, TypeError, OverflowError):
                if (value := source.get(name)) not in (None, ""):
                    return parse(value)
    return None


def _vector(value: Any, length: int) -> np.ndarray:
    return np.asarray_chkfinite(value, float).reshape(length)


def _normal(orientation: Any) -> np.ndarray:
    return np.cross(*_vector(orientation, 6).reshape(2, 3))


def _number(value: Any) -> float:
    return _vector(value, 1).item()


def _text(value: Any) -> str:
    return str(value).strip()
