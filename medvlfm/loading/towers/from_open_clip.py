"""The image side of an open_clip model."""

from typing import Any

import open_clip
import torch
from torch import Tensor

from medvlfm.config import TowerConfig
from medvlfm.loading.towers.from_timm import TimmTower, with_scheme
from medvlfm.models.vision import Tower


class OpenClipTower(Tower):
    network: Any

    def encode(self, images: Tensor) -> Tensor:
        layers = self.network.forward_intermediates(images, indices=1, intermediates_only=True)
        return layers["image_intermediates"][0].flatten(2).transpose(1, 2)


def load(config: TowerConfig, dtype: torch.dtype) -> Tower:
    pretrained = config.weights == "pretrained"
    visual = open_clip.create_model(
        with_scheme(config.name),
        load_weights=pretrained,
        require_pretrained=pretrained,
        pretrained_text=False,
        force_image_size=config.size,
        weights_only=True,
        **config.options,
    ).visual.to(dtype)
    mean, std = visual.preprocess_cfg["mean"], visual.preprocess_cfg["std"]
    if hasattr(visual, "trunk"):
        return TimmTower(visual.trunk, config, mean, std)
    if not hasattr(visual, "prune_intermediate_layers"):
        raise ValueError("only open_clip's vision transformers and timm trunks can be towers")
    visual.prune_intermediate_layers([config.layer], prune_norm=True)
    return OpenClipTower(visual, config.size, config.mean or mean, config.std or std)
