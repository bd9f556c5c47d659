"""`Scores`, the result of an evaluation, as JSON, as text and as a row for each pair."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from medvlfm.errors import SharedError
from medvlfm.evaluation.bootstrap import Measure, interval, p_value, replicates
from medvlfm.evaluation.control import NO_CONTROL
from medvlfm.utils.wording import count_of


@dataclass(frozen=True)
class Scores:
    protocol: str
    ids: Sequence[str]
    measures: dict[str, Measure]
    methods: dict[str, str]
    other_images: dict[str, float]
    missing: dict[str, str]
    # The missing metrics that the user had named.
    failed: list[str]
    # Those that are missing because they have no meaning for these references.
    meaningless: list[str]
    groups: Sequence[str]
    # From the sanity checks, by kind.
    warnings: dict[str, str]
    # How the wrong-image control was made, if there is one.
    control: str | None
    # Another system's name and scores on the same pairs.
    against: tuple[str, Scores] | None = None

    @cached_property
    def metrics(self) -> dict[str, float]:
        return {name: measure.value for name, measure in self.measures.items()}

    @cached_property
    def _replicates(self) -> dict[str, np.ndarray]:
        return replicates(self.measures, self.groups)

    def check(self) -> None:
        """A script must not take a result without a metric that it asked for as a success."""
        if self.failed:
            raise SharedError("\n".join(f"{name}: {self.missing[name]}" for name in self.failed))

    def summary(self) -> dict[str, Any]:
        summary = {
            "protocol": self.protocol,
            "samples": len(self.ids),
            "groups": len(set(self.groups)) or len(self.ids),
            "metrics": self.metrics,
            "intervals": {name: interval(values) for name, values in self._replicates.items()},
            "methods": self.methods,
            "other_images": self.other_images,
            "control": self.control,
            "missing": self.missing,
            "warnings": self.warnings,
        }
        if self.against:
            system, other = self.against
            shared = (name for name in self._replicates if name in other.metrics)
            summary["against"] = {
                "system": system,
                "metrics": {name: self._compare(name, other) for name in shared},
                "missing": {name: other.missing[name] for name in self.metrics if name in other.missing},
            }
        return summary

    def _compare(self, name: str, other: Scores) -> dict[str, Any]:
        differences = self._replicates[name] - other._replicates[name]
        return {
            "value": other.metrics[name],
            "difference": self.metrics[name] - other.metrics[name],
            "interval": interval(differences),
            "p_value": p_value(differences),
        }

    def per_sample(self) -> Iterator[list[str | float]]:
        """A header, then a row for each pair. A cell is empty where the metric skips the pair."""
        yield ["ID", *self.measures]
        columns = (measure.per_pair.tolist() for measure in self.measures.values())
        for name, *values in zip(self.ids, *columns, strict=True):
            yield [name, *("" if math.isnan(value) else value for value in values)]

    def describe(self) -> str:
        summary = self.summary()
        spread = "95% intervals" if summary["groups"] > 1 else "no intervals"
        if 1 < summary["groups"] < summary["samples"]:
            spread += f" over {summary['groups']:,} patients, images or other groups"
        width = 2 + max(map(len, [*summary["metrics"], *summary["missing"]]))
        lines = [f"Protocol {summary['protocol']}, {count_of(summary['samples'], 'samples')}, {spread}"]
        for name, value in summary["metrics"].items():
            bounds = "[{:.4f}, {:.4f}]".format(*found) if (found := summary["intervals"].get(name)) else ""
            lines.append(f"{name:{width}}{value:.6f}  {bounds}  {summary['methods'][name]}")
        lines += [f"{name:{width}}missing. {reason}" for name, reason in summary["missing"].items()]
        if self.other_images:
            values = (f"{name} {value:.6f}" for name, value in self.other_images.items())
            lines.append(f"With wrong images: {', '.join(values)}.")
        elif not self.control:
            lines.append(NO_CONTROL)
        lines += [f"Warning: {warning}" for warning in self.warnings.values()]
        if against := summary.get("against"):
            lines.append(f"\nAgainst {against['system']}: its score, and the paired difference")
            if summary["groups"] < 2:
                lines.append("A paired test needs two or more patients, images or other groups.")
            for name, row in against["metrics"].items():
                low, high = row["interval"]
                verdict = "  within noise" if low <= 0 <= high else ""
                lines.append(
                    f"{name:{width}}{row['value']:.6f}  {row['difference']:+.6f}  [{low:+.4f}, {high:+.4f}]  "
                    f"p = {row['p_value']:.3f}{verdict}"
                )
            lines += [f"{name:{width}}missing. {reason}" for name, reason in against["missing"].items()]
        return "\n".join(lines)
