"""Builds a recipe's model on its device."""

import hashlib
from itertools import chain

import torch
from torch import nn

from medvlfm.config import Recipe
from medvlfm.loading.language import load_network
from medvlfm.loading.sources import explaining_failure, randomise
from medvlfm.loading.towers import load_tower
from medvlfm.models.captioner import CaptionModel
from medvlfm.models.language import LanguageModel
from medvlfm.models.qformer import QFormer
from medvlfm.models.vision import Fusion
from medvlfm.models.vocabulary import Vocabulary
from medvlfm.runtime.blocks import stacks
from medvlfm.runtime.device import Execution


def build_model(recipe: Recipe, vocabulary: Vocabulary, execution: Execution) -> CaptionModel:
    """Pretrained weights come in the execution's precision, and new ones in fp32, alike on every rank."""
    config, device = recipe.model, execution.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(recipe.seed)
        towers, shapes = [], []
        for number, part in enumerate(config.towers):
            with explaining_failure(f"model.towers.{number}", part):
                tower = load_tower(part, execution.dtype)
                if part.weights == "random":
                    randomise(tower, recipe.seed + 1 + number)
                towers.append(tower.to(device))
                _, patches, width = tower(torch.zeros(1, 3, part.size, part.size, device=device)).shape
                shapes.append((patches, width))
        with explaining_failure("model.llm", config.llm):
            network = load_network(recipe, vocabulary, execution.dtype)
        # Again, because how many numbers the libraries drew depends on their version and the precision.
        torch.default_generator.manual_seed(recipe.seed)
        llm = LanguageModel(network, config.adapters, execution.attention)
        fusion = Fusion(shapes)
        return CaptionModel(towers, fusion, QFormer(config.qformer, fusion.width, llm.width), llm).to(device)


def frozen_identity(model: CaptionModel) -> dict[str, str]:
    return {key: _fingerprint(part) for key, part in model.frozen_parts().items()}


def _fingerprint(part: nn.Module) -> str:
    """Hashes how often each bf16 value occurs, which no precision, device, name or layout changes.

    Only blocks count: what lies around them is resized, pruned or left random by the libraries.
    """
    weights = {
        weight
        for stack in stacks(part)
        for name, weight in chain(stack.named_parameters(), stack.named_buffers())
        if isinstance(weight, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    }
    counts = torch.zeros(2**16, dtype=torch.long)
    for weight in weights:
        codes = weight.detach().to(torch.bfloat16).view(torch.int16).flatten().int() + 2**15
        counts += codes.bincount(minlength=2**16).cpu()
    return hashlib.sha256(counts.numpy().tobytes()).hexdigest()
