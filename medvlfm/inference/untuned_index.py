"""The index of an untuned model, which has no run to bring one: that of `data.retrieve_from`, cached."""

from functools import partial

from medvlfm.config.caption import NO_QUESTIONS
from medvlfm.data.dataset import TrainDataset
from medvlfm.data.loader import load_batch
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import UserError
from medvlfm.family import Family
from medvlfm.inference.describing import by_place, described_batches, in_order
from medvlfm.inference.tower_features import TowerFeatures
from medvlfm.runs.trained_model import TrainedModel
from medvlfm.utils.seeds import evenly_spaced


def ensure_untuned_index(trained: TrainedModel, family: Family, towers: TowerFeatures, ranks: Ranks) -> None:
    """All ranks must call it. Each machine may have a cache of its own."""
    if all(ranks.all_gather(trained.index_path.is_file())):
        return
    dataset = TrainDataset(trained.retrieved_splits)
    numbers = evenly_spaced(len(dataset), family.index_size(len(dataset)))
    with ranks.sharing_errors():
        if dataset.has_questions:
            raise UserError(NO_QUESTIONS)
    load = partial(
        load_batch,
        lambda at: dataset[numbers[at]],
        recipe=family.recipe,
        resize=family.resizer(),
        cache=towers.cache,
    )
    own = by_place(described_batches(load, len(numbers), towers, ranks, "Indexing"))
    ranks.check_stop()
    shares = ranks.all_gather(own)
    with ranks.sharing_errors():
        if ranks.local_rank == 0:
            trained.index_path.parent.mkdir(exist_ok=True)
            family.build_index(*in_order(shares)).write(trained.index_path)
