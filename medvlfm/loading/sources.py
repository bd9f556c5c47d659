"""What the loaders of all frozen parts share."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import shorten
from typing import Any

import torch
import transformers
from torch import nn

from medvlfm.config import PartConfig
from medvlfm.errors import UserError, some_of, suggest


@contextmanager
def explaining_failure(key: str, part: PartConfig) -> Iterator[None]:
    """The libraries report a wrong name, file, option or size in many ways, and none names the key."""
    try:
        yield
    except UserError:
        raise
    except torch.OutOfMemoryError:
        raise UserError(
            f"{key}: {part.name} does not fit in the GPU's memory. Choose a smaller one."
        ) from None
    except Exception as error:
        cause = f"{type(error).__name__}: {shorten(str(error), 300)}"
        raise UserError(
            f"{key}: cannot load {part.name} ({cause}). Check the name and options, and that the model is "
            "in that folder, downloaded, or reachable on the hub."
        ) from None


def transformers_config(part: PartConfig) -> Any:
    """With random weights, the name may be an architecture such as `gpt2`, which needs no download."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if part.weights == "random" and part.name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(part.name)
    else:
        config = transformers.AutoConfig.from_pretrained(part.name, trust_remote_code=False)
    if not part.options:
        return config
    known = [name for name in config.to_dict() if not name.startswith("_")]
    for name in part.options.keys() - set(known):
        raise UserError(f"{part.name} has no option {name}. {suggest(name, known)}")
    # Built anew, because a configuration derives some fields from others.
    defaults = type(config)().to_dict() if part.name in transformers.CONFIG_MAPPING else {}
    chosen = {
        name: value for name, value in config.to_dict().items() if (name, value) not in defaults.items()
    }
    return type(config)(**chosen | part.options)


def transformers_network(auto_class: Any, part: PartConfig, config: Any, dtype: torch.dtype) -> Any:
    if part.weights == "random":
        return auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    network, report = auto_class.from_pretrained(
        part.name, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    # Classifier checkpoints lack the pooler, which no tower uses.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise UserError(f"{part.name} lacks the weights {some_of(missing, 3)}. Use a complete checkpoint.")
    return network


@torch.no_grad()
def randomise(network: nn.Module, seed: int) -> None:
    """Frozen weights are not stored, so these must be equal on every device and in every precision."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            weight.zero_()
        elif weight.dim() > 1:
            # Uniform, with a variance that keeps a layer's output as large as its input.
            inputs = weight.shape[-1] if weight.dim() < 4 else weight[0].numel()
            weight.copy_(torch.rand(weight.shape, generator=generator).sub_(0.5).mul_((12 / inputs) ** 0.5))
