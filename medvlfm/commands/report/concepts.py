"""The report's section on a concept model: examples, and precision and recall for the commonest concepts."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from medvlfm.commands.report.examples import (
    chosen_examples,
    heat_maps,
    open_scored_split,
    pictures,
    shard_locations,
)
from medvlfm.data.labels import split_labels
from medvlfm.data.tables.read import NoHeader, read_rows, strict_rows
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import UserError
from medvlfm.evaluation.evaluator import Evaluator
from medvlfm.evaluation.stored_pairs import StoredPairs
from medvlfm.metrics.concept_f1 import MANUAL_CONCEPTS, label_set

CONCEPTS_SHOWN = 30


def read_names(table: Path | None) -> dict[str, str]:
    """By CUI. The user's come first."""
    if table is None:
        return MANUAL_CONCEPTS
    for column in ("Canonical name", "Name"):
        with suppress(NoHeader):
            rows = strict_rows(read_rows(table, "Caption", chosen={"ID": "CUI", "Caption": column}), table)
            return MANUAL_CONCEPTS | {row.id.upper(): row.value for row in rows if row.value}
    raise UserError(f"--names {table}: it is no table of names. Give it the header CUI,Name.")


def describe(
    stored: StoredPairs, data: str | None, names: Mapping[str, str], model: str | None
) -> dict[str, Any]:
    pairs, split = stored.pairs, open_scored_split(stored, data)
    scored = Evaluator(["concept_f1"], Ranks()).score(pairs)
    scores = scored.measures["concept_f1"].per_pair
    given, true = (list(map(label_set, side)) for side in (pairs.candidates, pairs.first_references))
    texts = (*pairs.candidates, *pairs.first_references)
    names = {label.upper(): label for text in texts for label in split_labels(text)} | dict(names)
    chosen = chosen_examples(scores)
    maps = heat_maps(model, split, stored, chosen)

    def example(at: int) -> dict[str, Any]:
        shown = pictures(split, stored.numbers[at]) | maps.get(at, {})
        by_label = {label.upper(): uris for label, uris in shown["word_maps"]}
        sets = {"Right": given[at] & true[at], "Wrong": given[at] - true[at], "Missed": true[at] - given[at]}
        return {
            "id": pairs.ids[at],
            "score": scores[at],
            "labels": {
                verdict: sorted((names[label], by_label.get(label, ())) for label in own)
                for verdict, own in sets.items()
                if own
            },
            **shown,
        }

    return {
        "split": stored.split,
        "step": stored.step,
        "count": len(pairs.ids),
        "noun": pairs.noun,
        "shards": shard_locations(split),
        "warnings": list(scored.warnings.values()),
        "has_images": split is not None,
        "has_heat_maps": bool(maps),
        "examples": {title: list(map(example, rows)) for title, rows in chosen.items()},
        "commonest": _commonest(given, true, names),
    }


def _commonest(given: list[set[str]], true: list[set[str]], names: Mapping[str, str]) -> list[dict[str, Any]]:
    """A concept that is never given has no precision."""
    times_given, times_true = (Counter(label for own in side for label in own) for side in (given, true))
    hits = Counter(label for one, other in zip(given, true, strict=True) for label in one & other)
    return [
        {
            "name": names[label],
            "cui": label if names[label].upper() != label else "",
            "true": times_true[label],
            "given": times_given[label],
            "precision": hits[label] / times_given[label] if times_given[label] else None,
            "recall": hits[label] / times_true[label],
        }
        for label in sorted(times_true, key=lambda label: (-times_true[label], label))[:CONCEPTS_SHOWN]
    ]
