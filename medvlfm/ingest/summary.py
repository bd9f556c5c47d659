"""What `prepare` tells about its samples: those left out, and those that cross splits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medvlfm.config.schema import MIN_GROUPS
from medvlfm.data.sample import normalize_question
from medvlfm.data.shards.format import ShardIndex
from medvlfm.ingest.entries import NOT_ENGLISH, REPEATED, Entry
from medvlfm.ingest.groups import group_keys
from medvlfm.ingest.split_writer import EntryResult
from medvlfm.ingest.splitting import MIN_ROWS_FOR_THREE_SPLITS
from medvlfm.utils.console import log

REJECTED_NAME, DUPLICATES_NAME, CROSSINGS_NAME = "rejected.jsonl", "duplicates.jsonl", "crossings.jsonl"
MAX_REJECTIONS_SHOWN = 10


class Outcome(NamedTuple):
    split: str
    entry: Entry
    result: EntryResult


def listings_of(rows: list[Outcome]) -> dict[str, list[object]]:
    written = [row for row in rows if row.result.pixel_hash]
    return {
        REJECTED_NAME: [
            {"split": split, "id": e.id, "origin": e.origin, "reason": r.problem}
            for split, e, r in rows
            if r.problem
        ],
        DUPLICATES_NAME: _across_splits(written, _leak_keys),
        CROSSINGS_NAME: _across_splits(
            written, lambda row: [row.entry.group] if group_keys(row.entry) else []
        ),
    }


def _leak_keys(row: Outcome) -> Iterable[Hashable]:
    """A caption leaks by any of its images, and a question only by that and its prompt."""
    if row.entry.is_question:
        return [(pixels, normalize_question(row.entry.prompt)) for pixels in row.result.pixel_hashes]
    return row.result.pixel_hashes


def _across_splits(rows: Iterable[Outcome], keys: Callable[[Outcome], Iterable[Hashable]]) -> list[object]:
    """The samples of each key that occurs in more than one split. The same samples are listed once."""
    first: dict[Hashable, Outcome] = {}
    repeats = defaultdict(list)
    for row in rows:
        for key in dict.fromkeys(keys(row)):
            if first.setdefault(key, row) is not row:
                repeats[key].append(row)
    crossing = (
        tuple((row.split, row.entry.id) for row in (first[key], *later))
        for key, later in repeats.items()
        if any(row.split != first[key].split for row in later)
    )
    return [[{"split": split, "id": name} for split, name in same] for same in dict.fromkeys(crossing)]


def summarise(out: Path, index: ShardIndex, rows: list[Outcome], listings: dict[str, list[object]]) -> None:
    duplicates, crossings = len(listings[DUPLICATES_NAME]), len(listings[CROSSINGS_NAME])
    left_out = sorted((row for row in rows if row.result.problem), key=lambda row: row.entry.counted_as or "")
    # These are no faults, and would only fill the screen.
    doubtful = (row for row in left_out if row.entry.counted_as not in (REPEATED, NOT_ENGLISH))
    for row in islice(doubtful, MAX_REJECTIONS_SHOWN):
        log(f"Left out {row.entry.origin}: {row.result.problem}")
    counts = ", ".join(f"{split.samples:,} {name}" for name, split in index.splits.items())
    log(f"Wrote {counts} samples to {out}.")
    for name in index.splits:
        words = [
            len(caption.split())
            for split, e, r in rows
            if split == name and r.pixel_hash
            for caption in e.captions
        ]
        if words:
            median, long = np.percentile(words, [50, 95])
            log(f"Words in {name} captions: median {median:.0f}, 95% up to {long:.0f}, most {max(words):,}.")
        elif not any(split == name and entry.concepts for split, entry, _ in rows):
            log(f"The images of {name} have no captions, so they can be captioned but not scored.")
    if left_out:
        log(f"{len(left_out):,} left out; {out / REJECTED_NAME} gives the reason for each.")
        kinds = Counter(row.entry.counted_as or "Rejected rows" for row in left_out)
        log(" ".join(f"{kind}: {count:,}." for kind, count in kinds.items()))
    groups = [entry.group for split, entry, result in rows if split == "train" and result.pixel_hash]
    if len(groups) >= MIN_ROWS_FOR_THREE_SPLITS and all(groups) and (count := len(set(groups))) < MIN_GROUPS:
        log(
            f"Patients, studies or articles in train: only {count}, too few to learn a vocabulary from. "
            "If a column such as Study or Case means something else, rename it and prepare again."
        )
    if crossings:
        log(
            f"Patients, studies or articles with images in two splits: {crossings:,}. "
            f"{out / CROSSINGS_NAME} lists their samples. Scores on those will be too high."
        )
    if questions := [row for row in rows if row.entry.is_question and row.result.pixel_hashes]:
        _summarise_asked_images(questions)
    if duplicates:
        what = (
            "Questions that two splits ask about the same picture"
            if questions
            else "Pictures that occur in two splits"
        )
        log(
            f"{what}: {duplicates:,}. {out / DUPLICATES_NAME} lists them, "
            "and `evaluate` leaves out those that a model trained on."
        )


def _summarise_asked_images(questions: list[Outcome]) -> None:
    pictures = defaultdict[str, set[str]](set)
    for row in questions:
        pictures[row.split].update(row.result.pixel_hashes)
    trained = pictures.pop("train", set())
    for name, own in pictures.items():
        if seen := len(own & trained):
            log(
                f"Of {len(own):,} pictures in {name}, {seen:,} are in train too. "
                "A new question about one is no duplicate."
            )
