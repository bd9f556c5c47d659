"""A concept model's labels: those whose score, from its head and its neighbours, reaches their threshold."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from medvlfm.config.concepts import DetectionConfig
from medvlfm.data.batch import Batch
from medvlfm.data.label_vocabulary import LabelVocabulary
from medvlfm.data.labels import join_labels
from medvlfm.distributed.device import Execution
from medvlfm.errors import UserError
from medvlfm.inference.evidence import Evidence
from medvlfm.inference.outputs import Caption
from medvlfm.inference.thresholds import FittedRules, LabelScores, Rule
from medvlfm.inference.tower_features import describe_samples
from medvlfm.models.concept_detector import ConceptDetector
from medvlfm.retrieval.familiarity import familiarities
from medvlfm.retrieval.index import Retrieval, RetrievalIndex
from medvlfm.retrieval.voting import NeighbourVote

WITHOUT_FIT = "decode.mix and decode.threshold"


class LabelScorer:
    def __init__(
        self, model: ConceptDetector, labels: LabelVocabulary, index: RetrievalIndex | None, neighbours: int
    ) -> None:
        self._model, self._vote = model, index and NeighbourVote(index, labels, neighbours)

    def __call__(self, descriptors: Tensor) -> LabelScores:
        head = self._model(descriptors).sigmoid().cpu().numpy()
        return LabelScores(head, self._vote(descriptors) if self._vote else None)


class ConceptPredictor:
    def __init__(
        self,
        model: ConceptDetector,
        labels: LabelVocabulary,
        config: DetectionConfig,
        retrieval: Retrieval,
        execution: Execution,
    ) -> None:
        self._model, self._names, self._execution = model, labels.names, execution
        rule, self._familiarity = chosen_rule(config, retrieval.thresholds_path), retrieval.familiarity
        self._mix, self._thresholds = rule.mix, rule.thresholds(len(labels.names))
        index = retrieval.read_index() if rule.mix else None
        self._score = LabelScorer(model, labels, index, config.neighbours)

    def __call__(self, batches: Iterable[Batch], details: bool) -> list[Caption]:
        captions: list[Caption] = []
        for batch in batches:
            descriptors = describe_samples(self._model, batch, self._execution)
            scores = self._score(descriptors).mixed(self._mix)
            familiar = (
                familiarities(self._familiarity, descriptors, batch) if details else [None] * len(scores)
            )
            captions += [self._decide(*pair) for pair in zip(scores, familiar, strict=True)]
        return captions

    def evidence(self, intact: Batch, words: Sequence[str]) -> Evidence:
        """The head's log-odds of each label. The neighbours' vote moves only in jumps."""
        chosen = torch.tensor([[name == word for word in words] for name in self._names]).float()
        return lambda batch: self._model(describe_samples(self._model, batch, self._execution)).cpu() @ chosen

    def _decide(self, scores: np.ndarray, familiarity: float | None) -> Caption:
        """The likeliest label comes first. The confidence is the F1 to expect if the scores are chances."""
        given = sorted(np.flatnonzero(scores >= self._thresholds), key=lambda at: -scores[at])
        expected = 2 * scores[given].sum() / (len(given) + scores.sum()) if given else (1 - scores).prod()
        confidence = None if familiarity is None else familiarity * float(expected)
        return Caption(join_labels(self._names[at] for at in given), confidence)


def chosen_rule(config: DetectionConfig, path: Path | None) -> Rule:
    if config.mix is not None and config.threshold is not None:
        return Rule(mix=config.mix, shared_threshold=config.threshold)
    if not (path and path.is_file()):
        raise UserError(
            f"{path} is missing: validation fits the thresholds. Name a validated step, or set {WITHOUT_FIT}."
        )
    fitted = FittedRules.read(path)
    return fitted.with_neighbours if config.neighbours and fitted.with_neighbours else fitted.head_alone
