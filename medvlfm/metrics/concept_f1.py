"""ImageCLEF's two scores for concept detection: the F1 of each image's labels, averaged over the images."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from medvlfm.data.labels import split_labels
from medvlfm.metrics.scorer import Corpus, Scorer, mean_of, ratio_of

# The modalities and body regions that the organisers keep for the manual score.
MANUAL_CONCEPTS = {
    "C0000726": "Abdomen",
    "C0002978": "Angiography",
    "C0006141": "Breast",
    "C0023216": "Lower extremity",
    "C0024485": "MRI",
    "C0030797": "Pelvis",
    "C0032743": "PET",
    "C0037303": "Skull",
    "C0037949": "Spine",
    "C0040405": "CT",
    "C0041618": "Ultrasound",
    "C0817096": "Chest",
    "C0920367": "Optical coherence tomography",
    "C1140618": "Upper extremity",
    "C1306645": "Plain X-ray",
}
F1, MANUAL_F1, HAS_MANUAL = range(3)


def label_set(text: str) -> set[str]:
    """As they are compared."""
    return {label.upper() for label in split_labels(text)}


def set_f1(predicted: set[str], true: set[str]) -> float:
    return 2 * len(predicted & true) / (len(predicted) + len(true) or 1)


def _statistics(candidate: str, reference: str, manual_reference: str) -> tuple[float, ...]:
    predicted, true, manual = map(label_set, (candidate, reference, manual_reference))
    manual &= MANUAL_CONCEPTS.keys()
    # The organisers read an empty cell as one concept without a name, so two of them agree.
    f1 = set_f1(predicted, true) if predicted or true else 1
    return f1, set_f1(predicted & MANUAL_CONCEPTS.keys(), manual), bool(manual), 1


class ConceptF1(Scorer):
    formulas: ClassVar = {"concept_f1": mean_of(F1), "concept_f1_manual": ratio_of(MANUAL_F1, HAS_MANUAL)}
    variants: ClassVar = {"concept_f1": "all labels", "concept_f1_manual": "15 manual concepts"}
    method = "mean F1 of each image"
    reads_raw_text = True
    reads_labels = True

    def meaningless(self, name: str, corpus: Corpus) -> str | None:
        if name == "concept_f1":
            return None if any(map(label_set, corpus.references)) else "No reference has a label."
        if any(label_set(text) & MANUAL_CONCEPTS.keys() for text in corpus.manual_references):
            return None
        return (
            "No reference has one of ImageCLEF's manual concepts. "
            "They come from a table such as valid_concepts_manual.csv, beside valid_concepts.csv."
        )

    def measure(self, corpus: Corpus, parts: Sequence[list[int]]) -> Iterator[np.ndarray]:
        manual = corpus.manual_references or [""] * len(corpus)
        for rows in parts:
            yield np.array(
                [_statistics(corpus.candidates[at], corpus.references[at], manual[at]) for at in rows], float
            )
