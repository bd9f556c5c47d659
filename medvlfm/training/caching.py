"""Decides whether a job keeps its frozen towers' features on disk."""

from medvlfm.config.schema import Recipe
from medvlfm.data.dataset import TrainDataset
from medvlfm.data.feature_cache import FeatureCache
from medvlfm.data.sampler import TrainSampler
from medvlfm.data.shards.split import Split
from medvlfm.distributed.device import Execution
from medvlfm.family import Family
from medvlfm.runs.run import Run
from medvlfm.training.schedule import total_steps
from medvlfm.utils.cache import GIB
from medvlfm.utils.console import log


def as_begun(recipe: Recipe, begun: Recipe | None) -> Recipe:
    """A run that began without a cache goes on so. Up to 0.3.0, that was the default."""
    if begun and begun.data.cache_features is False:
        return recipe.with_defaults("data", cache_features=False)
    return recipe


def wants_cache(family: Family, sampler: TrainSampler, execution: Execution) -> bool:
    """Unasked, only where an image's features never change and are needed again."""
    recipe, epoch = family.recipe, sampler.steps_per_epoch
    if not family.footprint(execution.dtype).model.feature_size:
        return False
    if recipe.data.cache_features is not None:
        return recipe.data.cache_features
    steps = total_steps(recipe.train, epoch)
    # Questions share their images, and an index reads them once more.
    recurs = steps > epoch or sampler.dataset.prompt_bytes.any() or (steps == epoch and family.index_size(1))
    revalidates = recipe.data.valid_split and steps > (recipe.train.validate_every or epoch)
    return bool(recurs or revalidates) and not (recipe.data.crops or recipe.model.towers_train)


def cache_with_room(
    family: Family, sampler: TrainSampler, valid: Split | None, run: Run, execution: Execution
) -> FeatureCache | None:
    """The main rank decides for all."""
    data, cache = family.recipe.data, FeatureCache(run.features_path, execution.dtype)
    images = TrainDataset([*sampler.dataset.splits, *([valid] if valid else [])]).count_images(
        data.images_per_sample
    )
    size = images * family.footprint(execution.dtype).model.feature_size * execution.dtype.itemsize
    if cache.has_room(size, asked=bool(data.cache_features)):
        return cache
    log(f"The frozen towers will run again in each epoch: {run.folder} lacks room for {size / GIB:,.1f} GiB.")
    return None
