"""A folder of images with a table of labels and none of captions, such as CheXpert's train.csv."""

from collections.abc import Iterator

from medvlfm.data.files import File
from medvlfm.data.labels import MANUAL_SUFFIX
from medvlfm.data.split_names import split_of_path
from medvlfm.data.tables.read import NoHeader
from medvlfm.ingest.entries import DataSource, Entry
from medvlfm.ingest.layouts import sidecars, table
from medvlfm.ingest.layouts.chexpert_plus import with_study_of_path
from medvlfm.ingest.layouts.matching import ImageMatcher
from medvlfm.ingest.layouts.rocov2 import annotate, cells_by_id


def read(source: DataSource) -> list[Entry] | None:
    files = table.candidates(source)
    captioned, errors = table.caption_headers(source, files)
    if "Caption" in source.chosen or captioned or not all(isinstance(e, NoHeader) for e in errors.values()):
        return None
    labelled, others = table.caption_headers(source, files, "CUIs")
    by_stem = {file.name.rpartition(".")[0]: file for file in labelled}
    manual = [by_stem[stem + MANUAL_SUFFIX] for stem in by_stem if stem + MANUAL_SUFFIX in by_stem]
    if not labelled or sidecars.read(source) is not None:
        return None
    # A table whose captions go by an unknown name must not pass for one of labels alone.
    source.notes.append("There is no column of captions, so these shards are for concept detection only.")
    secret = [file for file in others if split_of_path(file.name) == "test"]
    entries = table.entries_of(source, [file for file in labelled if file not in manual], _entries, secret)
    cells = {name: cell for file in manual for name, cell in cells_by_id(source, file, "CUIs").items()}
    return [annotate(entry, {}, cells, {}) for entry in entries]


def _entries(source: DataSource, file: File, matcher: ImageMatcher, split: str | None) -> Iterator[Entry]:
    for entry in table.row_entries(source, file, matcher, split, captioned=False):
        yield with_study_of_path(entry, source)
