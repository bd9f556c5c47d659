"""Images in, captions out."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from medvlfm.checkpoints.run import find_checkpoint
from medvlfm.config import Recipe
from medvlfm.decoding.beam import Decoder, beam_search
from medvlfm.decoding.replayed import ReplayedDecoder
from medvlfm.loading.model import build_model, fetch_parts, frozen_identity
from medvlfm.loading.placement import place
from medvlfm.loading.tuning import tune
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.recipes import load_trained_recipe, shared_by_ranks
from medvlfm.runtime.device import Execution, explaining_memory
from medvlfm.runtime.graphs import recorder
from medvlfm.runtime.ranks import Ranks
from medvlfm.runtime.sharding import in_lockstep, while_loading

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
        """All of `ranks` must call it."""
        with ranks.together():
            run, checkpoint = find_checkpoint(model)
            recipe = load_trained_recipe(run.recipe_path, overrides)
            checkpoint.verify(ranks)
            vocabulary = run.read_vocabulary()
        ranks.agree(shared_by_ranks(recipe) | {"the checkpoint": checkpoint.identity})
        execution = replace(place(recipe, ranks, training=False), compile=False)
        with ranks.together():
            fetch_parts(recipe, new_run=False)
        with while_loading(execution, ranks):
            network = build_model(recipe, vocabulary, execution)
            checkpoint.check_fits(frozen_identity(network), network.trainable_shapes())
            for name, weight in network.trainable_weights().items():
                weight.data = checkpoint.weight(name).to(execution.device, execution.dtype)
            tune(network, recipe, execution, training=False)
        return cls(network.eval(), vocabulary, recipe, execution, checkpoint.manifest.step)

    @cached_property
    def _decoder(self) -> Decoder:
        return (
            ReplayedDecoder(self.model.llm, recorder) if self.execution.replays_decoding else self.model.llm
        )

    def in_step_with(self, ranks: Ranks) -> AbstractContextManager[None]:
        """Around each rank's calls of `caption_pixels`, however many it makes."""
        llm = self.model.llm
        return in_lockstep(llm.network, llm.idle_pass, ranks) if self.execution.sharded else nullcontext()

    @torch.no_grad()
    def caption_pixels(self, pixels: torch.Tensor) -> list[str]:
        """`pixels` is uint8 [images, size, size, 3]."""
        decode, stop = self.recipe.decode, self.vocabulary.stop
        with explaining_memory("runtime.caption_batch"):
            visual_tokens = self.model.visual_tokens(pixels.to(self.execution.device, non_blocking=True))
            bonus = None
            if decode.word_bonus:
                bonus = decode.word_bonus * self.model.word_presence(visual_tokens, decode.max_new_tokens)
                bonus[:, stop] = 0
            prefix, is_visual = self.model.prompt(
                visual_tokens, self.vocabulary.opening(self.recipe.data.prompt)
            )
            results = beam_search(self._decoder, prefix, is_visual, stop, decode, bonus)
        return [self.vocabulary.decode_caption(tokens) for tokens in results]
