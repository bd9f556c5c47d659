"""Finds a network's repeated blocks, and compiles them."""

from collections.abc import Iterable

import torch
from torch import nn


def repeated_blocks(network: nn.Module) -> nn.ModuleList | nn.Sequential:
    """The stack that holds most of the weights, whatever the architecture calls it."""
    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Equal blocks share one graph, so the time to compile does not grow with depth."""
    for block in blocks:
        # Hooks stay outside: compiled code is not guarded on them, and only some blocks have an adapter.
        block.forward = torch.compile(block.forward)
