"""Towers from timm: vision transformers and convolutional networks."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from medvlfm.config import TowerConfig
from medvlfm.models.vision import Tower


class TimmTower(Tower):
    """`layer` counts a transformer's blocks, or a convolutional network's stages."""

    network: Any

    def __init__(self, network: Any, config: TowerConfig, mean: Any, std: Any) -> None:
        (self._layer,) = network.prune_intermediate_layers([config.layer], prune_norm=True)
        super().__init__(network, config.size, config.mean or mean, config.std or std)

    def encode(self, images: Tensor) -> Tensor:
        (grid,) = self.network.forward_intermediates(
            images, indices=[self._layer], stop_early=True, intermediates_only=True
        )
        return grid.flatten(2).transpose(1, 2)


def with_scheme(name: str) -> str:
    """timm and open_clip want a prefix that tells a folder from a hub id."""
    if Path(name).is_absolute():
        return f"local-dir:{name}"
    return f"hf-hub:{name}" if "/" in name and ":" not in name else name


def load(config: TowerConfig, dtype: torch.dtype) -> Tower:
    name = with_scheme(config.name)
    network = timm.create_model(name, pretrained=config.weights == "pretrained", **config.options)
    if not hasattr(network, "prune_intermediate_layers"):
        raise ValueError("timm gives no access to this architecture's layers")
    if hasattr(network, "set_input_size"):
        network.set_input_size(img_size=(config.size, config.size))
    defaults = network.pretrained_cfg
    return TimmTower(network.to(dtype), config, defaults["mean"], defaults["std"])
