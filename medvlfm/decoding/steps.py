"""What every search shares: the language model's interface, and the rules for the next token."""

from typing import Any, Protocol

import torch
from torch import Tensor

from medvlfm.config import DecodeConfig


class Decoder(Protocol):
    """A language model. Its cache offers `keep(images)`, which leaves only those, in that order."""

    def prefill(self, prefix: Tensor, is_visual: Tensor, beams: int, steps: int) -> tuple[Tensor, Any]: ...

    def step(self, tokens: Tensor, parents: Tensor, cache: Any) -> Tensor: ...


def fill_gaps(done: Tensor) -> Tensor:
    """The rows that go on. The last ones take the finished ones' places, so that the others need not move."""
    going_on = (~done).nonzero()[:, 0]
    rows, gaps = torch.arange(len(going_on), device=done.device), done[: len(going_on)]
    return rows.masked_scatter(gaps, going_on[going_on >= len(going_on)])


def constrain(scores: Tensor, history: Tensor, stop: int, config: DecodeConfig, bonus: Tensor | None) -> None:
    """Changes [images, rows, vocabulary] scores in place. A row earns a token's `bonus` only once."""
    used = scores.gather(-1, history)
    penalty = config.repetition_penalty
    scores.scatter_(-1, history, torch.where(used < 0, used * penalty, used / penalty))
    length, size = history.shape[-1], config.no_repeat_ngram
    if 0 < size <= length:
        ngrams = history.unfold(-1, size, 1)
        would_repeat = (ngrams[..., :-1] == history[..., None, length - size + 1 :]).all(-1)
        scores.scatter_add_(-1, ngrams[..., -1], torch.where(would_repeat, -torch.inf, 0.0))
    if length < config.min_new_tokens:
        scores[..., stop] = -torch.inf
    if bonus is not None:
        scores += bonus.expand_as(scores).scatter(-1, history, 0.0)
