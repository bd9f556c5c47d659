"""What radiology reports and their views have in common: headed sections, and names of projections."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from medvlfm.data.images.dicom_order import LATERAL_VIEWS

SECTIONS = ("findings", "impression", "indication")
# A shorter caption, such as "Pneumonia", may well be what the referrer asks about.
MIN_WORDS_OF_A_LEAK = 5

# Capitals at the start of a line, or one of the main headings in any case.
_HEADING = re.compile(
    r"^[ \t]*(?:([A-Z][A-Z ()/,-]+|"
    r"(?i:findings|impression|conclusion|indication|history|comparison|technique)):"
    r"|FINAL (?:REPORT|ADDENDUM)\b)|(?<=\s)(FINDINGS|IMPRESSION):",
    re.MULTILINE,
)
# The first that a heading fits. Older reports head their findings with the examination's name.
_KINDS = {
    "other": r"^$|^compar|^note|provisional|prelim|wet|reference|techni|notif|recommend|addend|comment",
    "impression": r"impression|conclusion",
    "findings": r"finding",
    "indication": r"indication|history|reason|clinical",
    "examination": r"chest|portable|view|frontal|lateral|radiograph",
}


def sections_of(report: str) -> dict[str, str]:
    """Of SECTIONS, each on one line. A preliminary reading or an addendum is no part of any."""
    _, is_final, final = report.partition("FINAL REPORT")
    text, found = (final if is_final else report), defaultdict[str, list[str]](list)
    _, *pieces = _HEADING.split(text.partition("FINAL ADDENDUM")[0])
    kind = "other"
    for heading, inline_heading, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        name = heading or inline_heading or ""
        if kind in ("findings", "impression") and _kind_of(name) in ("unknown", "examination"):
            body = f"{name}: {body}"  # A structured report has one for each organ.
        elif (kind := _kind_of(name)) == "indication":
            body = re.split(r"\n\s*\n", body.strip())[0]  # Findings without a heading may follow it.
        found[kind] += body.split()
    found["findings"] = found["findings"] or found["examination"]
    return {name: " ".join(found[name]) for name in SECTIONS}


def without_findings(indication: str, captions: Sequence[str]) -> str:
    """An indication that runs on into its report would give the report away."""
    kept = re.split(r"\b(?:FINDINGS|IMPRESSION) ?:", indication)[0]
    for caption in captions:
        if caption in kept and len(caption.split()) >= MIN_WORDS_OF_A_LEAK:
            kept = kept.partition(caption)[0]
    return kept.strip()


@lru_cache(1024)
def view_rank(projection: str) -> int:
    """Frontal views, then those that are not named or oblique, then lateral ones."""
    words = set(re.findall("[a-z]+", projection.lower()))
    if words & LATERAL_VIEWS:
        return 1
    return -1 if words & {"frontal", "pa", "ap"} else 0


@lru_cache(1024)
def _kind_of(heading: str) -> str:
    return next((kind for kind, words in _KINDS.items() if re.search(words, heading.lower())), "unknown")
