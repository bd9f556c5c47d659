"""A tower's library is one module here, with `fetch(config)` and `load(config, dtype) -> Tower`.

To serve a classifier it also has `load_pooled`, whose tower gives the class layer's input as one token.
"""

from importlib import import_module
from types import ModuleType

from medvlfm.config import TowerConfig

# Imported on use: each library takes seconds.
LOADERS = {
    "timm": "from_timm",
    "open_clip": "from_open_clip",
    "transformers": "from_transformers",
    "eva": "eva",
}


def loader(config: TowerConfig) -> ModuleType:
    return import_module(f"{__name__}.{LOADERS[config.library]}")
