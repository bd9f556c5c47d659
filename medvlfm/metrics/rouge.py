"""ROUGE-1 as the rouge-score package defines it, and the same against other images' references."""

import random
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from rouge_score.tokenize import tokenize

MOST_MISMATCHED_PAIRS = 50_000


def _words(texts: Sequence[str]) -> list[Counter[str] | None]:
    """None marks an empty text, which differs from one that merely has no words."""
    return [Counter(tokenize(text, None)) if text else None for text in texts]


def _f1(candidate: Counter[str] | None, reference: Counter[str] | None) -> float:
    if candidate is None or reference is None:
        return float(candidate is reference)
    shared = sum(min(candidate[word], reference[word]) for word in candidate.keys() & reference.keys())
    return 2 * shared / (candidate.total() + reference.total()) if shared else 0.0


def score(candidates: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    return {"rouge1": fmean(map(_f1, _words(candidates), _words(references)))}


def score_against_other_images(candidates: Sequence[str], references: Sequence[str]) -> float:
    """What the captions would score if they ignored the image. Small sets use every mismatched pair."""
    pairs = list(zip(_words(candidates), _words(references), strict=True))
    random.Random(0).shuffle(pairs)  # Neighbours often come from one article.
    shifts = range(1, min(len(pairs), MOST_MISMATCHED_PAIRS // len(pairs) + 2))
    return fmean(_f1(pair[0], pairs[at - shift][1]) for shift in shifts for at, pair in enumerate(pairs))
