"""Reads a run's JSON Lines records of steps and scores, and strips folders from them for sharing."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from medvlfm.config.load import load_recipe
from medvlfm.runs.run import Run
from medvlfm.utils.cache import digest

Record = dict[str, Any]
_BY_METRIC = ("metrics", "intervals", "methods", "other_images")
# Older records lack these keys, and validations have some only where they apply.
_DEFAULTS: Record = {"warnings": {}, "trained_on": None, "left_out": 0, "images_seen": None}
_ROOT = r"(?:~[^/#]*|\.\.?|[\w.-]+/[\w.-]+)?/(?!/)"
# Only within a metric's name does a # end a path.
_PATH = re.compile(rf"^{_ROOT}.*|(?<=[:#]){_ROOT}[^#]*")


def read_records(path: Path) -> Iterator[Record]:
    """Also while the file is being written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # The last may be half written.
                yield json.loads(line)


def without_folders(name: str, prefix: str = "") -> str:
    """A path, or `metric:path#part`, with only its last name, after `prefix`. Any other text stays."""
    return _PATH.sub(lambda path: prefix + Path(path[0]).name, name)


def shareable(node: Any, key: str = "") -> Any:
    """A record of scores without its user's folders."""
    if isinstance(node, dict):
        within = key if key == "missing" else ""
        return {_label(name): shareable(value, within or name) for name, value in node.items()}
    if isinstance(node, list):
        return [shareable(value, key) for value in node]
    if isinstance(node, str) and key == "missing":  # Free text, in which no path has a known end.
        return "The output of `evaluate` gives the reason." if re.search(r"(^|[\s('\"])[/~]", node) else node
    return without_folders(node) if isinstance(node, str) else node


def _label(metric: str) -> str:
    """Scores by two models stay apart, also if their folders have one name."""
    short = without_folders(metric)
    return metric if short == metric else f"{short} ({digest(metric)[:4]})"


def _read_scores(path: Path) -> list[Record]:
    return [_DEFAULTS | shareable(record) for record in read_records(path)]


def recorded_validations(run: Run) -> list[Record]:
    return _read_scores(run.validation_path)


def recorded_scores(run: Run) -> list[Record]:
    """Each `evaluate`, oldest first. Results for the same captions, images and protocol are joined."""
    joined: dict[object, Record] = {}
    decode = shareable(load_recipe(run.recipe_path).decode.model_dump())
    for path in sorted(run.evaluations_path.glob("*/scores.jsonl"), key=lambda path: path.stat().st_mtime_ns):
        for record in _read_scores(path):
            earlier = joined.pop(key := (path, record["protocol"], record["samples"]), {})
            merged = {name: earlier.get(name, {}) | record[name] for name in _BY_METRIC}
            # For a decoding key that an older record lacks, the recipe has the migrated value.
            joined[key] = record | merged | {"folder": path.parent, "decode": decode | record["decode"]}
    return list(joined.values())
