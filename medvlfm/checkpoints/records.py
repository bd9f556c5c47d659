"""Reads back what a run has logged and scored, also while it is being written."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from medvlfm.checkpoints.run import Run

Record = dict[str, Any]
_BY_METRIC = ("metrics", "intervals", "methods", "other_images")


def read_records(path: Path) -> Iterator[Record]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # The last may be half written.
                yield json.loads(line)


def recorded_scores(run: Run) -> list[Record]:
    """Each `evaluate`, oldest first. Results for the same captions, images and protocol are joined."""
    joined: dict[object, Record] = {}
    for path in sorted(run.evaluations_path.glob("*/scores.jsonl"), key=lambda path: path.stat().st_mtime_ns):
        for record in read_records(path):
            earlier = joined.pop(key := (path, record["protocol"], record["samples"]), {})
            merged = {name: earlier.get(name, {}) | record[name] for name in _BY_METRIC}
            joined[key] = record | merged | {"folder": path.parent}
    return list(joined.values())
