"""A sample's labels as one text: UMLS concepts, or names such as `Pleural Effusion`, joined by `;`."""

import re
import sys
from collections.abc import Iterable

CUI = re.compile(r"C\d+", re.ASCII)
# valid_concepts_manual.csv, with the concepts that people gave, goes with valid_concepts.csv.
MANUAL_SUFFIX = "_manual"
_PRESENT = re.compile(r"1([.,]0*)?|true|yes|y|x|present|positive", re.IGNORECASE)
_ABSENT = re.compile(r"|(0|-1)([.,]0*)?|false|no|n|absent|negative|uncertain|nan?|n/a|-", re.IGNORECASE)


def join_labels(labels: Iterable[str]) -> str:
    return ";".join(labels)


def labels_in_columns(cells: Iterable[tuple[str, str]]) -> str:
    """From each column's name and cell. A mark stands for the name, and CheXpert's uncertain -1 for none."""
    return join_labels(
        re.sub("[;,]", " ", name) if _PRESENT.fullmatch(cell) else cell
        for name, cell in cells
        if not _ABSENT.fullmatch(cell)
    )


def split_labels(text: str) -> list[str]:
    """Commas separate too, and so do spaces between CUIs.

    pandas leaves `nan` in an empty cell, and a list's brackets and quotes in a full one.
    """
    if (text := text.strip()).startswith("[") and text.endswith("]"):
        text = re.sub(r"""(['"])(.*?)\1""", r";\2;", text[1:-1])
    labels: list[str] = []
    for item in re.split(r"[;,\n]", text):
        words = item.strip().strip("'\"").split()
        labels += words if all(CUI.fullmatch(word.upper()) for word in words) else [" ".join(words)]
    return [sys.intern(label) for label in labels if label != "nan"]
