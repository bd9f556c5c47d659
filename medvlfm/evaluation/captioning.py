"""Captions a list of images, shared out over the ranks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from medvlfm.console import progress
from medvlfm.data.images import to_pixels
from medvlfm.data.inputs import Input, ShardInput
from medvlfm.data.shards import Damage, Split
from medvlfm.data.workers import prefetch
from medvlfm.errors import BadSample
from medvlfm.evaluation.journal import Journal
from medvlfm.evaluation.pairs import Pairs
from medvlfm.inference import Captioner
from medvlfm.runtime.ranks import Ranks


class _Batch(NamedTuple):
    pixels: torch.Tensor | None
    numbers: list[int]
    problems: dict[int, str]


def _load(size: int, inputs: Sequence[Input], wanted: Sequence[int]) -> _Batch:
    pixels, numbers, problems = [], [], {}
    for number in wanted:
        try:
            pixels.append(to_pixels(inputs[number].load(), size))
            numbers.append(number)
        except BadSample as error:
            problems[number] = str(error)
    return _Batch(torch.from_numpy(np.stack(pixels)) if pixels else None, numbers, problems)


def caption_inputs(
    captioner: Captioner, inputs: Sequence[Input], ranks: Ranks, journal: Journal | None = None
) -> tuple[dict[int, str], dict[int, str]]:
    """On every rank: the captions, and a message for each unreadable image, by their inputs' numbers."""
    known = journal.captions if journal else {}
    # Rounding depends on an image's neighbours in its batch, so batches must not depend on the ranks.
    batches = np.array_split(range(len(inputs)), math.ceil(len(inputs) / captioner.execution.caption_batch))
    waiting = [batch.tolist() for batch in batches if any(number not in known for number in batch.tolist())]
    share = waiting[ranks.rank :: ranks.size]
    load = partial(_load, captioner.recipe.model.image_size, inputs)
    captions: dict[int, str] = {}
    problems: dict[int, str] = {}
    with captioner.in_step_with(ranks), progress("Captioning", sum(map(len, share))) as advance:
        for batch in ranks.until_stopped(prefetch(load, share, captioner.execution.workers)):
            if batch.pixels is not None:
                made = dict(zip(batch.numbers, captioner.caption_pixels(batch.pixels), strict=True))
                captions |= made
                if journal:
                    journal.add(made.items())
            problems |= batch.problems
            advance(len(batch.numbers) + len(batch.problems))
    ranks.check_stop()
    everyone = ranks.gather((captions, problems))
    captions = known | {number: text for made, _ in everyone for number, text in made.items()}
    return dict(sorted(captions.items())), dict(
        sorted(item for _, found in everyone for item in found.items())
    )


def split_pairs(
    split: Split, captions: dict[int, str], problems: dict[int, str], ranks: Ranks
) -> tuple[Pairs, Damage]:
    """The sound samples with their captions, and the bad ones."""

    def read() -> tuple[dict[int, tuple[str, str]], dict[int, str]]:
        labels, bad = {}, dict(problems)
        for number in captions:
            try:
                labels[number] = split.id(number), split.caption(number)
            except BadSample as error:
                bad[number] = str(error)
        if not labels:
            raise BadSample(f"No sample of the split {split.name} can be used. {next(iter(bad.values()))}")
        return labels, bad

    labels, bad = ranks.on_first(read)
    ids, references = zip(*labels.values(), strict=True)
    pairs = Pairs(ids, [captions[at] for at in labels], references, [ShardInput(split, at) for at in labels])
    return pairs, {split.key(number): why for number, why in bad.items()}
