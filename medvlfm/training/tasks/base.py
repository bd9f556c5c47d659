"""What the training loop needs from any task, and what all tasks do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from medvlfm.data.batch import Batch
from medvlfm.data.loader import load_batch
from medvlfm.data.sample import Sample
from medvlfm.distributed.device import to_device
from medvlfm.distributed.flat_params import ParameterGroup
from medvlfm.family import Family
from medvlfm.inference.outputs import Caption
from medvlfm.inference.tower_features import TowerFeatures
from medvlfm.models.base import Model
from medvlfm.retrieval.index import Retrieval
from medvlfm.training.context import TrainContext


class Loss(NamedTuple):
    """Sums over a micro-batch: the one to minimise, and those to log, among them `loss`."""

    objective: Tensor
    logged: dict[str, Tensor]


class Task(ABC):
    """All ranks make it together. `collate` runs in loader workers, which fork before `attach`."""

    # The logged sums that are divided by the samples, and not by the weight.
    logged_per_sample: ClassVar[tuple[str, ...]] = ()
    vocabulary: Any = None
    model: Model
    # If the recipe retrieves any: those for each number of a training sample. Its workers fork only then.
    retrieved_captions: Callable[[int], list[str]] | None = None

    def __init__(self, family: Family, context: TrainContext) -> None:
        self.family, self.recipe, self.context = family, family.recipe, context

    @abstractmethod
    def collate(self, batch: Batch) -> Batch:
        """Adds its `targets` and `weight`."""

    def attach(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def loss(self, batch: Batch) -> Loss: ...

    def calibrate(self, samples: Sequence[Sample], retrieval: Retrieval) -> None:  # noqa: B027
        """Fits to these validation samples what its predictor needs besides weights. All ranks call it."""

    def extra_metrics(self, samples: Sequence[Sample], captions: Sequence[Caption]) -> dict[str, float]:
        """Of a validation, besides the caption metrics."""
        return {}

    def parameter_groups(self) -> list[ParameterGroup]:
        groups, scales = [], self.recipe.lr_scales
        for part, weights in self.model.trainable_parts().items():
            matrices = {name: weight for name, weight in weights.items() if weight.dim() > 1}
            biases_and_norms = {name: weight for name, weight in weights.items() if name not in matrices}
            groups.append(
                ParameterGroup(part, matrices, scales.get(part, 1.0), self.recipe.train.weight_decay)
            )
            groups.append(ParameterGroup(part, biases_and_norms, scales.get(part, 1.0), 0.0))
        return [group for group in groups if group.weights]

    @property
    def towers(self) -> TowerFeatures:
        context = self.context
        return TowerFeatures(self.model, context.execution, context.feature_cache, context.wants_cache)

    def ahead_of_step(self, batch: Batch) -> Batch:
        """All of a batch's work on the GPU that does not depend on the trained weights."""
        batch = to_device(batch, self.context.execution.device)
        if len(batch.images) and not self.recipe.model.towers_train:
            return self.towers.encoded(batch)
        return batch

    def features(self, batch: Batch) -> list[Tensor]:
        return self.towers.of(batch)

    def load_uncropped(
        self, read: Callable[[int], Sample], places: Sequence[int], *, with_hashes: bool = False
    ) -> Batch:
        cache, resize = self.context.feature_cache, self.family.resizer()
        return load_batch(read, places, self.recipe, resize, cache=cache, with_hashes=with_hashes)
