"""Scores captions, with the metrics shared out over the ranks."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from medvlfm.console import say
from medvlfm.data.images import without_extension
from medvlfm.data.tables import read_column
from medvlfm.errors import UserError, some_of, suggest
from medvlfm.metrics.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from medvlfm.metrics.registry import METRICS, SCORERS, Scorer, canonical_name
from medvlfm.metrics.rouge import score_against_other_images
from medvlfm.runtime.ranks import Ranks


@dataclass(frozen=True)
class Scores:
    protocol: str
    samples: int
    metrics: dict[str, float]
    other_images: dict[str, float]
    missing: dict[str, str]


class Evaluator:
    """Made before any captioning, so that a metric that cannot run is reported before the work."""

    def __init__(self, metrics: Sequence[str] | None, ranks: Ranks, protocol: str = DEFAULT_PROTOCOL) -> None:
        """Named metrics must be able to run. Without names, all are taken and any may be missing."""
        self._ranks, self._protocol = ranks, protocol.lower()
        with ranks.together():
            if self._protocol not in PROTOCOLS:
                raise UserError(f"{protocol} is not an available protocol. {suggest(protocol, PROTOCOLS)}")
            self._names = set(map(canonical_name, metrics or METRICS))
            wanted = [scorer for scorer in SCORERS if self._names.intersection(scorer.names)]
            self._own: list[Scorer] = []
            self._missing: dict[str, str] = {}
            for scorer in wanted[ranks.rank :: ranks.size]:
                if (obstacle := scorer.obstacle()) is None:
                    self._own.append(scorer)
                elif metrics:
                    raise UserError(f"{obstacle}, or leave {', '.join(scorer.names)} out of the metrics.")
                else:
                    self._missing |= dict.fromkeys(scorer.names, f"{obstacle}.")
        for missing in ranks.gather(self._missing):
            for name, reason in missing.items():
                say(f"{name} will be missing. {reason}")

    def score(self, candidates: Sequence[str], references: Sequence[str]) -> Scores:
        """Every rank passes all pairs: BLEU, METEOR and CIDEr are not means over parts of a corpus."""
        clean = PROTOCOLS[self._protocol]
        texts = [clean(text) for text in candidates], [clean(text) for text in references]
        values: dict[str, float] = {}
        missing, other_images = dict(self._missing), {}
        with ThreadPoolExecutor(len(SCORERS)) as pool:  # Java works while Python does.
            results = [(scorer, pool.submit(scorer.score, *texts)) for scorer in self._own]
            if "rouge1" in self._names and len(candidates) > 1:
                other_images["rouge1"] = score_against_other_images(*texts)
            for scorer, result in results:
                try:
                    values |= result.result()
                except (ValueError, OSError, subprocess.SubprocessError) as error:
                    missing |= dict.fromkeys(scorer.names, f"It failed: {error}")
        for their_values, their_missing in self._ranks.gather((values, missing)):
            values, missing = values | their_values, missing | their_missing
        names = [name for name in METRICS if name in self._names]
        return Scores(
            protocol=self._protocol,
            samples=len(candidates),
            metrics={name: values[name] for name in names if name in values},
            other_images=other_images,
            missing={name: missing[name] for name in names if name in missing},
        )


def read_pairs(predictions: Path, references: Path) -> tuple[list[str], list[str]]:
    """Both tables' captions, in the references' order. Their IDs must match one to one."""
    predicted, expected = _read_captions(predictions), _read_captions(references)
    faults = []
    if absent := [name for name in expected if name not in predicted]:
        faults.append(f"lacks {some_of(absent)}")
    if unknown := [name for name in predicted if name not in expected]:
        faults.append(f"has the unknown IDs {some_of(unknown)}")
    if faults:
        raise UserError(
            f"{predictions} {' and '.join(faults)}. It needs one row for each ID in {references}."
        )
    return [predicted[name] for name in expected], list(expected.values())


def _read_captions(path: Path) -> dict[str, str]:
    if not (captions := read_column(path, "Caption")):
        raise UserError(f"{path} has a header but no rows. Add the captions.")
    # Some tables give file names for IDs. If only extensions tell two apart, they are part of the ID.
    bare = {without_extension(name): caption for name, caption in captions.items()}
    return bare if len(bare) == len(captions) else captions
