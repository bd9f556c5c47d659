"""KDE's captions: those of similar training images in the predicted group."""

from collections.abc import Iterable
from functools import lru_cache, partial

import torch

from medvlfm.config.kde import KdeRecipe
from medvlfm.data.batch import Batch
from medvlfm.distributed.device import Execution
from medvlfm.distributed.process_group import Ranks
from medvlfm.inference.mbr import MbrProblem, MbrSelector
from medvlfm.inference.outputs import Caption
from medvlfm.inference.tower_features import describe_samples
from medvlfm.models.classifier import Classifier
from medvlfm.retrieval.familiarity import familiarities
from medvlfm.retrieval.filters import filtered_and_cut
from medvlfm.retrieval.groups import group_names
from medvlfm.retrieval.index import Neighbour, Retrieval


class Retriever:
    def __init__(
        self, model: Classifier, recipe: KdeRecipe, retrieval: Retrieval, execution: Execution, ranks: Ranks
    ) -> None:
        index, self._familiarity = retrieval.read_index(), retrieval.familiarity
        assert index
        self._model, self._config, self._index, self._execution = model, recipe.decode, index, execution
        self._names = group_names(recipe.model.groups)
        self._filtered = lru_cache(2**16)(partial(filtered_and_cut, config=recipe.decode))
        self._mbr = MbrSelector(recipe, retrieval.read_index, ranks)

    def __call__(self, batches: Iterable[Batch], details: bool) -> list[Caption]:
        return [caption for batch in batches for caption in self._retrieve(batch, details)]

    def _retrieved(self, neighbour: Neighbour, group: str) -> Caption:
        text, cut = self._filtered(neighbour.caption)
        return Caption(text, None, neighbour.id, neighbour.similarity, group, cut)

    def _retrieve(self, batch: Batch, details: bool) -> list[Caption]:
        descriptors = describe_samples(self._model, batch, self._execution)
        uses_mbr = self._config.strategy == "consensus"
        # A group without training images has no caption to give, so the next likeliest takes its place.
        groups = (
            self._model(descriptors).cpu().masked_fill(self._index.group_sizes == 0, -torch.inf).argmax(1)
        )
        count = self._config.neighbours if uses_mbr or details else 1
        neighbours = self._index.search(descriptors, count, groups)
        found = [
            [self._retrieved(neighbour, self._names[group]) for neighbour in row]
            for row, group in zip(neighbours, groups.tolist(), strict=True)
        ]
        if count == 1:
            return [nearest for (nearest,) in found]
        familiar = familiarities(self._familiarity, descriptors, batch)
        return self._mbr.decide(
            [MbrProblem(row if uses_mbr else row[:1], row, familiar[at]) for at, row in enumerate(found)]
        )
