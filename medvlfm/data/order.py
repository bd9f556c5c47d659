"""Which sample comes n-th: a function of the seed and the epoch, never of ranks or workers."""

from bisect import bisect_right
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate

import numpy as np


class Purpose(IntEnum):
    """Keeps the random streams that one seed feeds apart."""

    SHARDS = 1
    WINDOW = 2
    CROP = 3
    DROPOUT = 4
    SAMPLES = 5


def derive_seed(seed: int, purpose: Purpose, *place: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, *place)).generate_state(1, np.uint64)[0])


def spread(count: int, most: int) -> list[int]:
    """At most so many of the numbers below `count`, evenly spaced."""
    kept = min(count, most)
    return [at * count // kept for at in range(kept)]


def _permutation(count: int, seed: int) -> np.ndarray:
    # NumPy keeps raw bit streams stable between versions, but not its shuffles.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


class EpochOrder:
    """Shuffles the shards, then the samples within each window of shards. One window is in memory."""

    def __init__(self, shard_sizes: Sequence[int], window: int, seed: int, epoch: int) -> None:
        self._seed, self.epoch = seed, epoch
        self._shard_starts = list(accumulate(shard_sizes, initial=0))
        shards = _permutation(len(shard_sizes), derive_seed(seed, Purpose.SHARDS, epoch))
        # Windows of even size: a lone last shard would not be mixed with any other.
        self._windows = np.array_split(shards, -(-len(shards) // window))
        sizes = (sum(shard_sizes[shard] for shard in shards) for shards in self._windows)
        self._window_starts = list(accumulate(sizes, initial=0))
        self._open: tuple[int, np.ndarray] | None = None

    def shards_ahead(self, position: int) -> list[int]:
        """Those of the position's window, then those of the next."""
        window = self._window_at(position)
        return np.concatenate(self._windows[window : window + 2]).tolist()

    def _window_at(self, position: int) -> int:
        return bisect_right(self._window_starts, position) - 1

    def __getitem__(self, position: int) -> int:
        window = self._window_at(position)
        if self._open is None or self._open[0] != window:
            starts = self._shard_starts
            samples = np.concatenate([np.arange(starts[at], starts[at + 1]) for at in self._windows[window]])
            seed = derive_seed(self._seed, Purpose.WINDOW, self.epoch, window)
            self._open = window, samples[_permutation(len(samples), seed)]
        return int(self._open[1][position - self._window_starts[window]])
