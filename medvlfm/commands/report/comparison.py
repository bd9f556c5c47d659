"""A table of comparable results: a row for each setting, over its seeds."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from medvlfm.commands.report.results import Result
from medvlfm.commands.report.significance import LEVEL, MIN_GROUPS, Cell, supported_winners
from medvlfm.runs.settings import without_locations
from medvlfm.utils.cache import digest

# With more differences than these, as between two recipes, a row goes by its runs' names.
MAX_SETTINGS_IN_LABEL = 4


@dataclass(frozen=True)
class Row:
    label: str
    # One for each seed.
    results: list[Result]
    # All in which it differs from another row.
    settings: list[str]

    def cell(self, metric: str) -> Cell | None:
        """None unless every seed has the metric: a mean over some would pass for that of all."""
        values = [result.record["metrics"].get(metric) for result in self.results]
        if None in values:
            return None
        resampled = [own for r in self.results if (own := r.breakdown.replicates.get(metric)) is not None]
        return Cell(values, np.mean(resampled, 0) if len(resampled) == len(values) else None)

    def interval(self, metric: str) -> list[float] | None:
        return self.results[0].record["intervals"].get(metric) if len(self.results) == 1 else None


@dataclass(frozen=True)
class Comparison:
    results: list[Result]

    @property
    def title(self) -> str:
        first = self.results[0]
        return "{split}: {samples:,} {noun}, protocol {protocol}".format_map(
            first.record | {"noun": first.noun}
        )

    @property
    def data(self) -> str:
        """It tells apart tables that have one title."""
        return digest([str(part) for part in self.results[0].data_key[3:]])[:6]

    @cached_property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.record["metrics"]))

    @cached_property
    def rows(self) -> list[Row]:
        by_settings = defaultdict(list)
        for result in self.results:
            by_settings[json.dumps(result.settings, sort_keys=True)].append(result)
        sets = [
            (seeds, extra | copy)
            for same in by_settings.values()
            for members, extra in _by_checkpoint(same)
            for seeds, copy in _distinct_seeds(members)
        ]
        settings = [seeds[0].settings | extra for seeds, extra in sets]
        rows = []
        for (seeds, extra), own in zip(sets, _differences(settings), strict=True):
            names = ", ".join(result.name for result in seeds)
            brief = [text for text in own if text.partition("=")[0] in extra]
            label = own if 0 < len(own) <= MAX_SETTINGS_IN_LABEL else [names, *brief]
            rows.append(Row(", ".join(label), seeds, own))
        labels = [row.label for row in rows]
        return [
            Row(", ".join(row.settings), row.results, row.settings) if labels.count(row.label) > 1 else row
            for row in rows
        ]

    @cached_property
    def columns(self) -> dict[str, list[Cell | None]]:
        return {name: [row.cell(name) for row in self.rows] for name in self.metrics}

    @property
    def _has_enough_patients(self) -> bool:
        return all(result.record.get("groups", 0) >= MIN_GROUPS for result in self.results)

    @cached_property
    def winners(self) -> dict[str, int]:
        is_fair = self._has_enough_patients and len(self._trained_on) == 1
        return supported_winners(self.columns) if is_fair else {}

    @property
    def _trained_on(self) -> set[int]:
        """How many of the scored samples each run trained on."""
        return {max(0, (each.record["trained_on"] or 0) - each.record["left_out"]) for each in self.results}

    def notes(self) -> Iterator[str]:
        seeds = {len(row.results) for row in self.rows}
        if max(seeds) > 1:
            yield "Several seeds give their mean ± SD."
        if 1 in seeds:
            yield "A single run has its 95% bootstrap interval."
        if any(None in cells for cells in self.columns.values()):
            yield "A dash means that a run lacks the metric."
        if (included := max(self._trained_on)) > 0:
            yield f"Up to {included:,} of these {self.results[0].noun} were trained on."
        if len(self.rows) > 1:
            yield self._test_note(max(seeds) > 1)

    def _test_note(self, has_seeds: bool) -> str:
        if not self._has_enough_patients:
            return f"No best is marked: a paired test needs {MIN_GROUPS} patients or other groups."
        if len(self._trained_on) > 1:
            return "No best is marked: some runs trained on more of them than others."
        if not all(result.breakdown.replicates for result in self.results):
            return "No best is marked: a paired test needs a new medvlfm evaluate of each run."
        return (
            "Bold marks a score above every other in its column, by a paired bootstrap over "
            f"{'patients and seeds' if has_seeds else 'patients, but not seeds,'} "
            f"at the {LEVEL:.0%} level, with Holm's correction for the number of metrics."
        )


def _by_checkpoint(same: list[Result]) -> Iterator[tuple[list[Result], dict[str, Any]]]:
    """Seeds share a row at one step, or each at its own best. One seed's best may also be its last."""
    by_step = defaultdict(list)
    for result in same:
        by_step[result.record["step"]].append(result)
    fixed = {step: own for step, own in by_step.items() if not all(result.is_chosen for result in own)}
    chosen = [result for result in same if result.is_chosen]
    if chosen and not any(set(chosen) <= set(own) for own in fixed.values()):
        yield chosen, {"step": "best"}
    for step in sorted(fixed):
        yield fixed[step], {"step": step}


def _distinct_seeds(members: list[Result]) -> Iterator[tuple[list[Result], dict[str, Any]]]:
    """A repeated seed is no independent run. Of a run's results in two precisions, the latest counts."""
    by_seed = defaultdict(list)
    for result in {result.run: result for result in members}.values():
        by_seed[result.seed].append(result)
    yield [own[0] for own in by_seed.values()], {}
    for _, *repeats in by_seed.values():
        yield from (([result], {"run": result.name}) for result in repeats)


def _differences(settings: Sequence[dict[str, Any]]) -> list[list[str]]:
    texts: list[list[str]] = [[] for _ in settings]
    for key in dict.fromkeys(key for own in settings for key in own):
        if len(values := {json.dumps(own.get(key)) for own in settings}) == 1:
            continue
        # Two folders may have one last name.
        is_ambiguous = len({_shown(own.get(key)) for own in settings}) < len(values)
        for own, found in zip(settings, texts, strict=True):
            if key in own:
                mark = f" ({digest(own[key])[:4]})" if is_ambiguous else ""
                found.append(f"{key}={_shown(own[key])}{mark}")
    return texts


def _shown(value: Any) -> str:
    value = without_locations(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
