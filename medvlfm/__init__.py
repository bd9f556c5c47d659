"""Train, run and score medical image captioners."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from medvlfm.errors import UserError
    from medvlfm.evaluation.api import score
    from medvlfm.inference.caption import Caption
    from medvlfm.inference.captioner import Captioner

__all__ = ["Caption", "Captioner", "UserError", "score"]

# Imported on use, or `medvlfm --help` would wait for torch.
_HOMES = {
    "Caption": "inference.caption",
    "Captioner": "inference.captioner",
    "UserError": "errors",
    "score": "evaluation.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'medvlfm' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
