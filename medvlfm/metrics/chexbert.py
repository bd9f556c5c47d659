"""CheXbert F1: how well two chest X-ray reports agree on 14 findings. An uncertain one counts as present."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from medvlfm.metrics.neural import ArrayCache, encoder_files
from medvlfm.metrics.radeval import REPOSITORY, RadEvalScorer, import_metric
from medvlfm.metrics.scorer import Corpus, MeasureFunction

CHECKPOINT, ENCODER = "chexbert.pth", "google-bert/bert-base-uncased"
FINDINGS = 14
ALL = list(range(FINDINGS))
# Cardiomegaly, edema, consolidation, atelectasis and pleural effusion.
FIVE = [1, 4, 5, 7, 9]
REPORTS_PER_BATCH = 16


def _halves(sums: np.ndarray, findings: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each finding: how many of the two sides have it where both do, and how many have it at all."""
    return sums[..., :FINDINGS][..., findings], sums[..., FINDINGS:][..., findings]


def _micro_f1(findings: list[int], sums: np.ndarray) -> np.ndarray:
    agreed, stated = _halves(sums, findings)
    return agreed.sum(-1) / stated.sum(-1)


def _macro_f1(findings: list[int], sums: np.ndarray) -> np.ndarray:
    """A finding that no report has scores 0, as in scikit-learn."""
    agreed, stated = _halves(sums, findings)
    return (agreed / stated.clip(min=1)).mean(-1)


class CheXbert(RadEvalScorer):
    formulas: ClassVar = {
        "chexbert": partial(_micro_f1, ALL),
        "chexbert_macro": partial(_macro_f1, ALL),
        "chexbert_5": partial(_micro_f1, FIVE),
        "chexbert_5_macro": partial(_macro_f1, FIVE),
    }
    variants: ClassVar = {
        "chexbert": "micro F1 of 14 findings",
        "chexbert_macro": "macro F1 of 14 findings",
        "chexbert_5": "micro F1 of 5 findings",
        "chexbert_5_macro": "macro F1 of 5 findings",
    }
    official = REPOSITORY

    @property
    def method(self) -> str:
        return f"{self.model}, {CHECKPOINT}, uncertain as present"

    @cached_property
    def files(self) -> list[Path]:
        return [self.source.need(CHECKPOINT), *encoder_files(self.encoder_source(ENCODER))]

    def agreement(self, statistics: np.ndarray) -> np.ndarray:
        """Two reports without any finding agree, though they have no F1."""
        return np.nan_to_num(super().agreement(statistics), nan=1)

    def load(self, idf_captions: Sequence[str], cache: ArrayCache | None) -> MeasureFunction:
        import torch
        from transformers import BertConfig, BertModel, BertTokenizer

        from medvlfm.distributed.device import local_device

        # radeval's F1CheXbert does the same, but only with files that it downloads itself.
        chexbert = import_metric("_chexbert_base")
        folder, device = self.files[1].parent, local_device(self.ranks)
        stored = torch.load(self.files[0], map_location="cpu", weights_only=True)["model_state_dict"]
        with torch.random.fork_rng([]):
            network = chexbert.BaseBertLabeler(
                device=device,
                backbone=BertModel(BertConfig.from_pretrained(folder)),
                num_4way_heads=FINDINGS - 1,
                state_dict={key.removeprefix("module."): weight for key, weight in stored.items()},
            )
        labeler, tokenizer = chexbert.BaseCheXbertEvaluator(), BertTokenizer.from_pretrained(folder)
        labeler._init_evaluator(
            model=network.eval(), tokenizer=tokenizer, device=device, batch_size=REPORTS_PER_BATCH
        )

        def label(reports: Sequence[str]) -> np.ndarray:
            distinct = sorted(dict.fromkeys(reports), key=len)
            labels = dict(zip(distinct, labeler.get_labels(distinct), strict=True))
            return np.array([labels[report] for report in reports], float)

        def measure(part: Corpus) -> np.ndarray:
            compute = partial(label, part.references)
            true = cache.get(["findings", part.references], compute) if cache else compute()
            ours = label(part.candidates)
            return np.hstack([2 * ours * true, ours + true])

        return measure
