"""`TowerFeatures`: a batch's features, for which the towers see only the images that a cache lacks."""

import os
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from medvlfm.data.batch import Batch
from medvlfm.data.feature_cache import FeatureCache
from medvlfm.data.loader import as_pixels
from medvlfm.distributed.device import Execution, to_device
from medvlfm.family import Family
from medvlfm.models.base import Model
from medvlfm.models.vision import Pixels
from medvlfm.utils.cache import digest

# It is no square, and larger than any tower's input, so that each way to resize gives other pixels.
PROBE_SHAPE = (1100, 1500, 3)


def describe_samples(model: Model, batch: Batch, execution: Execution) -> Tensor:
    """From the batch's features, or else from its pixels on the host."""
    return batch.per_sample(
        model.descriptor(batch.features) if batch.features else model.describe(batch.images, execution)
    )


@dataclass(frozen=True)
class TowerFeatures:
    model: Model
    execution: Execution
    cache: FeatureCache | None = None
    # Which images miss a cache depends on timing and on the disk's room, and must not change a bit.
    reproducible: bool = False

    def of(self, batch: Batch) -> list[Tensor]:
        """Each tower's, with a row for each distinct image of a batch on the device."""
        if batch.cached and not len(batch.images):
            return batch.cached
        batch = batch if batch.features else self.encoded(batch)
        features = batch.features or []
        if self.cache and any(keys := batch.cache_keys or ()):
            self.cache.write(keys, features, [image.shape for image in batch.images])
        if not batch.cached:
            return features
        return [torch.cat(parts)[batch.places] for parts in zip(batch.cached, features, strict=True)]

    def added_to(self, batch: Batch) -> Batch:
        """Its pixels stay on the host. Without a cache in mind, whoever takes it runs the towers."""
        if not self.reproducible:
            return batch
        return batch._replace(features=self.of(to_device(batch, self.execution.device)))

    def describe(self, batch: Batch) -> Tensor:
        """Each sample's descriptor, for a batch on the host."""
        return describe_samples(self.model, self.added_to(batch), self.execution)

    def encoded(self, batch: Batch) -> Batch:
        """The loader runs ahead, so the cache may have gained some of its images. Those lose their keys."""
        keys, images = batch.cache_keys or [], batch.images
        found = [self.cache.read(key) for key in keys if key] if self.cache else []
        if not any(found):
            return batch._replace(features=self._encode(images))
        rows = {row: to_device(hit.features, self.execution.device) for row, hit in enumerate(found) if hit}
        keys = [None if row in rows else key for row, key in enumerate(keys)]
        if missing := [row for row, key in enumerate(keys) if key]:
            pixels = [images[row] for row in missing]
            fresh = self._encode(torch.stack(pixels) if isinstance(images, Tensor) else pixels)
            rows |= {row: [tower[at] for tower in fresh] for at, row in enumerate(missing)}
        towers = zip(*(rows[row] for row in range(len(keys))), strict=True)
        return batch._replace(features=list(map(torch.stack, towers)), cache_keys=keys)

    def _encode(self, pixels: Pixels) -> list[Tensor]:
        return self.model.reproducible_features(pixels) if self.reproducible else self.model.features(pixels)


def lasting_cache_folder() -> Path | None:
    """Where the user has all jobs keep their features."""
    folder = os.environ.get("MEDVLFM_FEATURE_CACHE")
    return Path(folder).expanduser() if folder else None


def cache_within(folder: Path, family: Family, model: Model, execution: Execution) -> FeatureCache:
    """Named by the features of one fixed image, which any other weight, resizing or rounding changes."""
    noise, resize = np.random.default_rng(0).integers(256, size=PROBE_SHAPE, dtype=np.uint8), family.resizer()
    pixels = to_device(as_pixels([resize(Image.fromarray(noise))], resize), execution.device)
    with torch.no_grad():
        features = [tower.float().cpu().numpy() for tower in model.reproducible_features(pixels)]
    name = digest([[tower.tobytes().hex() for tower in features], version("medvlfm")])
    return FeatureCache.of_unknown_size(folder / name[:16], execution.dtype)
