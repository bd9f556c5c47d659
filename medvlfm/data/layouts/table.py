"""Any folder of images with a table of captions, or with one table for each split."""

import re
from collections.abc import Iterator

from medvlfm.data.files import File
from medvlfm.data.grids import TABLE_EXTENSIONS
from medvlfm.data.images import extension, without_extension
from medvlfm.data.layouts import sidecars
from medvlfm.data.layouts.entries import Entry, Source, concepts_in, split_in, usual_split
from medvlfm.data.layouts.matching import Matcher, orphans
from medvlfm.data.tables import NoHeader, read_rows
from medvlfm.errors import UserError, some_of

OPTIONAL = ("File", "CUIs", "Split", "Patient", "PMCID")


def read(source: Source) -> list[Entry] | None:
    named = len(source.documents) == 1 and source.path.is_file()
    tables, doubts = [], []
    for file in source.documents:
        if named or extension(file.name) in TABLE_EXTENSIONS:
            try:
                next(read_rows(source.tree.on_disk(file), "Caption", chosen=source.chosen), None)
                tables.append(file)
            except UserError as error:
                doubts.append(error)
    # A folder may hold other tables too, but one that cannot be read may be the one that matters.
    unread = [doubt for doubt in doubts if not isinstance(doubt, NoHeader)]
    if unread or (doubts and not tables and sidecars.read(source) is None and source.images):
        raise UserError(
            f"{(unread or doubts)[0]} Or name the table as SOURCE, and columns with --column caption=NAME."
        )
    if not tables:
        return None
    splits = [split_in(table.name) if len(tables) > 1 else None for table in tables]
    if len(tables) > 1 and (None in splits or len(set(splits)) < len(splits)):
        raise UserError(
            f"{source.path} holds several caption tables: {some_of(map(str, tables))}. Give one as SOURCE."
        )
    matcher = Matcher(source.images)
    entries = [
        entry
        for table, split in zip(tables, splits, strict=True)
        for entry in row_entries(source, table, matcher, split)
    ]
    return [*entries, *orphans(matcher, "the image has no row in the table. Add one.")]


def row_entries(source: Source, table: File, matcher: Matcher, split: str | None) -> Iterator[Entry]:
    for row in read_rows(source.tree.on_disk(table), "Caption", OPTIONAL, source.chosen):
        entry = Entry(
            without_extension(row.id.replace("\\", "/")), f"{table}, line {row.line}", split, row.value
        )
        entry.concepts, entry.problem = concepts_in(row.more.get("CUIs", "")), row.problem
        entry.article, entry.patient = row.more.get("PMCID") or None, row.more.get("Patient") or None
        if split is None and (typed := row.more.get("Split")) is not None:
            entry.split = usual_split(typed) or re.sub(r"\W+", "_", typed.lower())[:50].strip("_") or None
            if entry.split is None:
                entry.problem = entry.problem or f"{entry.id} has no split. Write train, valid or test."
        matcher.attach(entry, row.more.get("File") or row.id, table.folder)
        if isinstance(entry.image, File) and re.match(
            r"/|\w:/", entry.id
        ):  # Another machine's path is no ID.
            entry.id = without_extension(entry.image.name)
        yield entry
