"""Builds a run's retrieval index from its training splits, and from nothing else."""

from functools import partial

from medvlfm.inference.describing import by_place, described_batches, in_order
from medvlfm.retrieval.familiarity import Familiarity
from medvlfm.runs.run import FAMILIARITY_NAME
from medvlfm.training.tasks.base import Task
from medvlfm.utils.seeds import evenly_spaced


def ensure_index(task: Task, step: int) -> None:
    """All ranks must call it. If the towers train, the step's checkpoint must exist."""
    context = task.context
    ranks, dataset = context.ranks, context.sampler.dataset
    path = context.run.index_path(task.recipe, step)
    numbers = evenly_spaced(len(dataset), task.family.index_size(len(dataset)))
    if ranks.on_main(path.is_file) or not numbers:
        return
    is_unseen = step < context.sampler.steps_per_epoch
    load = partial(task.load_uncropped, lambda at: dataset[numbers[at]], with_hashes=is_unseen)
    own = by_place(described_batches(load, len(numbers), task.towers, ranks, "Indexing"))
    if is_unseen:  # The index knows images that training has not reached.
        context.run.trained_images.add((sample for sample, _ in own.values()), ranks.rank)
    ranks.check_stop()
    shares = ranks.gather(own)

    def write() -> None:
        samples, descriptors = in_order(shares)
        if familiarity := Familiarity.of(descriptors):
            familiarity.write(path.with_name(FAMILIARITY_NAME))
        task.family.build_index(samples, descriptors).write(path)

    ranks.on_main(write)
