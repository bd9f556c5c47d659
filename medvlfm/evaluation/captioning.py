"""Captions a list of images, shared out over the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from medvlfm.console import progress
from medvlfm.data.images import to_pixels
from medvlfm.data.inputs import Input
from medvlfm.data.workers import prefetch
from medvlfm.errors import SharedError, UserError
from medvlfm.evaluation.scoring import Evaluator, Scores
from medvlfm.inference import Captioner
from medvlfm.runtime.ranks import Ranks


@dataclass(frozen=True)
class Captioned:
    id: str
    caption: str
    reference: str


class _Batch(NamedTuple):
    pixels: torch.Tensor | None
    labels: list[tuple[str, str]]
    problems: list[str]


def _load(size: int, inputs: Sequence[Input]) -> _Batch:
    pixels, labels, problems = [], [], []
    for image in inputs:
        try:
            sample = image.load()
        except UserError as error:
            problems.append(str(error))
        else:
            pixels.append(to_pixels(sample.image, size))
            labels.append((sample.id, sample.caption or ""))
    return _Batch(torch.from_numpy(np.stack(pixels)) if pixels else None, labels, problems)


def caption_inputs(
    captioner: Captioner, inputs: Sequence[Input], ranks: Ranks
) -> tuple[list[Captioned], list[str]]:
    """On every rank: all captions in the inputs' order, and a message for each image that was unreadable."""
    share = inputs[len(inputs) * ranks.rank // ranks.size : len(inputs) * (ranks.rank + 1) // ranks.size]
    count = math.ceil(len(share) / captioner.execution.caption_batch)
    batches = [share[len(share) * at // count : len(share) * (at + 1) // count] for at in range(count)]
    load = partial(_load, captioner.recipe.model.image_size)
    captioned: list[Captioned] = []
    problems: list[str] = []
    with captioner.in_step_with(ranks), progress("Captioning", len(share)) as advance:
        for batch in prefetch(load, batches, captioner.execution.workers):
            captions = [] if batch.pixels is None else captioner.caption_pixels(batch.pixels)
            for (name, reference), caption in zip(batch.labels, captions, strict=True):
                captioned.append(Captioned(name, caption, reference))
            problems += batch.problems
            advance(len(batch.labels) + len(batch.problems))
    everyone = ranks.gather((captioned, problems))
    return [row for rows, _ in everyone for row in rows], [text for _, texts in everyone for text in texts]


def caption_and_score(
    captioner: Captioner, inputs: Sequence[Input], evaluator: Evaluator, ranks: Ranks
) -> tuple[list[Captioned], Scores]:
    captioned, problems = caption_inputs(captioner, inputs, ranks)
    if problems:  # A score over fewer images would pass for the split's.
        raise SharedError(problems[0])
    return captioned, evaluator.score(
        [row.caption for row in captioned], [row.reference for row in captioned]
    )
