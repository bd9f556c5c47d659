"""Batched beam search. It gives the tokens of `transformers`' `generate` for the same settings."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from medvlfm.config import DecodeConfig

NEVER = -1e9


class Decoder(Protocol):
    """A language model. Its cache offers `keep(images)`, which leaves only those, in that order."""

    def prefill(self, prefix: Tensor, is_visual: Tensor, beams: int, steps: int) -> tuple[Tensor, Any]: ...

    def step(self, tokens: Tensor, parents: Tensor, cache: Any) -> Tensor: ...


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    prefix: Tensor,
    is_visual: Tensor,
    stop: int,
    config: DecodeConfig,
    bonus: Tensor | None = None,
) -> list[list[int]]:
    """The best continuation of each prefix, with its stop token if it reached one.

    A caption earns `bonus` [images, vocabulary] the first time that it uses each token.
    """
    beams, limit, device = config.beams, config.max_new_tokens, prefix.device
    logits, cache = decoder.prefill(prefix, is_visual, beams, limit - 1)
    results: list[list[int]] = [[] for _ in prefix]
    images = torch.arange(len(prefix), device=device)
    history = torch.empty(len(prefix), 1, 0, dtype=torch.long, device=device)
    sums = torch.zeros(len(prefix), 1, device=device)
    # Of the finished captions, only the best one's tokens matter; the other scores decide when to stop.
    finished_scores = torch.full((len(prefix), beams), NEVER, device=device)
    best = torch.full((len(prefix), limit), -1, device=device)

    for length in range(1, limit + 1):
        scores = _next_token_scores(logits, history, stop, config).add_(sums[..., None])
        if bonus is not None:
            scores += bonus[images, None].expand_as(scores).scatter(-1, history, 0.0)
        # Each beam can stop only once, so twice the beams leave enough that go on.
        sums, places = scores.flatten(1).topk(2 * beams)
        parents, tokens = places // scores.shape[-1], places % scores.shape[-1]
        history = torch.cat([history.take_along_dim(parents[..., None], 1), tokens[..., None]], -1)
        ends = (tokens == stop) | (length == limit)

        new_scores = (sums / length**config.length_penalty).masked_fill(~ends, NEVER)[:, :beams]
        top_score, top = new_scores.max(1, keepdim=True)
        contender = F.pad(history.take_along_dim(top[..., None], 1)[:, 0], (0, limit - length), value=-1)
        best = torch.where(top_score > finished_scores[:, :1], contender, best)
        finished_scores = torch.cat([finished_scores, new_scores], 1).topk(beams).values

        sums, running = sums.masked_fill(ends, NEVER).topk(beams)
        history, parents = history.take_along_dim(running[..., None], 1), parents.gather(1, running)
        done = (sums[:, 0] / length**config.length_penalty <= finished_scores[:, -1]) | (length == limit)
        if done.any():
            for image, caption in zip(images[done].tolist(), best[done].tolist(), strict=True):
                results[image] = [token for token in caption if token >= 0]
            if not len(left := _fill_gaps(done)):
                break
            images, history, parents, sums, finished_scores, best = (
                state[left] for state in (images, history, parents, sums, finished_scores, best)
            )
            cache.keep(left)
        logits = decoder.step(history[..., -1], parents, cache)
    return results


def _fill_gaps(done: Tensor) -> Tensor:
    """The rows that go on. The last ones take the finished ones' places, so that the others need not move."""
    going_on = (~done).nonzero()[:, 0]
    rows, gaps = torch.arange(len(going_on), device=done.device), done[: len(going_on)]
    return rows.masked_scatter(gaps, going_on[going_on >= len(going_on)])


def _next_token_scores(logits: Tensor, history: Tensor, stop: int, config: DecodeConfig) -> Tensor:
    # `generate` penalises raw logits when there is one beam, and log-probabilities when there are more.
    scores = logits.float() if config.beams == 1 else logits.log_softmax(-1, dtype=torch.float32)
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
    return scores
