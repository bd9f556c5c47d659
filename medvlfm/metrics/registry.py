"""The table of metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from medvlfm.errors import UserError, suggest
from medvlfm.metrics import coco, meteor, rouge


@dataclass(frozen=True)
class Scorer:
    """Computes related metrics from all cleaned candidates and references."""

    names: tuple[str, ...]
    score: Callable[[Sequence[str], Sequence[str]], dict[str, float]]
    # Says what keeps it from running on this machine, and the remedy.
    obstacle: Callable[[], str | None] = lambda: None


SCORERS = (
    Scorer(("rouge1",), rouge.score),
    Scorer(coco.BLEU_NAMES, coco.bleu),
    Scorer(("meteor",), meteor.score, meteor.obstacle),
    Scorer(("cider",), coco.cider),
)
METRICS = [name for scorer in SCORERS for name in scorer.names]


def canonical_name(typed: str) -> str:
    """Takes `ROUGE-1` for `rouge1`."""
    name = typed.lower().replace("-", "").replace("_", "")
    if name not in METRICS:
        raise UserError(f"{typed} is not an available metric. {suggest(name, METRICS)}")
    return name
