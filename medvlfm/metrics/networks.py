"""Runs a scoring model in fp32, on batches of texts of similar length."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from medvlfm.loading.sources import Source
from medvlfm.loading.transformers_models import load_pretrained
from medvlfm.runtime.device import own_device
from medvlfm.runtime.frozen import can_pack, replace_products
from medvlfm.runtime.ranks import Ranks

# A CPU is at full speed on a few texts, and those need little padding.
TOKENS_A_THREAD, TOKENS_A_GPU = 160, 16384


class Network:
    def __init__(self, model_class: Any, source: Source, config: Any, ranks: Ranks, **options: Any) -> None:
        self.device = own_device(ranks)
        self.model = load_pretrained(model_class, source, config, torch.float32, **options).to(self.device)
        if can_pack(self.device, torch.float32):
            replace_products(self.model, "packed", backward=False)

    def run(self, forward: Callable[..., Tensor], *inputs: np.ndarray) -> np.ndarray:
        # cuDNN would round a convolution's inputs to TF32.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=False):
            return forward(*(torch.from_numpy(array).to(self.device) for array in inputs)).cpu().numpy()

    def on_texts(
        self, forward: Callable[[Tensor, Tensor], Tensor], texts: Sequence[Sequence[int]], padding: int
    ) -> list[np.ndarray]:
        """Each text's row of `forward(tokens, mask)`. Equal texts run once."""
        budget = TOKENS_A_GPU if self.device.type == "cuda" else TOKENS_A_THREAD * torch.get_num_threads()
        waiting = sorted(dict.fromkeys(map(tuple, texts)), key=len, reverse=True)
        results: dict[tuple[int, ...], np.ndarray] = {}
        while waiting:
            longest = len(waiting[0])
            batch, waiting = waiting[: (size := max(1, budget // longest))], waiting[size:]
            tokens = np.array([(*text, *[padding] * (longest - len(text))) for text in batch])
            mask = (np.arange(longest) < np.array([[len(text)] for text in batch])).astype(np.int64)
            results.update(zip(batch, self.run(forward, tokens, mask), strict=True))
        return [results[tuple(text)] for text in texts]
