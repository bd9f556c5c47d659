"""What the training loop needs from any kind of model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from medvlfm.data.shards import Damage
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.scores import Scores
from medvlfm.runtime.flat import ParameterGroup


class Batch(NamedTuple):
    tensors: Any
    # What the summed loss is divided by, such as the number of target tokens.
    weight: int


class Loss(NamedTuple):
    """Sums over a micro-batch: the one to minimise, and those to log, among them `loss`."""

    objective: Tensor
    logged: dict[str, Tensor]


@dataclass(frozen=True)
class Validation:
    score: float
    scores: Scores
    pairs: Pairs


class Task(Protocol):
    @property
    def model(self) -> nn.Module: ...

    def parameter_groups(self) -> list[ParameterGroup]: ...

    def loss(self, tensors: Any) -> Loss: ...

    def validate(self, step: int, skip: Callable[[Damage], None]) -> Validation | None:
        """Runs on all ranks. A higher score is better. Bad samples go to `skip`, which may refuse them."""
