"""Starts a Q-Former's self-attention and query norm from BERT's, as BLIP-2 and PCLmed-23 do."""

from typing import Any

import torch

from medvlfm.loading.sources import Source
from medvlfm.loading.weights import below, explaining_failure, fill, read_tensors
from medvlfm.models.qformer import QFormer


def start_from_bert(qformer: QFormer, name: str) -> None:
    with explaining_failure("model.qformer.init_from", name):
        stored = read_tensors(Source(name).weight_files())
        # The original checkpoints keep TensorFlow's names for a norm's weights.
        bert = {
            key.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
            for key, tensor in stored.items()
        }
        fill(qformer.norm, below(bert, "embeddings.LayerNorm."), name)
        block: Any
        for number, block in enumerate(qformer.blocks):
            theirs, ours = below(bert, f"encoder.layer.{number}.attention."), block.self_attention
            fill(ours.query, below(theirs, "self.query."), name)
            keys, values = below(theirs, "self.key."), below(theirs, "self.value.")
            fill(ours.key_value, {part: torch.cat([keys[part], values[part]]) for part in keys}, name)
            fill(ours.out, below(theirs, "output.dense."), name)
            fill(ours.norm, below(theirs, "output.LayerNorm."), name)
