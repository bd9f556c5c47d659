"""The one loader: from samples to a batch of pixels, for training, evaluation and the Python API."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from medvlfm.config.schema import Recipe
from medvlfm.data.batch import Batch
from medvlfm.data.feature_cache import CachedImage, FeatureCache, cache_key
from medvlfm.data.images.decode import pixel_hash
from medvlfm.data.sample import ImageSource, Sample, evenly_spaced_images
from medvlfm.data.sampler import SampleIndex, TrainSampler
from medvlfm.data.shards.downloads import Downloads
from medvlfm.data.transforms import ResizedImage, Resizer, Stretch, random_crop
from medvlfm.data.workers import in_threads
from medvlfm.errors import BadSample
from medvlfm.models.vision import Pixels
from medvlfm.utils.seeds import SeedPurpose, derive_seed


class _View(NamedTuple):
    """Equal ones are decoded once, and go through the towers once."""

    image: ImageSource
    crop_seed: int | None


class _Decoded(NamedTuple):
    pixels: np.ndarray
    pixel_hash: str


def load_batch[I](
    read: Callable[[I], Sample],
    indices: Sequence[I],
    recipe: Recipe,
    resize: Resizer | None = None,
    *,
    crop_seed: Callable[[Sample, I], int] | None = None,
    cache: FeatureCache | None = None,
    with_keys: bool = False,
    with_hashes: bool = False,
) -> Batch:
    """Without `resize`, images are stretched for the towers that the recipe names."""
    resizer = resize or Stretch(recipe.model.image_size)
    found = dict(zip(indices, _attempt_all(read, indices), strict=True))
    views: dict[I, list[_View]] = {}
    for index, sample in found.items():
        if isinstance(sample, Sample):
            images = evenly_spaced_images(sample.images, recipe.data.images_per_sample)
            views[index] = [_View(image, crop_seed and crop_seed(sample, index)) for image in images]
    unhashed = {index for index in views if with_hashes and not found[index].pixel_hashes}
    to_hash = {view for index in unhashed for view in views[index]}

    def load(view: _View) -> _Decoded | CachedImage:
        if cache and view not in to_hash and (features := cache.read(cache_key(view.image))):
            return features
        whole = view.image.load()
        image = whole if view.crop_seed is None else random_crop(whole, view.crop_seed, recipe.data)
        pixels = np.asarray(image) if isinstance(view.image, ResizedImage) else resizer(image)
        return _Decoded(pixels, pixel_hash(whole) if view in to_hash else "")

    distinct = list(dict.fromkeys(view for own in views.values() for view in own))
    loaded = dict(zip(distinct, _attempt_all(load, distinct), strict=True))
    for index, own in views.items():
        if failed := [loaded[view] for view in own if isinstance(loaded[view], str)]:
            found[index] = failed[0]
        elif index in unhashed:
            found[index] = replace(found[index], pixel_hashes=tuple(loaded[view].pixel_hash for view in own))
    errors = {index: why for index, why in found.items() if isinstance(why, str)}
    sound = [index for index in found if index not in errors]

    used = dict.fromkeys(view for index in sound for view in views[index])
    fresh = [view for view in used if isinstance(loaded[view], _Decoded)]
    cached = [view for view in used if isinstance(loaded[view], CachedImage)]
    rows, places = ({view: at for at, view in enumerate(order)} for order in (used, cached + fresh))
    arrays = [loaded[view].pixels for view in fresh]
    if not sound:
        arrays = [resizer(Image.new("RGB", (resizer.size, resizer.size)))]
    shapes = [*(loaded[view].shape for view in cached), *(array.shape[:2] for array in arrays)]
    return Batch(
        indices=sound,
        samples=[found[index] for index in sound],
        image_rows=[[rows[view] for view in views[index]] for index in sound] or [[0]],
        images=as_pixels(arrays, resizer),
        errors=errors,
        image_shapes=[shapes[places[view]] for view in used] or shapes,
        cached=list(map(torch.stack, zip(*(loaded[view].features for view in cached), strict=True))) or None,
        cache_keys=[cache_key(view.image) for view in fresh] if cache or with_keys else None,
        places=torch.tensor([places[view] for view in used]) if cached else None,
    )


def as_pixels(arrays: Sequence[np.ndarray], resizer: Resizer) -> Pixels:
    if resizer.keeps_shape:
        return list(map(torch.tensor, arrays))
    return torch.from_numpy(np.array(arrays, np.uint8).reshape(-1, resizer.size, resizer.size, 3))


def _attempt_all[T](function: Callable[[T], object], inputs: Sequence[T]) -> list[Any]:
    """Each result, or else the message of a bad sample."""

    def attempt(value: T) -> object:
        try:
            return function(value)
        except BadSample as error:
            return str(error)

    return in_threads(attempt, inputs)


class TrainLoader:
    """`load_batch` in the sampler's order, with crops, or else from cached features."""

    def __init__(
        self,
        sampler: TrainSampler,
        recipe: Recipe,
        cache: FeatureCache | None = None,
        resize: Resizer | None = None,
    ) -> None:
        self._resize = resize
        self._sampler, self._dataset, self._recipe, self._cache = sampler, sampler.dataset, recipe, cache
        self._downloads = Downloads(self._dataset.files, recipe.data.shuffle_shards)

    def load_step(self, step: int) -> list[Batch]:
        micro_batches = self._sampler.micro_batches(step)
        for first in micro_batches[0][:1]:
            self._downloads.start(self._sampler.order_of(first.epoch).shards_ahead(first.position))
        load = partial(
            load_batch,
            lambda index: self._dataset[index.number],
            recipe=self._recipe,
            resize=self._resize,
            crop_seed=self._crop_seed if self._recipe.data.crops and not self._cache else None,
            cache=self._cache,
            with_hashes=step < self._sampler.steps_per_epoch,
        )
        return list(map(load, micro_batches))

    def _crop_seed(self, sample: Sample, index: SampleIndex) -> int:
        """Within an epoch, all questions about an image share its crop."""
        place = zlib.crc32(sample.images[0].fingerprint().encode()) if sample.prompt else index.position
        return derive_seed(self._recipe.seed, SeedPurpose.CROP, index.epoch, place)
