"""Towers from transformers: DINOv2, ViT, ResNet, and the image side of CLIP or SigLIP."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, ImageProcessingMixin

from medvlfm.config import TowerConfig
from medvlfm.loading.sources import transformers_config, transformers_network
from medvlfm.models.vision import Tower
from medvlfm.runtime.blocks import repeated_blocks


class _Reached(Exception):
    """Carries the wanted block's output out of the network, past its later norm and pooler."""


def _leave(_block: Any, _inputs: Any, output: Any) -> None:
    raise _Reached(output[0] if isinstance(output, tuple) else output)


class TransformersTower(Tower):
    def __init__(self, network: Any, config: TowerConfig, mean: Any, std: Any) -> None:
        blocks = repeated_blocks(network)
        if -config.layer > len(blocks):
            raise ValueError(f"layer is {config.layer}, but it has only {len(blocks)} blocks")
        del blocks[len(blocks) + config.layer + 1 :]
        blocks[-1].register_forward_hook(_leave)
        super().__init__(network, config.size, mean, std)
        resized = getattr(network.config, "image_size", config.size) != config.size
        self._keywords = {"interpolate_pos_encoding": True} if resized else {}

    def encode(self, images: Tensor) -> Tensor:
        try:
            self.network(pixel_values=images, **self._keywords)
        except _Reached as reached:
            (features,) = reached.args
        if features.dim() == 4:
            return features.flatten(2).transpose(1, 2)
        # Class and register tokens come before the square of patches.
        return features[:, -(math.isqrt(features.shape[1]) ** 2) :]


def load(config: TowerConfig, dtype: torch.dtype) -> Tower:
    network = transformers_network(AutoModel, config, transformers_config(config), dtype)
    mean, std = config.mean, config.std
    if mean is None or std is None:
        processor, _ = ImageProcessingMixin.get_image_processor_dict(config.name)
        if not processor.keys() >= {"image_mean", "image_std"}:
            raise ValueError("it gives no normalisation, so the tower needs the keys mean and std")
        mean, std = mean or processor["image_mean"], std or processor["image_std"]
    return TransformersTower(getattr(network, "vision_model", network), config, mean, std)
