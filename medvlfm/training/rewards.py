"""From the scores of drawn captions to how strongly each is reinforced."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from medvlfm.metrics.protocols import clean_like_challenge

# A word that occurs this often, and ends a caption in less than this share of those times, cannot end one.
COMMON_WORD, RARE_ENDING = 50, 0.005
LOOP_WORDS = 3


class Flaws:
    """Metrics hardly mind a caption that loops or breaks off, and tuning would find that out."""

    def __init__(self, captions: Sequence[str]) -> None:
        texts = [text.split() for text in clean_like_challenge(captions)]
        uses = Counter(word for words in texts for word in words)
        endings = Counter(words[-1] for words in texts if words)
        self._dangling = {
            w for w, count in uses.items() if count >= COMMON_WORD and endings[w] < RARE_ENDING * count
        }

    def spoil(self, caption: str) -> bool:
        words = clean_like_challenge([caption])[0].split()
        runs = list(zip(*(words[at:] for at in range(LOOP_WORDS)), strict=False))
        stutters = re.search(r"(?:^| )(\S+(?: \S+)?) \1(?: |$)", " ".join(words))
        return not words or words[-1] in self._dangling or len(set(runs)) < len(runs) or bool(stutters)


def advantages(rewards: np.ndarray, flawed: np.ndarray) -> np.ndarray:
    """[images, samples], in deviations from the image's mean, so that a metric's scale does not matter."""
    # Metrics have no common zero, so a flaw costs just enough to rank below every sound sample.
    ranked = rewards - flawed * (np.ptp(rewards, axis=1, keepdims=True) * 1.1 + 1e-3)
    return (ranked - ranked.mean(1, keepdims=True)) / (ranked.std(1, keepdims=True) + 1e-6)
