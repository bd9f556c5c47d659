"""Finds a network's repeated blocks, and compiles them."""

from collections.abc import Iterable

import torch
from torch import nn


def stacks(network: nn.Module) -> list[nn.ModuleList | nn.Sequential]:
    return [module for module in network.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]


def repeated_blocks(network: nn.Module) -> nn.ModuleList | nn.Sequential:
    """The stack that holds most of the weights, whatever the architecture calls it."""
    return max(stacks(network), key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Equal blocks share one graph, so the time to compile does not grow with depth."""
    # Towers of one class, short batches and new lengths each add graphs; past the limit they run eagerly.
    torch._dynamo.config.recompile_limit = 64
    for block in blocks:
        # Hooks stay outside: compiled code is not guarded on them, and only some blocks have an adapter.
        block.forward = torch.compile(block.forward)
