"""Run on several ranks: reports how much of a sharded language model the first one holds."""

import json
import sys
from dataclasses import replace

from medvlfm.loading.model import build_model
from medvlfm.loading.vocabularies import new_vocabulary
from medvlfm.models.captioner import PackedText
from medvlfm.runtime.blocks import repeated_blocks, size_of
from medvlfm.runtime.ranks import join, leave
from tests.support import CPU, random_pixels, tiny_recipe

if __name__ == "__main__":
    ranks, recipe = join(), tiny_recipe(*json.loads(sys.argv[-1]))
    model = build_model(recipe, new_vocabulary(recipe, []), replace(CPU, placement="sharded"))
    model.recompute_blocks()
    blocks, counts = repeated_blocks(model.llm.network), []

    def gathered():
        return sum(any(weight.numel() for weight in block.parameters()) for block in blocks)

    seen = {
        "share_after_loading": sum(weight.ds_tensor.numel() for weight in blocks.parameters())
        / size_of(blocks),
        "gathered_after_loading": gathered(),
    }
    for block in blocks:  # Recomputation runs this in backward too.
        block.mlp.register_forward_pre_hook(lambda *_: counts.append(gathered()))
    for _ in range(3):
        model.caption_loss(model.visual_tokens(random_pixels(1)), PackedText.of([[0, 5, 6]], 4)).backward()
    if ranks.first:
        print(json.dumps(seen | {"most_gathered_blocks": max(counts)}))
    leave()
