"""The training stream: for any step, this rank's cropped samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from medvlfm.config import DataConfig, Recipe
from medvlfm.data.images import to_pixels
from medvlfm.data.order import EpochOrder, Purpose, derive_seed
from medvlfm.data.shards import Split


class Pick(NamedTuple):
    number: int
    crop_seed: int


@dataclass(frozen=True)
class MicroBatch:
    ids: list[str]
    pixels: np.ndarray
    captions: list[str]
    # ZeRO-3 needs every rank in every pass, so a rank without a sample runs one that counts for nothing.
    idle: bool = False


def random_crop(image: Image.Image, seed: int, config: DataConfig) -> Image.Image:
    """There is no flip: it would swap the patient's left and right."""
    aspect = config.crop_aspect or (image.width / image.height,) * 2
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        top, left, height, width = RandomResizedCrop.get_params(image, config.crop_area, aspect)
    return image.crop((left, top, left + width, top + height))


class Stream:
    """Steps count from 0. An epoch's last batch may be short."""

    def __init__(
        self, splits: Sequence[Split], recipe: Recipe, micro_batch: int, rank: int = 0, ranks: int = 1
    ) -> None:
        self._splits, self._recipe, self._rank, self._ranks = splits, recipe, rank, ranks
        self._order: EpochOrder | None = None
        self.samples = sum(map(len, splits))
        self.steps_per_epoch = math.ceil(self.samples / recipe.train.batch_size)
        largest_share = math.ceil(min(recipe.train.batch_size, self.samples) / ranks)
        self.accumulation = math.ceil(largest_share / micro_batch)

    def captions(self) -> Iterator[str]:
        return (split.caption(number) for split in self._splits for number in range(len(split)))

    def batch_size_at(self, step: int) -> int:
        batch_size = self._recipe.train.batch_size
        return min(batch_size, self.samples - step % self.steps_per_epoch * batch_size)

    def global_batch(self, step: int) -> list[Pick]:
        seed, batch_size = self._recipe.seed, self._recipe.train.batch_size
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._order is None or self._order.epoch != epoch:
            sizes = [shard.samples for split in self._splits for shard in split.entry.shards]
            self._order = EpochOrder(sizes, self._recipe.data.shuffle_shards, seed, epoch)
        positions = range(batch * batch_size, batch * batch_size + self.batch_size_at(step))
        return [Pick(self._order[at], derive_seed(seed, Purpose.CROP, epoch, at)) for at in positions]

    def micro_batches(self, step: int) -> list[MicroBatch]:
        picks = sorted(self.global_batch(step), key=self._caption_bytes, reverse=True)
        # Dealing the longest captions first, back and forth, gives ranks about equal work.
        turn = 2 * self._ranks
        share = [pick for at, pick in enumerate(picks) if at % turn in (self._rank, turn - 1 - self._rank)]
        parts = (share[part :: self.accumulation] for part in range(self.accumulation))
        return [self._load(part or picks[-1:], idle=not part) for part in parts]

    def _locate(self, number: int) -> tuple[Split, int]:
        for split in self._splits:
            if number < len(split):
                break
            number -= len(split)
        return split, number

    def _caption_bytes(self, pick: Pick) -> int:
        split, number = self._locate(pick.number)
        return split.caption_bytes(number)

    def _load(self, picks: list[Pick], idle: bool) -> MicroBatch:
        ids, pixels, captions = [], [], []
        for pick in picks:
            split, number = self._locate(pick.number)
            sample = split[number]
            crop = random_crop(sample.image, pick.crop_seed, self._recipe.data)
            ids.append(sample.id)
            pixels.append(to_pixels(crop, self._recipe.model.image_size))
            captions.append(sample.caption or "")
        return MicroBatch(ids, np.stack(pixels), captions, idle)
