"""What every kind of model has: towers, and weights that train beside frozen ones."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from medvlfm.models.vision import Tower
from medvlfm.runtime.blocks import compile_blocks, recompute_blocks, repeated_blocks

Weights = dict[str, nn.Parameter]


def trainable(module: nn.Module, prefix: str) -> Weights:
    return {name: weight for name, weight in module.named_parameters(prefix) if weight.requires_grad}


class Model(nn.Module, ABC):
    def __init__(self, towers: Sequence[Tower]) -> None:
        super().__init__()
        self.towers: Any = nn.ModuleList(towers)

    def trainable_parts(self) -> dict[str, Weights]:
        """All that trains, by the part that sets its rate, and by the name that it has in a checkpoint."""
        return {f"tower{at}": trainable(tower, f"towers.{at}") for at, tower in enumerate(self.towers)}

    def trainable_weights(self) -> Weights:
        return {name: weight for part in self.trainable_parts().values() for name, weight in part.items()}

    def trainable_shapes(self) -> dict[str, list[int]]:
        return {name: list(weight.shape) for name, weight in self.trainable_weights().items()}

    def frozen_parts(self) -> dict[str, nn.Module]:
        """By recipe key."""
        return {f"model.towers.{at}": tower for at, tower in enumerate(self.towers) if not tower.trains}

    def compile_blocks(self) -> None:
        compile_blocks(chain(*map(repeated_blocks, self.towers)))

    def recompute_blocks(self) -> None:
        recompute_blocks(chain(*(repeated_blocks(tower) for tower in self.towers if tower.trains)))

    def features(self, pixels: Tensor) -> list[Tensor]:
        """uint8 [images, size, size, 3] to each tower's [images, tokens, width]."""
        images = pixels.permute(0, 3, 1, 2) / 255
        return [tower(images) for tower in self.towers]

    @abstractmethod
    def descriptor(self, features: Sequence[Tensor]) -> Tensor:
        """[images, width] in fp32: what images are compared by."""
