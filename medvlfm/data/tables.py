"""Reads and writes tables that give one value for each image ID."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from medvlfm.errors import UserError, some_of

SEPARATORS = ",\t;|"
MOST_LINES_ABOVE_HEADER = 20
COLUMN_NAMES = {
    "ID": {"id", "imageid", "imageclefmedical2025id"},
    "Caption": {"caption", "captions"},
    "CUIs": {"cuis", "cui", "concepts"},
    "PMCID": {"pmcid"},
}

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@]")


class Row(NamedTuple):
    line: int
    id: str
    value: str
    problem: str | None = None


def read_rows(path: Path, column: str) -> Iterator[Row]:
    """Every row that is not empty. One that cannot be read with certainty carries its problem."""
    with _opened(path) as file:
        yield from _rows_below_header(file, path, column)


def read_ids(path: Path) -> list[str]:
    """The ID column of a table, or the lines of a plain list."""
    with _opened(path) as file:
        opening = [re.split(f"[{SEPARATORS}]", line) for line in islice(file, MOST_LINES_ABOVE_HEADER + 1)]
        if not any(_positions(cells, "ID") for cells in opening):
            file.seek(0)
            return [line.strip() for line in file if line.strip()]
    return [row.id for row in _sound(read_rows(path, "ID"), path)]


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def read_column(path: Path, column: str) -> dict[str, str]:
    """The whole table by ID. Any doubtful row is an error."""
    rows = list(_sound(read_rows(path, column), path))
    if repeated := [name for name, count in Counter(row.id for row in rows).items() if count > 1]:
        raise UserError(f"{path} repeats these IDs: {some_of(repeated)}. Keep one row for each.")
    return {row.id: row.value for row in rows}


def _sound(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    for row in rows:
        if row.problem:
            raise UserError(f"{path}, line {row.line}: {row.problem}")
        yield row


def write_captions(file: TextIO, captions: Iterable[tuple[str, str]]) -> None:
    write_rows(file, chain([("ID", "Caption")], captions))


def write_rows(file: TextIO, rows: Iterable[Sequence[str | float]]) -> None:
    plain = csv.writer(file, lineterminator="\n")
    # With this line ending, `csv` would not quote a carriage return by itself.
    quoting = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else str(cell) for cell in row]
        (quoting if "\r" in "".join(cells) else plain).writerow(cells)


def _unescape(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _rows_below_header(file: TextIO, path: Path, column: str) -> Iterator[Row]:
    header_line, separator, header = _find_header(file, path, column)
    (id_at,), (value_at,) = _positions(header, "ID"), _positions(header, column)
    reader = csv.reader(file, delimiter=separator, strict=True, skipinitialspace=True)
    line = header_line + 1
    try:
        for fields in reader:
            cells = [_unescape(field.strip()) for field in fields]
            if any(cells) and cells != header:  # Tables that were joined end to end repeat the header.
                padded = cells + [""] * len(header)
                problem = None
                if any(cells[len(header) :]):
                    problem = (
                        f"the row has too many cells. Put text that holds {separator!r} in double quotes."
                    )
                elif not padded[id_at]:
                    problem = "the row has no ID. Add it, or delete the row."
                elif len(cells) == 1 and column != "ID":
                    problem = f"the row has no {separator!r} after its ID. Complete it, or delete the row."
                yield Row(line, padded[id_at], padded[value_at], problem)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. Close each double quote, and write one inside a cell as two."
        ) from None


def _find_header(file: TextIO, path: Path, column: str) -> tuple[int, str, list[str]]:
    """The first line that, under some separator, names both columns."""
    seen: list[str] = []
    for number, text in enumerate(islice(file, MOST_LINES_ABOVE_HEADER + 1), start=1):
        for separator in SEPARATORS:
            cells = next(
                csv.reader([text[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True)
            )
            header = [cell.strip() for cell in cells]
            while header and not header[-1]:
                header.pop()
            ids, values = _positions(header, "ID"), _positions(header, column)
            if len(ids) == len(values) == 1:
                return number, separator, header
            if ids and values:
                rivals = ", ".join(header[at] for at in (ids if len(ids) > 1 else values))
                raise UserError(f"{path}, line {number}: the columns {rivals} mean the same. Keep one.")
            if not seen and (ids or values):
                seen = header
    missing = "ID" if _positions(seen, column) else column
    found = f"its columns are {', '.join(seen)}" if seen else "no header was found"
    raise UserError(f"{path} has no {missing} column: {found}. Give it the header ID,{column}.")


def _positions(header: list[str], column: str) -> list[int]:
    return [
        at for at, name in enumerate(header) if re.sub(r"[\W_]", "", name.lower()) in COLUMN_NAMES[column]
    ]
