"""The descriptors of many samples, shared out over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from medvlfm.data.batch import Batch
from medvlfm.data.sample import Sample
from medvlfm.distributed.device import explaining_oom
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import BadSample
from medvlfm.inference.batches import load_rounds
from medvlfm.inference.tower_features import TowerFeatures

# By place: a sample, and its descriptor.
Described = dict[int, tuple[Sample, np.ndarray]]


def described_batches(
    load: Callable[[Sequence[int]], Batch],
    total: int,
    towers: TowerFeatures,
    ranks: Ranks,
    label: str,
) -> Iterator[tuple[Batch, Tensor]]:
    """This rank's, without the bad samples. `ranks.check_stop` must follow."""
    for batch in chain.from_iterable(load_rounds(load, total, towers.execution, ranks, label)):
        if batch.samples:
            with torch.no_grad(), explaining_oom("runtime.caption_batch"):
                descriptors = towers.describe(batch)
            yield batch, descriptors


def by_place(batches: Iterator[tuple[Batch, Tensor]]) -> Described:
    return {
        at: (sample, vector)
        for batch, descriptors in batches
        for at, sample, vector in zip(batch.indices, batch.samples, descriptors.cpu().numpy(), strict=True)
    }


def in_order(shares: Sequence[Described]) -> tuple[Sequence[Sample], Tensor]:
    """All ranks' training samples, and their descriptors."""
    if not (found := {at: row for share in shares for at, row in share.items()}):
        raise BadSample("No training sample can be read for the index. Check the shards.")
    samples, vectors = zip(*(found[at] for at in sorted(found)), strict=True)
    return samples, torch.from_numpy(np.stack(vectors))
