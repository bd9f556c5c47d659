"""Captions a list of images, shared out over the ranks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from medvlfm.console import progress
from medvlfm.data.images import to_pixels
from medvlfm.data.inputs import Input, split_inputs
from medvlfm.data.shards import Split
from medvlfm.data.workers import prefetch
from medvlfm.errors import SharedError, UserError
from medvlfm.evaluation.journal import Journal
from medvlfm.evaluation.pairs import Pairs
from medvlfm.inference import Captioner
from medvlfm.runtime.ranks import Ranks


class _Batch(NamedTuple):
    pixels: torch.Tensor | None
    numbers: list[int]
    problems: list[str]


def _load(size: int, inputs: Sequence[Input], wanted: Sequence[int]) -> _Batch:
    pixels, numbers, problems = [], [], []
    for number in wanted:
        try:
            pixels.append(to_pixels(inputs[number].load().image, size))
            numbers.append(number)
        except UserError as error:
            problems.append(str(error))
    return _Batch(torch.from_numpy(np.stack(pixels)) if pixels else None, numbers, problems)


def caption_inputs(
    captioner: Captioner, inputs: Sequence[Input], ranks: Ranks, journal: Journal | None = None
) -> tuple[dict[int, str], list[str]]:
    """On every rank: the captions by their inputs' numbers, and a message for each unreadable image."""
    known = journal.captions if journal else {}
    # Rounding depends on an image's neighbours in its batch, so batches must not depend on the ranks.
    batches = np.array_split(range(len(inputs)), math.ceil(len(inputs) / captioner.execution.caption_batch))
    waiting = [batch.tolist() for batch in batches if any(number not in known for number in batch.tolist())]
    share = waiting[ranks.rank :: ranks.size]
    load = partial(_load, captioner.recipe.model.image_size, inputs)
    captions: dict[int, str] = {}
    problems: list[str] = []
    with captioner.in_step_with(ranks), progress("Captioning", sum(map(len, share))) as advance:
        for batch in prefetch(load, share, captioner.execution.workers):
            if batch.pixels is not None:
                made = dict(zip(batch.numbers, captioner.caption_pixels(batch.pixels), strict=True))
                captions |= made
                if journal:
                    journal.add(made.items())
            problems += batch.problems
            advance(len(batch.numbers) + len(batch.problems))
    everyone = ranks.gather((captions, problems))
    captions = known | {number: text for made, _ in everyone for number, text in made.items()}
    return dict(sorted(captions.items())), [text for _, texts in everyone for text in texts]


def caption_split(
    captioner: Captioner, split: Split, ranks: Ranks, journal: Journal | None = None
) -> dict[int, str]:
    captions, problems = caption_inputs(captioner, split_inputs(split), ranks, journal)
    if problems:  # A score over fewer images would pass for the split's.
        raise SharedError(problems[0])
    return captions


def split_pairs(split: Split, captions: dict[int, str], ranks: Ranks) -> Pairs:
    numbers = range(len(split))
    ids, references = ranks.on_first(
        lambda: ([split.metadata(at)["id"] for at in numbers], [split.caption(at) for at in numbers])
    )
    return Pairs(ids, [captions[at] for at in numbers], references, split_inputs(split))
