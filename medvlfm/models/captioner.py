"""The whole model: towers, fusion, Q-Former and language model."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from medvlfm.models.language import LanguageModel
from medvlfm.models.qformer import QFormer
from medvlfm.models.vision import Fusion, Tower
from medvlfm.runtime.attention import Packing
from medvlfm.runtime.blocks import compile_blocks, repeated_blocks


class PackedText(NamedTuple):
    """Captions end to end, each behind room for its image's tokens. Loader workers build it."""

    inputs: Tensor
    targets: Tensor
    text_places: Tensor
    visual_places: Tensor
    is_visual: Tensor
    packing: Packing

    @classmethod
    def of(cls, captions: Sequence[Sequence[int]], queries: int) -> "PackedText":
        """Each caption begins with its start token. Its last token is only ever a target."""
        packing = Packing.of(torch.tensor([queries + len(caption) - 1 for caption in captions]))
        is_visual = packing.positions < queries
        return cls(
            inputs=torch.tensor([token for caption in captions for token in caption[:-1]]),
            targets=torch.tensor([token for caption in captions for token in caption[1:]]),
            text_places=(~is_visual).nonzero()[:, 0],
            visual_places=is_visual.nonzero()[:, 0],
            is_visual=is_visual,
            packing=packing,
        )


class CaptionModel(nn.Module):
    def __init__(self, towers: Sequence[Tower], fusion: Fusion, qformer: QFormer, llm: LanguageModel) -> None:
        super().__init__()
        self.towers, self.fusion, self.qformer, self.llm = nn.ModuleList(towers), fusion, qformer, llm

    def trainable_parts(self) -> dict[str, dict[str, nn.Parameter]]:
        """All that trains, by part and by the name that it has in a checkpoint."""
        return {
            "qformer": dict(self.fusion.named_parameters("fusion"))
            | dict(self.qformer.named_parameters("qformer")),
            "adapters": dict(self.llm.adapters.named_parameters("adapters")),
            "embeddings": {
                f"embeddings.{name}": weight for name, weight in self.llm.embedding_weights().items()
            },
        }

    def trainable_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for part in self.trainable_parts().values() for name, weight in part.items()}

    def trainable_shapes(self) -> dict[str, list[int]]:
        return {name: list(weight.shape) for name, weight in self.trainable_weights().items()}

    def frozen_parts(self) -> dict[str, nn.Module]:
        """By recipe key."""
        towers = {f"model.towers.{number}": tower for number, tower in enumerate(self.towers)}
        return towers | {"model.llm": self.llm.network}

    def compile_blocks(self) -> None:
        frozen = map(repeated_blocks, self.frozen_parts().values())
        compile_blocks(chain(*frozen, self.qformer.blocks, self.llm.adapters.values()))

    def visual_tokens(self, pixels: Tensor) -> Tensor:
        """uint8 [images, size, size, 3] to [images, queries, width]."""
        images = pixels.permute(0, 3, 1, 2) / 255
        return self.qformer(self.fusion([tower(images) for tower in self.towers]))

    def caption_loss(self, visual_tokens: Tensor, text: PackedText) -> Tensor:
        """The negative log-likelihood of the captions, summed over their tokens."""
        embeddings = visual_tokens.new_empty(len(text.is_visual), self.llm.width)
        embeddings.index_copy_(0, text.visual_places, visual_tokens.flatten(0, 1))
        embeddings.index_copy_(0, text.text_places, self.llm.embed(text.inputs))
        logits = self.llm(embeddings, text.packing, text.is_visual, text.text_places)
        return F.cross_entropy(logits.float(), text.targets, reduction="sum")

    def word_loss(self, visual_tokens: Tensor, text: PackedText) -> Tensor:
        """The same sum when each token is predicted from the image alone, in no order.

        With little data, the caption loss by itself lets the language model ignore the image.
        """
        log_probabilities = self._word_logits(visual_tokens).log_softmax(-1)
        places = text.packing.owners[text.text_places] * log_probabilities.shape[1] + text.targets
        return -log_probabilities.flatten().gather(0, places).sum()

    def word_presence(self, visual_tokens: Tensor, length: int) -> Tensor:
        """[images, vocabulary]: the chance that a token occurs in a caption of that length."""
        return 1 - (1 - self._word_logits(visual_tokens).softmax(-1)) ** length

    def _word_logits(self, visual_tokens: Tensor) -> Tensor:
        return F.linear(visual_tokens.mean(1), self.llm.head_weight).float()

    def prompt(self, visual_tokens: Tensor, start_token: int) -> tuple[Tensor, Tensor]:
        """The embeddings that decoding continues from, and which of their positions are visual."""
        (images, queries, _), device = visual_tokens.shape, visual_tokens.device
        start = self.llm.embed(torch.full((images, 1), start_token, device=device))
        return torch.cat([visual_tokens, start], 1), torch.arange(queries + 1, device=device) < queries
