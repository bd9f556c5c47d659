"""Gives each entry its split, and settles which of them can be used."""

import hashlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from medvlfm.console import say
from medvlfm.data.files import File
from medvlfm.data.images import DICOM_OPENING, extension, is_dicom, without_extension
from medvlfm.data.layouts.entries import Entry, split_of_folder
from medvlfm.errors import BadSample, UserError

MOST_CAPTION_CHARACTERS = 2**17
UNITS = ("patient", "study", "article")


def sort_into_splits(entries: list[Entry], holdout: float) -> dict[str, list[Entry]]:
    """In the source's order. A patient's ID is replaced by a number that says nothing about it."""
    usable = [entry for entry in entries if not entry.problem]
    if not any(entry.split for entry in usable):
        folders = [split_of_folder(e.image.folder) if isinstance(e.image, File) else None for e in usable]
        # A lone folder named train is the whole set, and a stray one named test means nothing.
        if len(set(folders) - {None}) > 1 or set(folders) in ({"valid"}, {"test"}):
            for entry, folder in zip(usable, folders, strict=True):
                entry.split = folder
    nameless = [entry for entry in usable if not entry.split]
    if 0 < len(nameless) < len(usable):
        raise UserError(f"The split of {nameless[0].origin} is unclear. Move it to train, valid or test.")
    _check_rows(usable)
    if nameless:
        _make_splits([entry for entry in usable if not entry.problem], holdout)
    else:
        _note_shared_groups(usable)
    numbers: dict[str, str] = {}
    splits: dict[str, list[Entry]] = {"train": [], "valid": [], "test": []}
    for entry in entries:
        if entry.patient:
            entry.patient = numbers.setdefault(entry.patient.casefold(), f"patient-{len(numbers) + 1}")
        splits.setdefault(entry.split or "train", []).append(entry)
    return splits


def _check_rows(entries: list[Entry]) -> None:
    secret = not any(entry.caption for entry in entries if entry.split == "test")
    first: dict[tuple[str | None, str], Entry] = {}
    for entry in entries:
        if secret and entry.split == "test":
            entry.caption = None
        if entry.caption == "":
            entry.problem = f"{entry.id} has an empty caption. Add one."
        elif len(entry.caption or "") > MOST_CAPTION_CHARACTERS:
            entry.problem = (
                f"{entry.id} has a caption of over {MOST_CAPTION_CHARACTERS:,} characters. Shorten it."
            )
        elif (entry.caption or "").encode(errors="replace").decode() != (entry.caption or ""):
            entry.problem = f"{entry.id} has half of a character in its caption. Correct it."
        elif (other := first.setdefault((entry.split, entry.id), entry)) is not entry:
            if other.image is entry.image or not isinstance(entry.image, File):
                entry.problem = (
                    f"{entry.id} already has a caption on {other.origin.rpartition(', ')[2]}. Keep one row."
                )
            else:
                entry.problem = (
                    f"{other.image} and {entry.image} would both get the ID {entry.id}. Change one."
                )


def _make_splits(entries: list[Entry], holdout: float) -> None:
    """Whole groups are dealt in an order that their names fix, so the rows' order does not matter."""
    if not holdout:
        for entry in entries:
            entry.split = "train"
        return
    _read_patients(entries)
    groups = _groups(entries)
    waiting = sorted(groups, key=lambda name: hashlib.sha256(name.encode(errors="replace")).digest())
    wanted, sizes = holdout * len(entries), Counter[str]()
    largest = max(waiting, key=lambda name: len(groups[name]), default=None)
    for name in waiting:
        # A group goes where it brings the size closer to the wanted one. Training always gets the largest.
        short = (s for s in ("valid", "test") if sizes[s] + len(groups[name]) / 2 <= wanted or not sizes[s])
        split = next(short, "train") if name != largest else "train"
        sizes[split] += len(groups[name])
        for entry in groups[name]:
            entry.split = split
    units = [unit for unit in UNITS if any(getattr(entry, unit) for entry in entries)]
    kept = f"The images of one {' or '.join(units)} stay together, in {len(groups):,} groups."
    apart = "No column names a patient or article, so one patient's images may lie in two."
    if entries:
        say(f"The source has no splits, so they are drawn at random. {kept if units else apart}")


def _read_patients(entries: list[Entry]) -> None:
    """From DICOM headers, unless a column gives them. A column with gaps cannot keep patients apart."""
    if not any(entry.patient for entry in entries):
        with ThreadPoolExecutor() as pool:
            scans = list(filter(_may_be_dicom, entries))
            patients = list(pool.map(_patient_in_header, scans))
        # Some anonymisers give everybody the same ID.
        for entry, patient in zip(scans, patients, strict=True) if len(set(patients) - {None}) > 1 else ():
            entry.patient = patient
    elif blank := [entry for entry in entries if not entry.patient]:
        raise UserError(
            f"{blank[0].origin} names no patient, like {len(blank) - 1:,} more, so the splits could share "
            "patients. Fill in each row, with any name of its own for an unknown patient."
        )


def _groups(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Rows that a file, patient, study or article links, under the least of those names."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.get(name, name)) != name:
            parents[name], name = parents.get(parent, parent), parent
        return name

    def own_name(entry: Entry) -> str:
        return f"~{without_extension(entry.image.name) if isinstance(entry.image, File) else entry.id}"

    for entry in entries:
        names = (f"{unit} {value.casefold()}" for unit in UNITS if (value := getattr(entry, unit)))
        least, *others = sorted({root(name) for name in (own_name(entry), *names)})
        parents |= dict.fromkeys(others, least)
    groups = defaultdict(list)
    for entry in entries:
        groups[root(own_name(entry))].append(entry)
    return groups


def _may_be_dicom(entry: Entry) -> bool:
    return isinstance(entry.image, File) and extension(entry.image.name) not in (".jpg", ".jpeg", ".png")


def _patient_in_header(entry: Entry) -> str | None:
    assert isinstance(entry.image, File)
    with suppress(BadSample), entry.image.open() as stream:
        if is_dicom(stream.read(DICOM_OPENING)):
            from medvlfm.data.dicom import patient_of

            stream.seek(0)
            return patient_of(stream)
    return None


def _note_shared_groups(entries: list[Entry]) -> None:
    places = defaultdict(set)
    for entry in entries:
        if entry.patient:
            places[entry.patient.casefold()].add(entry.split)
    if shared := sum(len(splits) > 1 for splits in places.values()):
        say(f"Patients with images in two splits: {shared:,}. Scores on those will be too high.")
