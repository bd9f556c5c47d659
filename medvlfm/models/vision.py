"""Frozen vision towers, and the fusion of their features."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Tower(nn.Module, ABC):
    """A frozen encoder with its own resolution and normalisation. A library's subclass gives `encode`."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, size: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network, self.size = network.requires_grad_(False).eval(), size
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """Normalised images to [batch, patches, width]: a square grid, row by row, with no class token."""

    def train(self, mode: bool = True) -> "Tower":
        """Dropout and batch statistics stay off while the rest of the model trains."""
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        """`images` is float [batch, 3, height, width], from 0 to 1."""
        if images.shape[-1] != self.size:
            images = F.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        return self.encode(((images - self.mean) / self.std).to(next(self.network.parameters()).dtype))


def resampling_matrix(source: int, target: int) -> Tensor:
    """The bicubic resize of a square grid, as a [target², source²] matrix.

    On CUDA, `F.interpolate` over many channels would take longer than the rest of a step.
    """
    identity = torch.eye(source**2).view(1, source**2, source, source)
    resized = F.interpolate(identity, (target, target), mode="bicubic", align_corners=False)
    return resized.view(source**2, target**2).T.contiguous()


class _Branch(nn.Module):
    resampling: Tensor | None

    def __init__(self, width: int, grid: int, target_grid: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        matrix = None if grid == target_grid else resampling_matrix(grid, target_grid)
        self.register_buffer("resampling", matrix, persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm(features)
        return features if self.resampling is None else self.resampling.to(features.dtype) @ features


class Fusion(nn.Module):
    """Normalises each tower's features, brings them to the finest grid and joins their channels."""

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        """`shapes` has each tower's number of patches and width."""
        super().__init__()
        finest = math.isqrt(max(patches for patches, _ in shapes))
        self.branches = nn.ModuleList(
            _Branch(width, math.isqrt(patches), finest) for patches, width in shapes
        )
        self.width = sum(width for _, width in shapes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([branch(part) for branch, part in zip(self.branches, features, strict=True)], -1)
