"""Images in, captions out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from medvlfm.checkpoints.run import find_checkpoint
from medvlfm.config import Recipe
from medvlfm.decoding.beam import beam_search
from medvlfm.loading.model import build_model, frozen_identity
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.recipes import load_trained_recipe
from medvlfm.runtime.device import Execution, plan_execution
from medvlfm.runtime.ranks import Ranks

ALONE = Ranks()


@dataclass(frozen=True)
class Captioner:
    model: CaptionModel
    vocabulary: Vocabulary
    recipe: Recipe
    execution: Execution
    step: int

    @classmethod
    def load(cls, model: str | Path, overrides: Sequence[str] = (), ranks: Ranks = ALONE) -> "Captioner":
        """With several ranks, each verifies only its share of the checkpoint's files."""
        run, checkpoint = find_checkpoint(model)
        recipe = load_trained_recipe(run.recipe_path, overrides)
        execution = plan_execution(recipe.runtime, ranks)
        checkpoint.verify(ranks)
        vocabulary = run.read_vocabulary()
        network = build_model(recipe, vocabulary, execution)
        checkpoint.check_fits(frozen_identity(network), network.trainable_shapes())
        for name, weight in network.trainable_weights().items():
            weight.data = checkpoint.weight(name).to(execution.device, execution.dtype)
        # Compiling takes longer than captioning a few images, so only an explicit request does it.
        if recipe.runtime.compile:
            network.compile_blocks()
        return cls(network.eval(), vocabulary, recipe, execution, checkpoint.manifest.step)

    @torch.no_grad()
    def caption_pixels(self, pixels: torch.Tensor) -> list[str]:
        """`pixels` is uint8 [images, size, size, 3]."""
        pixels = pixels.to(self.execution.device, non_blocking=True)
        prefix, is_visual = self.model.prompt(pixels, self.vocabulary.start)
        results = beam_search(self.model.llm, prefix, is_visual, self.vocabulary.stop, self.recipe.decode)
        return [self.vocabulary.decode_caption(tokens) for tokens in results]
