"""AlignScore in its mode `nli_sp`: how well the reference supports each sentence of the caption.

Its package pads every input to 512 tokens. Here inputs of similar length share a batch, across pairs.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched, product
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from medvlfm.errors import UserError
from medvlfm.metrics.neural import ArrayCache, NeuralScorer, encoder_files
from medvlfm.metrics.scorer import Corpus, MeasureFunction, mean_of

if TYPE_CHECKING:
    from torch.nn import Module

CHECKPOINT, ENCODER = "AlignScore-base.ckpt", "FacebookAI/roberta-base"
WORDS_PER_CHUNK = 350
# The package's batch, of which all are cut alike if one's sentence leaves no room for its chunk.
CUT_TOGETHER = 32


def chunks_of(reference: str, sentences_of: Callable[[str], list[str]]) -> list[str]:
    sentences = sentences_of(reference) or [""]
    size = len(sentences) // (1 + len(reference.split()) // WORDS_PER_CHUNK)
    return [" ".join(chunk) for chunk in batched(sentences, size or 1)]


def _encode(tokenizer: Any, pairs: Sequence[tuple[str, str]], limit: int) -> list[list[int]]:
    chunks, sentences = map(list, zip(*pairs, strict=True))
    try:
        return tokenizer(chunks, sentences, truncation="only_first", max_length=limit).input_ids
    except Exception:  # `tokenizers` raises nothing narrower.
        return tokenizer(chunks, sentences, truncation="longest_first", max_length=limit).input_ids


class AlignScore(NeuralScorer):
    formulas: ClassVar = {"alignscore": mean_of(0)}
    official = "yzha/AlignScore"
    reads_raw_text = True

    @property
    def method(self) -> str:
        return f"{self.model}, {CHECKPOINT}, nli_sp"

    @cached_property
    def files(self) -> list[Path]:
        return [*self.source.weight_files((CHECKPOINT,)), *encoder_files(self.encoder_source(ENCODER))]

    @cached_property
    def _punkt(self) -> Any:
        from nltk.tokenize import PunktTokenizer

        try:
            return PunktTokenizer()
        except LookupError:
            raise UserError(
                "AlignScore splits sentences with NLTK's Punkt. Run `python -m nltk.downloader punkt_tab`, "
                "or set NLTK_DATA to a copy of its folder."
            ) from None

    def check(self) -> None:
        _ = self._punkt
        super().check()

    def load(self, idf_captions: Sequence[str], cache: ArrayCache | None) -> MeasureFunction:
        from transformers import AutoTokenizer

        from medvlfm.metrics.scoring_model import MAX_TOKENS, ScoringModel

        folder = self.files[1].parent
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        runner = ScoringModel(_load_network(self.files[0], folder), self.ranks)

        def aligned(input_ids: Any, mask: Any) -> Any:
            pooled = runner.model["base_model"](input_ids, attention_mask=mask).pooler_output
            return runner.model["tri_layer"](pooled).softmax(-1)[:, 0]

        def measure(part: Corpus) -> np.ndarray:
            grids = [
                (chunks_of(reference, self._punkt.tokenize), self._punkt.tokenize(candidate))
                for candidate, reference in zip(part.candidates, part.references, strict=True)
            ]
            groups = (group for grid in grids for group in batched(product(*grid), CUT_TOGETHER))
            inputs = [ids for group in groups for ids in _encode(tokenizer, group, MAX_TOKENS)]
            results, scores = iter(runner.run_batched(aligned, inputs, tokenizer.pad_token_id)), []
            for empty, (chunks, sentences) in zip(part.both_empty, grids, strict=True):
                grid = np.array([[next(results) for _ in sentences] for _ in chunks], float)
                # The package fails on a caption without a sentence.
                scores.append((grid.max(0).mean() if sentences else float(empty), 1))
            return np.array(scores, float)

        return measure


def _load_network(checkpoint: Path, encoder: Path) -> Module:
    import torch
    from transformers import RobertaConfig, RobertaModel

    from medvlfm.builders.weights import load_weights

    try:
        stored = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
    except UnpicklingError, RuntimeError, KeyError:
        raise UserError(
            f"{checkpoint} is damaged, or holds code besides weights. Download {CHECKPOINT} again."
        ) from None
    config = RobertaConfig.from_pretrained(encoder)
    with torch.random.fork_rng([]):
        parts = {"base_model": RobertaModel(config), "tri_layer": torch.nn.Linear(config.hidden_size, 3)}
    load_weights(network := torch.nn.ModuleDict(parts), stored, str(checkpoint))
    return network.eval()
