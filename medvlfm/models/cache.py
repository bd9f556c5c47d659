"""The key-value cache of beam search.

An image has one row: its prefix once, then each step's beams side by side. A mask says which slots are a
beam's own ancestors, so reordering beams moves a few booleans and never the keys or values.
"""

import math

import torch
from torch import Tensor

from medvlfm.runtime.attention import Scoring, attend, causal_mask


class BeamCache:
    def __init__(
        self, images: int, prefix: int, beams: int, steps: int, device: torch.device, stride: int = 1
    ) -> None:
        """Attention's shapes change only every `stride` steps. Only `keep` moves its tensors."""
        self._prefix, self._beams, self._stride = prefix, beams, stride
        later = prefix + torch.arange(steps, device=device).repeat_interleave(beams)
        self._positions = torch.cat([torch.arange(prefix, device=device), later])
        self._visible = torch.empty(images, beams, len(self._positions), dtype=torch.bool, device=device)
        self._new_slots, self._new_positions = torch.empty(2, beams, dtype=torch.long, device=device)
        self._layers: dict[int, Tensor] = {}
        self.rewind()

    def rewind(self) -> None:
        """Makes it ready for a prefix."""
        self._steps = 0
        self._visible.copy_(self._positions < self._prefix)

    @property
    def positions(self) -> Tensor:
        """The positions of the tokens now entering the model."""
        return self._new_positions if self._steps else self._positions[: self._prefix]

    @property
    def reach(self) -> int:
        """How many slots attention reads."""
        steps = math.ceil(self._steps / self._stride) * self._stride
        return min(self._prefix + steps * self._beams, len(self._positions))

    def advance(self, parents: Tensor) -> None:
        """Makes room for one token a beam, where beam i continues the earlier beam `parents[:, i]`."""
        start = self._prefix + self._steps * self._beams
        torch.arange(start, start + self._beams, out=self._new_slots)
        self._new_positions.fill_(self._prefix + self._steps)
        self._visible.copy_(self._visible.take_along_dim(parents[..., None], 1))
        self._visible[..., start : start + self._beams].diagonal(dim1=1, dim2=2).fill_(True)
        self._steps += 1

    def keep(self, images: Tensor) -> None:
        """Row i becomes that of `images[i]`. Only rows that change are copied."""
        (moved,) = (images != torch.arange(len(images), device=images.device)).nonzero(as_tuple=True)
        self._visible, sources = self._visible[images], images[moved]
        for layer, stored in self._layers.items():
            stored[:, moved, :, : self.reach] = stored[:, sources, :, : self.reach]
            self._layers[layer] = stored[:, : len(images)]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Stores the new keys and values, and attends. All are [images, heads, new tokens, width]."""
        if layer not in self._layers:
            # A masked slot still counts as zero times its value, which must not be NaN.
            allocate = key.new_zeros if self._stride > 1 else key.new_empty
            self._layers[layer] = allocate(2, *key.shape[:2], len(self._positions), key.shape[3])
        keys, values = self._layers[layer][..., : self.reach, :]
        if not self._steps:
            keys[:], values[:] = key, value
            return attend(query, key, value, None, scoring)
        keys[:, :, self._new_slots], values[:, :, self._new_slots] = key, value
        mask = self._visible[:, None, :, : self.reach]
        if scoring.window is not None:
            mask = mask & causal_mask(self.positions, self._positions[: self.reach], scoring)
        return attend(query, keys, values, mask, scoring)
