"""A decoder whose steps are recorded once and replayed. On a GPU, launching kernels is most of a step.

A recording needs fixed shapes and addresses. So one cache serves batch after batch, and a finished image
keeps its row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from medvlfm.models.cache import BeamCache
from medvlfm.models.language import LanguageModel
from medvlfm.runtime.graphs import Replay

# One recording serves this many steps, attending to a few empty slots.
STEPS_A_RECORDING = 32


class _Rows:
    """What stays in place for one shape of batch."""

    def __init__(self, images: int, prefix: int, beams: int, steps: int, device: torch.device) -> None:
        self.shape = images, prefix, beams, steps
        self.cache = BeamCache(*self.shape, device, STEPS_A_RECORDING)
        self.tokens, self.parents = torch.zeros(2, images, beams, dtype=torch.long, device=device)
        self.live = torch.arange(images, device=device)
        self.replays: dict[int, Replay] = {}

    def keep(self, images: Tensor) -> None:
        self.live = self.live[images]


class ReplayedDecoder:
    """The model's weights must stay in place for as long as this lives."""

    def __init__(self, llm: LanguageModel, new_recorder: Callable[[], Callable[[Replay], Replay]]) -> None:
        self._llm, self._new_recorder = llm, new_recorder
        self._rows: _Rows | None = None

    def prefill(self, prefix: Tensor, is_visual: Tensor, beams: int, steps: int) -> tuple[Tensor, _Rows]:
        shape = len(prefix), prefix.shape[1], beams, steps
        if self._rows is None or self._rows.shape != shape:
            self._rows, self._record = _Rows(*shape, prefix.device), self._new_recorder()
        rows = self._rows
        rows.cache.rewind()
        rows.live = torch.arange(len(prefix), device=prefix.device)
        return self._llm.read_prefix(prefix, is_visual, rows.cache), rows

    def step(self, tokens: Tensor, parents: Tensor, rows: _Rows) -> Tensor:
        rows.tokens[rows.live], rows.parents[rows.live] = tokens, parents
        llm, fixed_tokens, cache = self._llm, rows.tokens, rows.cache
        cache.advance(rows.parents)
        if cache.reach not in rows.replays:
            rows.replays[cache.reach] = self._record(lambda: llm.read_tokens(fixed_tokens, cache))
        return rows.replays[cache.reach]()[rows.live]
