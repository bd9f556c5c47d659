"""Corpus BLEU and CIDEr-D, by pycocoevalcap."""

from collections.abc import Sequence

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

BLEU_NAMES = ("bleu1", "bleu2", "bleu3", "bleu4")


def _keyed(texts: Sequence[str]) -> dict[int, list[str]]:
    return {number: [text] for number, text in enumerate(texts)}


def bleu(candidates: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    scores, _ = Bleu(len(BLEU_NAMES)).compute_score(_keyed(references), _keyed(candidates), verbose=0)
    return dict(zip(BLEU_NAMES, scores, strict=True))


def cider(candidates: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    if not any(reference.split() for reference in references):
        raise ValueError("every reference is empty once cleaned")
    return {"cider": float(Cider().compute_score(_keyed(references), _keyed(candidates))[0])}
