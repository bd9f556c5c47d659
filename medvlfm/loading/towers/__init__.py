"""A tower's library is one module here, with `load(config, dtype) -> Tower`."""

from importlib import import_module

import torch

from medvlfm.config import TowerConfig
from medvlfm.models.vision import Tower

# Imported on use: each library takes seconds.
LOADERS = {"timm": "from_timm", "open_clip": "from_open_clip", "transformers": "from_transformers"}


def load_tower(config: TowerConfig, dtype: torch.dtype) -> Tower:
    return import_module(f"{__name__}.{LOADERS[config.library]}").load(config, dtype)
