import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medvlfm.data.tables import read_column, write_captions
from medvlfm.errors import UserError

EXPECTED = {"007": "NA", "b": 'Left, "large"; 3 µm'}


def read(tmp_path, text):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_column(path, "Caption")


@pytest.mark.parametrize(
    "text",
    [
        'ID,Caption\n007,NA\nb,"Left, ""large""; 3 µm"\n',
        '\ufeffID;Caption\r\n007;NA\r\nb;"Left, ""large""; 3 µm"\r\n',
        'id\tcaption\r007\tNA\rb\tLeft, "large"; 3 µm',
        'ID|caption\n007|NA\nb|Left, "large"; 3 µm\n',
        'Captions, 2024\n\n Image ID , CAPTION ,\n\n007 , NA,\n,,\nb, "Left, ""large""; 3 µm"\n\n',
        ',Caption,Notes,ID\n0,NA,,007\n1,"Left, ""large""; 3 µm",x,b\n',
        'ID,Caption\n007,NA\nID,Caption\nb,"Left, ""large""; 3 µm"\n',
    ],
)
def test_tables_as_people_save_them_read_alike(text, tmp_path):
    assert read(tmp_path, text) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,Notes\na,b\n", "no Caption column: its columns are ID, Notes"),
        ("Name,Caption\na,b\n", "no ID column"),
        ("", "no header was found"),
        ("ID,Caption,caption\na,b,c\n", "Caption, caption mean the same"),
        ("ID,Caption\na,left, large\n", "line 2: the row has too many cells"),
        ('ID,Caption\na,"one\ntwo"\nb,"open\nc,swallowed\n', "line 4"),
        ("ID,Caption\na,one\nsecond line of it\n", "line 3"),
        ("ID,Caption\n,one\n", "line 2: the row has no ID"),
        ("ID,Caption\na,one\na,two\n", "repeats these IDs: a"),
        ("ID,Caption\na,3 µm\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_doubtful_tables_are_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


cells = st.text(" ab=+-@'\",;\t\r\né", max_size=8).map(str.strip)


@given(st.dictionaries(cells.filter(bool), cells, max_size=5))
def test_written_captions_read_back_and_hold_no_formula(tmp_path_factory, captions):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        write_captions(file, captions.items())
    assert read_column(path, "Caption") == captions
    with path.open(encoding="utf-8", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(file) for cell in row)
