"""Concept detection: binary cross-entropy for each label. Validation first fits the mix and thresholds."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

from medvlfm.config.concepts import ConceptRecipe
from medvlfm.config.schema import MIN_GROUPS
from medvlfm.data.batch import Batch
from medvlfm.data.label_vocabulary import LabelVocabulary
from medvlfm.data.sample import Sample
from medvlfm.errors import UserError
from medvlfm.family import Family
from medvlfm.inference.concept_predictor import LabelScorer
from medvlfm.inference.describing import described_batches
from medvlfm.inference.thresholds import LabelScores, Truth, fit_rules
from medvlfm.models.concept_detector import ConceptDetector
from medvlfm.retrieval.index import Retrieval
from medvlfm.runs.run import Run
from medvlfm.training.context import TrainContext
from medvlfm.training.tasks.base import Loss, Task
from medvlfm.utils.console import log

REMEDY = "Prepare the data with its concepts, or with --column concepts=NAME."


class ConceptTask(Task):
    recipe: ConceptRecipe
    model: ConceptDetector
    vocabulary: LabelVocabulary

    def __init__(self, family: Family, context: TrainContext, origin: Run | None) -> None:
        super().__init__(family, context)
        self.vocabulary = context.ranks.on_main(lambda: self._make_vocabulary(origin))
        if (valid := context.valid) and not any(s.labels for s in valid.read_all(context.ranks)[0]):
            with context.ranks.sharing_errors():
                raise UserError(f"No sample of the split {valid.name} has a label. {REMEDY}")

    def _make_vocabulary(self, origin: Run | None) -> LabelVocabulary:
        if origin is self.context.run:
            return self.family.read_vocabulary(self.context.run)
        survey = self.context.sampler.survey()
        learned = LabelVocabulary.learn(survey, self.recipe.model.max_labels)
        if not learned.names:
            raise UserError(
                f"No label occurs for {MIN_GROUPS} patients or images of the training data. {REMEDY}"
            )
        vocabulary = self.family.read_vocabulary(origin) if origin else learned
        if not (known := sum(len(vocabulary.columns(sample.labels)) for sample in survey)):
            raise UserError("The model of --init has none of this data's labels. Leave --init out.")
        share = known / sum(len(sample.labels) for sample in survey)
        log(
            f"The model has {len(vocabulary.names):,} labels, which make up {share:.0%} of those in the data."
        )
        return vocabulary

    def collate(self, batch: Batch) -> Batch:
        labels = self.vocabulary.multi_hot([sample.labels for sample in batch.samples] or [()])
        return batch._replace(targets=torch.from_numpy(labels), weight=len(batch.samples))

    def loss(self, batch: Batch) -> Loss:
        logits = self.model(batch.per_sample(self.model.descriptor(self.features(batch))))
        loss = F.binary_cross_entropy_with_logits(logits, batch.targets.float(), reduction="sum")
        return Loss(loss, {"loss": loss})

    def calibrate(self, samples: Sequence[Sample], retrieval: Retrieval) -> None:
        context, vocabulary, path = self.context, self.vocabulary, retrieval.thresholds_path
        ranks, load = context.ranks, partial(self.load_uncropped, samples.__getitem__)
        score = LabelScorer(self.model, vocabulary, retrieval.read_index(), self.recipe.decode.neighbours)
        batches = described_batches(load, len(samples), self.towers, ranks, "Thresholds")
        with torch.no_grad():
            own = [(batch.indices, score(descriptors)) for batch, descriptors in batches]
        ranks.check_stop()
        parts = sorted((part for share in ranks.gather(own) for part in share), key=lambda part: part[0])

        def fit() -> None:
            if not parts:
                raise UserError("No validation sample can be read. Check the shards.")
            labels = [set(map(str.upper, samples[at].labels)) for places, _ in parts for at in places]
            heads, votes = zip(*(scores for _, scores in parts), strict=True)
            scores = LabelScores(np.concatenate(heads), None if votes[0] is None else np.concatenate(votes))
            assert path
            fit_rules(scores, Truth(vocabulary.multi_hot(labels), np.array([*map(len, labels)]))).write(path)

        ranks.on_main(fit)
