"""Finds each training sample's neighbours once, so that all epochs, jobs and ranks read the same prompts."""

from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
import torch

from medvlfm.data.batch import Batch
from medvlfm.errors import BadSample, UserError
from medvlfm.inference.describing import described_batches
from medvlfm.retrieval.exclusions import Exclusions, Identity
from medvlfm.retrieval.index import RetrievalIndex
from medvlfm.training.indexing import ensure_index
from medvlfm.training.tasks.base import Task
from medvlfm.utils.atomic import atomic_write

NONE = -1


class TrainingNeighbours:
    """All ranks make it together, once the model is loaded."""

    def __init__(self, task: Task) -> None:
        count = task.recipe.data.captions_in_prompt
        run, ranks, size = task.context.run, task.context.ranks, len(task.context.sampler.dataset)
        path = run.index_path(task.recipe, 0)
        if not ranks.on_main(path.is_file):  # They are rows of one index, and of no later one.
            ranks.on_main(lambda: run.neighbours_path.unlink(missing_ok=True))
        ensure_index(task, 0)
        with ranks.sharing_errors():
            index = RetrievalIndex.read(path)
        if not ranks.on_main(run.neighbours_path.is_file):
            _write_neighbours(task, index.to(task.context.execution.device), count)
        with ranks.sharing_errors():
            self._rows = _read_neighbours(run.neighbours_path, (size, count))
        self._captions = [entry.caption for entry in index.entries]

    def captions(self, number: int) -> list[str]:
        """For that sample of the training splits, the nearest first."""
        return [self._captions[row] for row in self._rows[number].tolist() if row != NONE]


def _write_neighbours(task: Task, index: RetrievalIndex, count: int) -> None:
    context = task.context
    ranks, dataset = context.ranks, context.sampler.dataset

    def load(numbers: Sequence[int]) -> Batch:
        """Copies are told by their pixels, which a loader's worker has time to decode."""
        batch, identities = task.load_uncropped(dataset.__getitem__, numbers), list[Identity | None]()
        for sample in batch.samples:
            try:
                identities.append(Identity.of(sample))
            except BadSample:
                identities.append(None)
        return batch._replace(targets=identities)

    batches = described_batches(load, len(dataset), task.towers, ranks, "Retrieving")
    own = [(batch.indices, batch.samples, batch.targets, vectors.cpu()) for batch, vectors in batches]
    ranks.check_stop()
    shares = ranks.all_gather([each for _, _, identities, _ in own for each in identities if each])
    excluded, found = Exclusions([each for share in shares for each in share], index), dict[int, list[int]]()
    for numbers, samples, identities, vectors in own:
        anything = torch.ones(len(index.entries), dtype=torch.bool)
        masks = [excluded(s) if known else anything for s, known in zip(samples, identities, strict=True)]
        found.update(zip(numbers, index.nearest_rows(vectors, count, torch.stack(masks)), strict=True))
    parts = ranks.gather(found)

    def write() -> None:
        rows = np.full((len(dataset), count), NONE, np.int32)
        for number, nearest in (item for part in parts for item in part.items()):
            rows[number, : len(nearest)] = nearest
        np.save(buffer := BytesIO(), rows)
        atomic_write(context.run.neighbours_path, buffer.getvalue())

    ranks.on_main(write)


def _read_neighbours(path: Path, shape: tuple[int, int]) -> np.ndarray:
    try:
        return np.load(path).reshape(shape)
    except ValueError, EOFError:
        raise UserError(f"{path} is damaged. Delete it, and repeat `train`.") from None
