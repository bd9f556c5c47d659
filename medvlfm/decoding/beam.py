"""Batched beam search. It gives the tokens of `transformers`' `generate` for the same settings."""

import torch
from torch import Tensor
from torch.nn import functional as F

from medvlfm.config import DecodeConfig
from medvlfm.decoding.steps import Decoder, constrain, fill_gaps

NEVER = -1e9


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    prefix: Tensor,
    is_visual: Tensor,
    stop: int,
    config: DecodeConfig,
    bonus: Tensor | None = None,
) -> list[list[list[int]]]:
    """Each prefix's finished beams, best first. Each has its stop token if it reached one.

    A caption earns `bonus` [images, vocabulary] the first time that it uses each token.
    """
    beams, limit, device = config.beams, config.max_new_tokens, prefix.device
    logits, cache = decoder.prefill(prefix, is_visual, beams, limit - 1)
    results: list[list[list[int]]] = [[] for _ in prefix]
    images = torch.arange(len(prefix), device=device)
    history = torch.empty(len(prefix), 1, 0, dtype=torch.long, device=device)
    sums = torch.zeros(len(prefix), 1, device=device)
    finished_scores = torch.full((len(prefix), beams), NEVER, device=device)
    finished = torch.full((len(prefix), beams, limit), -1, device=device)

    for length in range(1, limit + 1):
        # `generate` penalises raw logits when there is one beam, and log-probabilities when there are more.
        scores = logits.float() if beams == 1 else logits.log_softmax(-1, dtype=torch.float32)
        constrain(scores, history, stop, config, None if bonus is None else bonus[images, None])
        scores += sums[..., None]
        # Each beam can stop only once, so twice the beams leave enough that go on.
        sums, places = scores.flatten(1).topk(2 * beams)
        parents, tokens = places // scores.shape[-1], places % scores.shape[-1]
        history = torch.cat([history.take_along_dim(parents[..., None], 1), tokens[..., None]], -1)
        ends = (tokens == stop) | (length == limit)

        new_scores = (sums / length**config.length_penalty).masked_fill(~ends, NEVER)[:, :beams]
        contenders = F.pad(history[:, :beams], (0, limit - length), value=-1)
        # Stable, so that a tie goes to the earlier caption, and an empty place stays empty.
        ranked = torch.cat([finished_scores, new_scores], 1).sort(descending=True, stable=True)
        finished_scores, kept = ranked.values[:, :beams], ranked.indices[:, :beams, None]
        finished = torch.cat([finished, contenders], 1).take_along_dim(kept, 1)

        sums, running = sums.masked_fill(ends, NEVER).topk(beams)
        history, parents = history.take_along_dim(running[..., None], 1), parents.gather(1, running)
        done = (sums[:, 0] / length**config.length_penalty <= finished_scores[:, -1]) | (length == limit)
        if done.any():
            for image, captions in zip(images[done].tolist(), finished[done].tolist(), strict=True):
                results[image] = [[token for token in caption if token >= 0] for caption in captions]
            if not len(left := fill_gaps(done)):
                break
            images, history, parents, sums, finished_scores, finished = (
                state[left] for state in (images, history, parents, sums, finished_scores, finished)
            )
            cache.keep(left)
        logits = decoder.step(history[..., -1], parents, cache)
    return results
