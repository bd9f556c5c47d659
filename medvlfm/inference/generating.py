"""Captions from a language model: the best beam, or the consensus of many candidates."""

import zlib
from itertools import accumulate

import torch
from torch import Tensor

from medvlfm.config import Recipe
from medvlfm.data.order import Purpose, derive_seed
from medvlfm.decoding.beam import beam_search
from medvlfm.decoding.replayed import ReplayedDecoder
from medvlfm.decoding.sampling import sample
from medvlfm.decoding.steps import Decoder
from medvlfm.inference.caption import Caption
from medvlfm.inference.consensus import Ballot, Consensus, LazyIndex
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.vocabulary import Vocabulary, tidy
from medvlfm.retrieval.filters import sentences
from medvlfm.retrieval.index import Neighbour
from medvlfm.runtime.device import Execution
from medvlfm.runtime.graphs import recorder
from medvlfm.runtime.ranks import Ranks

# Samples get from this share of the bonus to all of it, which makes some short and plain, and some rich.
LEAST_BONUS_SHARE = 0.4

WITHOUT_INDEX = "decode.neighbours=0 decode.agreement=rouge1"


def needs_index(recipe: Recipe) -> bool:
    """CIDEr takes its word weights from there."""
    weighs_words = any("cider" in term.lower() for term in recipe.decode.agreement)
    return recipe.decode.strategy == "consensus" and (recipe.decode.neighbours > 0 or weighs_words)


class Generator:
    def __init__(
        self,
        model: CaptionModel,
        vocabulary: Vocabulary,
        recipe: Recipe,
        execution: Execution,
        index: LazyIndex,
        ranks: Ranks,
    ) -> None:
        self._model, self._vocabulary, self._recipe, self._index = model, vocabulary, recipe, index
        self._consensus = Consensus(recipe.decode, index, ranks)
        # Recorded steps have fixed shapes, and the two searches differ in theirs.
        self._decoders: list[Decoder] = [
            ReplayedDecoder(model.llm, recorder) if execution.replays_decoding else model.llm
            for _ in range(2)
        ]

    def __call__(self, pixels: Tensor, details: bool) -> list[Caption]:
        model, vocabulary, decode = self._model, self._vocabulary, self._recipe.decode
        features, votes = model.features(pixels), decode.strategy == "consensus"
        visual_tokens, neighbours = model.read_features(features), []
        if decode.neighbours and (votes or details) and (index := self._index()):
            neighbours = index.search(model.descriptor(features), decode.neighbours)
        prompt = model.prompt(visual_tokens, vocabulary.opening(self._recipe.data.prompt))
        bonus = model.word_bonus(visual_tokens, decode, vocabulary.stop)
        beams = beam_search(self._decoders[0], *prompt, vocabulary.stop, decode, bonus)
        best = [Caption(vocabulary.decode_caption(finished[0])) for finished in beams]
        if not (votes or details):
            return best
        drawn = self._draw(pixels, prompt, bonus) if votes or not neighbours else [[] for _ in best]
        ballots = []
        for at, caption in enumerate(best):
            similar = [self._borrowed(neighbour) for neighbour in (neighbours[at] if neighbours else ())]
            written = [(Caption(vocabulary.decode_caption(row)), row) for row in (*beams[at], *drawn[at])]
            samples = [caption for caption, _ in written[len(beams[at]) :]]
            candidates = [*self._whole_captions(written), *similar] if votes else []
            ballots.append(Ballot(candidates or [caption], similar or samples))
        return self._consensus.decide(ballots)

    def _draw(
        self, pixels: Tensor, prompt: tuple[Tensor, Tensor], bonus: Tensor | None
    ) -> list[list[list[int]]]:
        """An image's seed comes from its pixels, so its place in a batch, split or folder does not matter."""
        decode, images = self._recipe.decode, pixels.contiguous().cpu().numpy()
        seeds = [derive_seed(self._recipe.seed, Purpose.SAMPLES, zlib.crc32(image)) for image in images]
        if bonus is not None:
            bonus = bonus[:, None] * torch.linspace(LEAST_BONUS_SHARE, 1, decode.samples).to(bonus)[:, None]
        return sample(self._decoders[1], *prompt, self._vocabulary.stop, decode, seeds, bonus)

    def _borrowed(self, neighbour: Neighbour) -> Caption:
        return Caption(tidy(neighbour.caption, self._recipe.data), None, neighbour.id, neighbour.similarity)

    def _whole_captions(self, written: list[tuple[Caption, list[int]]]) -> list[Caption]:
        """Each caption that reached its end, and what each caption is up to each of its full stops."""
        whole = []
        for caption, tokens in written:
            whole += [caption] if caption.text and self._vocabulary.stop in tokens else []
            whole += map(Caption, accumulate(sentences(caption.text)[:-1], "{} {}".format))
        return whole
