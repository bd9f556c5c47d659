"""Draws captions token by token. The random numbers come from outside, so an image's are its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from medvlfm.config import DecodeConfig
from medvlfm.decoding.steps import Decoder, constrain, fill_gaps

# The long tail holds little besides mistakes.
CHOICES = 50


def _uniform(seed: int, rows: int, steps: int) -> np.ndarray:
    # NumPy keeps raw bit streams stable between versions, but not its distributions.
    return (np.random.PCG64(seed).random_raw((rows, steps)) >> 40).astype(np.float32) / 2**24


@torch.no_grad()
def sample(
    decoder: Decoder,
    prefix: Tensor,
    is_visual: Tensor,
    stop: int,
    config: DecodeConfig,
    seeds: Sequence[int],
    bonus: Tensor | None = None,
) -> list[list[list[int]]]:
    """`config.samples` continuations of each prefix, each with its stop token if it reached one.

    `bonus` is [images, samples or 1, vocabulary].
    """
    rows, limit, device = config.samples, config.max_new_tokens, prefix.device
    draws = torch.from_numpy(np.stack([_uniform(seed, rows, limit) for seed in seeds])).to(device)
    logits, cache = decoder.prefill(prefix, is_visual, rows, limit - 1)
    results: list[list[list[int]]] = [[] for _ in prefix]
    images = torch.arange(len(prefix), device=device)
    history = torch.empty(len(prefix), rows, 0, dtype=torch.long, device=device)

    for step in range(limit):
        scores = logits.expand(-1, rows, -1).log_softmax(-1, dtype=torch.float32)
        constrain(scores, history, stop, config, None if bonus is None else bonus[images])
        scores, choices = scores.topk(min(CHOICES, scores.shape[-1]))
        bounds = (scores / config.temperature).softmax(-1).cumsum(-1)
        chosen = (bounds < draws[images, :, step, None] * bounds[..., -1:]).sum(-1, keepdim=True)
        history = torch.cat([history, choices.gather(-1, chosen)], -1)
        done = (history == stop).any(-1).all(-1) | (step == limit - 1)
        if done.any():
            for image, captions in zip(images[done].tolist(), history[done].tolist(), strict=True):
                results[image] = [row[: row.index(stop) + 1] if stop in row else row for row in captions]
            if not len(left := fill_gaps(done)):
                break
            images, history = images[left], history[left]
            cache.keep(left)
        parents = torch.arange(rows, device=device).expand(len(images), -1)
        logits = decoder.step(history[..., -1], parents, cache)
    return results


def as_drawn(
    logits: Tensor, drawn: Sequence[Sequence[int]], stop: int, config: DecodeConfig, bonus: Tensor | None
) -> Tensor:
    """The scores that `sample` drew these captions from, given their [tokens, vocabulary] logits end to end.

    The penalties and the [captions, vocabulary] `bonus` enter as constants.
    """
    with torch.no_grad():
        tokens = pad_sequence([torch.tensor(row) for row in drawn], batch_first=True).to(logits.device)
        lengths = torch.tensor(list(map(len, drawn)))
        starts, scores = lengths.cumsum(0) - lengths, logits.log_softmax(-1)
        for step in range(tokens.shape[1]):
            (rows,) = (lengths > step).nonzero(as_tuple=True)
            own = scores[starts[rows] + step, None]
            constrain(
                own, tokens[rows, None, :step], stop, config, None if bonus is None else bonus[rows, None]
            )
            scores[starts[rows] + step] = own[:, 0]
    return (scores + (logits - logits.detach())) / config.temperature
