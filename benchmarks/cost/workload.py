"""The benchmark's stand-in model and captions, without storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.cost.tracer import Tracer
from benchmarks.peer import StockCaptioner, caption_tokens
from benchmarks.stand_in import write_stand_in
from benchmarks.training import COMPARABLE
from medvlfm.builders.vlm import build_vlm
from medvlfm.builders.vocabulary import new_vocabulary
from medvlfm.config.caption import CaptionRecipe
from medvlfm.config.load import load_recipe
from medvlfm.config.vlm import VlmRecipe
from medvlfm.data.tables.read import read_column
from medvlfm.distributed.device import Execution
from medvlfm.family import CaptionFamily, Family
from medvlfm.models.text.vocabulary import Vocabulary
from medvlfm.models.vlm import VisionLanguageModel

META = torch.device("meta")
BATCHES, TRACED_BATCHES = 20, 4

Captions = Sequence[Sequence[int]]


@dataclass(frozen=True)
class H100Execution(Execution):
    @property
    def on_gpu(self) -> bool:
        return True


H100 = H100Execution(
    META,
    torch.bfloat16,
    "varlen",
    compile=True,
    workers=0,
    may_replay=True,
    may_compile=True,
    fp8_kernel=True,
    beam_kernel=True,
)


class Workload:
    """A recipe, and the captions of its batches, each with one token before it."""

    vocabulary: Vocabulary
    batches: Sequence[Captions]

    def __init__(self, name: str, keys: Sequence[str]) -> None:
        self._name, self._keys = name, keys

    def recipe(self, overrides: Sequence[str] = ()) -> CaptionRecipe:
        recipe = load_recipe(self._name, [*self._keys, *overrides])
        assert isinstance(recipe, CaptionRecipe)
        return recipe

    def family(self, overrides: Sequence[str] = ()) -> CaptionFamily:
        family = Family.of(self.recipe(overrides))
        assert isinstance(family, CaptionFamily)
        return family

    def pixels(self, images: int) -> Tensor:
        size = self.family().image_size
        return torch.empty(images, size, size, 3, dtype=torch.uint8)

    def typical_batches(self, load: Callable[[Captions], int], ranks: int = 1) -> list[Captions]:
        """The heaviest, which sets the peak of memory, and then the middle one of each quantile."""
        ordered, span = sorted(self.batches, key=load), BATCHES // TRACED_BATCHES
        if ranks > 1:  # All wait for the slowest, whose batch lies at this quantile on average.
            return [ordered[-1], ordered[BATCHES * ranks // (ranks + 1)]]
        return [ordered[-1], *ordered[span // 2 :: span]]


class PclmedWorkload(Workload):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(write_stand_in(folder, 32 * BATCHES)[0]), COMPARABLE)
        self.vocabulary = new_vocabulary(recipe := self.recipe(), [])
        texts = read_column(folder / "images/train_captions.csv", "Caption").values()
        captions = (caption_tokens(self.vocabulary, recipe, text) for text in texts)
        self.batches = list(batched(captions, recipe.train.batch_size, strict=True))

    def recipe(self, overrides: Sequence[str] = ()) -> VlmRecipe:
        recipe = super().recipe(overrides)
        assert isinstance(recipe, VlmRecipe)
        return recipe

    def model(self, recipe: VlmRecipe, execution: Execution = H100) -> VisionLanguageModel:
        with META:
            return build_vlm(recipe, self.vocabulary, execution)

    def peer(self) -> StockCaptioner:
        with META:
            model = StockCaptioner(self.model(self.recipe()), "sdpa")
        model.cast_weights(H100.dtype)
        return model


def hold_weights(tracer: Tracer, model: nn.Module) -> None:
    tracer.hold(chain(model.parameters(), model.buffers()))


def name_parts(tracer: Tracer, parts: dict[str, Sequence[nn.Module]]) -> None:
    for part, modules in parts.items():
        for module in modules:
            module.forward = tracer.scoped(module.forward, part)
