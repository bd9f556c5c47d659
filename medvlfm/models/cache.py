"""The key-value cache of beam search.

An image has one row: its prefix once, then each step's beams side by side. A mask says which slots are a
beam's own ancestors, so reordering beams moves a few booleans and never the keys or values.
"""

import torch
from torch import Tensor

from medvlfm.runtime.attention import Scoring, attend, causal_mask


class BeamCache:
    def __init__(self, images: int, prefix: int, beams: int, steps: int, device: torch.device) -> None:
        self._prefix, self._beams = prefix, beams
        later = prefix + torch.arange(steps, device=device).repeat_interleave(beams)
        self._positions = torch.cat([torch.arange(prefix, device=device), later])
        self._visible = (self._positions < prefix).repeat(images, beams, 1)
        self._layers: dict[int, Tensor] = {}
        self._start, self._stop = 0, prefix

    @property
    def positions(self) -> Tensor:
        """The positions of the tokens now entering the model."""
        return self._positions[self._start : self._stop]

    def advance(self, parents: Tensor) -> None:
        """Makes room for one token a beam, where beam i continues the earlier beam `parents[:, i]`."""
        self._start, self._stop = self._stop, self._stop + self._beams
        self._visible = self._visible.take_along_dim(parents[..., None], 1)
        self._visible[..., self._start : self._stop].diagonal(dim1=1, dim2=2).fill_(True)

    def keep(self, images: Tensor) -> None:
        self._visible = self._visible[images]
        for layer, stored in self._layers.items():
            kept = stored.new_empty(2, len(images), *stored.shape[2:])
            kept[..., : self._stop, :] = stored[:, images, :, : self._stop]
            self._layers[layer] = kept

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Stores the new keys and values, and attends. All are [images, heads, new tokens, width]."""
        if self._start == 0:
            self._layers[layer] = key.new_empty(2, *key.shape[:2], len(self._positions), key.shape[3])
        keys, values = self._layers[layer][..., : self._stop, :]
        keys[:, :, self._start :], values[:, :, self._start :] = key, value
        if self._start == 0:
            return attend(query, key, value, None, scoring)
        mask = self._visible[:, None, :, : self._stop]
        if scoring.window is not None:
            mask = mask & causal_mask(self.positions, self._positions[: self._stop], scoring)
        return attend(query, keys, values, mask, scoring)
