"""The captioning task: next-token loss on packed captions, validated by caption metrics."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from medvlfm.config import Recipe
from medvlfm.data.features import FeatureStore
from medvlfm.data.inputs import split_inputs
from medvlfm.data.shards import Damage, Split
from medvlfm.data.stream import MicroBatch
from medvlfm.errors import SharedError
from medvlfm.evaluation.captioning import caption_inputs, split_pairs
from medvlfm.evaluation.scoring import Evaluator
from medvlfm.inference import Captioner
from medvlfm.metrics.registry import ALL, canonical_name
from medvlfm.models.captioner import CaptionModel, PackedText
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.runtime.device import Execution
from medvlfm.runtime.flat import ParameterGroup
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.task import Batch, Loss, Validation


def validation_evaluator(recipe: Recipe, ranks: Ranks) -> Evaluator:
    if canonical_name(recipe.train.select_by) == ALL:
        raise SharedError("train.select_by: all is not one metric. Name one, such as rouge1.")
    return Evaluator([*recipe.train.metrics, recipe.train.select_by], ranks)


def collate(recipe: Recipe, vocabulary: Vocabulary, samples: MicroBatch) -> Batch:
    captions = [vocabulary.encode_caption(caption, recipe.data) for caption in samples.captions]
    text = PackedText.of(captions, recipe.model.qformer.queries, len(vocabulary.opening(recipe.data.prompt)))
    return Batch((samples.keys, samples.images, text), 0 if samples.idle else len(text.targets))


@dataclass(frozen=True)
class CaptioningTask:
    model: CaptionModel
    vocabulary: Vocabulary
    recipe: Recipe
    execution: Execution
    valid: Split | None
    evaluator: Evaluator
    ranks: Ranks
    features: FeatureStore | None

    def parameter_groups(self) -> list[ParameterGroup]:
        train = self.recipe.train
        scales = {"qformer": train.qformer_lr_scale, "adapters": 1.0, "embeddings": train.embedding_lr_scale}
        scales |= {f"tower{number}": tower.lr_scale for number, tower in enumerate(self.recipe.model.towers)}
        groups = []
        for part, weights in self.model.trainable_parts().items():
            matrices = {name: weight for name, weight in weights.items() if weight.dim() > 1}
            biases_and_norms = {name: weight for name, weight in weights.items() if name not in matrices}
            groups.append(ParameterGroup(part, matrices, scales[part], train.weight_decay))
            groups.append(ParameterGroup(part, biases_and_norms, scales[part], 0.0))
        return [group for group in groups if group.weights]

    def loss(self, tensors: tuple[list[str], torch.Tensor | list[torch.Tensor], PackedText]) -> Loss:
        keys, features, text = tensors
        if isinstance(features, torch.Tensor):
            features = self.model.features(features)
            if self.features:
                self.features.write(keys, features)
        visual_tokens = self.model.read_features(features)
        loss = self.model.caption_loss(visual_tokens, text)
        if not self.recipe.train.word_loss:
            return Loss(loss, {"loss": loss})
        word_loss = self.model.word_loss(visual_tokens, text)
        return Loss(loss + self.recipe.train.word_loss * word_loss, {"loss": loss, "word_loss": word_loss})

    def validate(self, step: int, skip: Callable[[Damage], None]) -> Validation | None:
        if self.valid is None:
            return None
        captioner = Captioner(self.model, self.vocabulary, self.recipe, self.execution, step)
        captions, problems = caption_inputs(captioner, split_inputs(self.valid), self.ranks)
        pairs, damage = split_pairs(self.valid, captions, problems, self.ranks)
        skip(damage)
        scores = self.evaluator.score(pairs)
        if (deciding := self.evaluator.label(self.recipe.train.select_by)) in scores.missing:
            raise SharedError(  # Going on would prune the checkpoint that may be the best.
                f"train.select_by: {deciding} is missing. {scores.missing[deciding]} "
                f"Step {step} is saved, and the same command validates it again."
            )
        return Validation(scores.metrics[deciding], scores, pairs)
