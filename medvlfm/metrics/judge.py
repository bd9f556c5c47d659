"""A mix of metrics that scores single captions: a reward in training, and agreement in decoding."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from medvlfm.data.order import spread
from medvlfm.errors import UserError
from medvlfm.metrics.protocols import DEFAULT_PROTOCOL, PROTOCOLS
from medvlfm.metrics.registry import ALL, METRICS, Selection, canonical_name
from medvlfm.metrics.scorer import Question
from medvlfm.runtime.ranks import Ranks

# About a challenge's test set, whose word weights the judge stands in for.
MOST_BACKGROUND_CAPTIONS = 10_000

_PROTOCOL = PROTOCOLS[DEFAULT_PROTOCOL]


@lru_cache(2**14)
def _clean(caption: str) -> str:
    return _PROTOCOL.clean([caption])[0]


class Mix:
    """Terms such as `rouge1` and `0.5*cider`. Making it checks that each can run."""

    def __init__(self, terms: Sequence[str], key: str, ranks: Ranks, *, images: bool) -> None:
        self.terms = []
        for term in terms:
            weighted = re.fullmatch(r"(\d*\.?\d+)\s*\*\s*(.*)", term)
            weight, typed = (float(weighted[1]), weighted[2]) if weighted else (1.0, term)
            try:
                if (name := canonical_name(typed)) == ALL:
                    raise UserError("all is not one metric. Name each, as in rouge1,0.5*cider.")
                scorer = METRICS[name](_PROTOCOL, Selection.of([typed], _PROTOCOL).models, ranks)
                if scorer.needs_images and not images:
                    raise UserError(f"{name} looks at the image, and here captions meet captions. Remove it.")
                scorer.check()
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
            self.terms.append((weight, name, scorer))


class Judge:
    """A pair's score depends on nothing but the pair and the `background` captions."""

    def __init__(self, mix: Mix, background: Sequence[str]) -> None:
        chosen = spread(len(background), MOST_BACKGROUND_CAPTIONS)
        cleaned = _PROTOCOL.clean([background[at] for at in chosen])
        self._answers = [(weight, scorer.judge(name, cleaned)) for weight, name, scorer in mix.terms]

    def __call__(self, questions: Sequence[Question]) -> list[np.ndarray]:
        """[candidates, references] scores for each question."""
        cleaned = [
            Question([*map(_clean, q.candidates)], [*map(_clean, q.references)], q.image) for q in questions
        ]
        terms = [[weight * scores for scores in answer(cleaned)] for weight, answer in self._answers]
        return [np.sum(scores, 0) for scores in zip(*terms, strict=True)]
