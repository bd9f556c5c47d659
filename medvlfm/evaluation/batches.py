"""Shares a list of whole images out over the ranks, in batches."""

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from medvlfm.console import progress
from medvlfm.data.images import to_pixels
from medvlfm.data.inputs import Input
from medvlfm.data.workers import prefetch
from medvlfm.errors import BadSample
from medvlfm.runtime.device import Execution
from medvlfm.runtime.ranks import Ranks


class ImageBatch(NamedTuple):
    pixels: torch.Tensor | None
    numbers: list[int]
    problems: dict[int, str]


def _load(size: int, inputs: Sequence[Input], wanted: Sequence[int]) -> ImageBatch:
    pixels, numbers, problems = [], [], {}
    for number in wanted:
        try:
            pixels.append(to_pixels(inputs[number].load(), size))
            numbers.append(number)
        except BadSample as error:
            problems[number] = str(error)
    return ImageBatch(torch.from_numpy(np.stack(pixels)) if pixels else None, numbers, problems)


def own_batches(
    inputs: Sequence[Input],
    size: int,
    execution: Execution,
    ranks: Ranks,
    label: str,
    done: Container[int] = (),
) -> Iterator[ImageBatch]:
    """This rank's. They end early when the job is to stop, so `ranks.check_stop` must follow."""
    # Rounding depends on an image's neighbours in its batch, so batches must not depend on the ranks.
    batches = np.array_split(range(len(inputs)), math.ceil(len(inputs) / execution.caption_batch))
    waiting = [batch.tolist() for batch in batches if any(number not in done for number in batch.tolist())]
    share = waiting[ranks.rank :: ranks.size]
    with progress(label, sum(map(len, share))) as advance:
        for batch in ranks.until_stopped(prefetch(partial(_load, size, inputs), share, execution.workers)):
            yield batch
            advance(len(batch.numbers) + len(batch.problems))
