"""The same model from stock parts: padded batches, transformers' attention and Q-Former, and `generate`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Blip2QFormerConfig, Blip2QFormerModel

from medvlfm.builders.towers.from_transformers import TransformersTower
from medvlfm.config.caption import SearchConfig
from medvlfm.config.vlm import VlmRecipe
from medvlfm.models.text.template import Template
from medvlfm.models.text.vocabulary import Vocabulary
from medvlfm.utils.modules import repeated_blocks


def stock_qformer(ours: Any) -> Blip2QFormerModel:
    """With our Q-Former's weights."""
    first = ours.blocks[0]
    crossing = [at for at, block in enumerate(ours.blocks) if block.cross_attention]
    config = Blip2QFormerConfig(
        num_hidden_layers=len(ours.blocks),
        num_attention_heads=first.self_attention.heads,
        hidden_size=first.up.in_features,
        intermediate_size=first.up.out_features,
        encoder_hidden_size=first.cross_attention.key_value.in_features,
        cross_attention_frequency=[*crossing, len(ours.blocks)][1],
        hidden_dropout_prob=first.dropout.p,
        attention_probs_dropout_prob=first.dropout.p,
    )
    theirs = Blip2QFormerModel(config)
    pairs = [(ours.norm, theirs.layernorm)]
    for block, layer in zip(ours.blocks, theirs.encoder.layer, strict=True):
        pairs += [(block.up, layer.intermediate_query.dense), (block.down, layer.output_query.dense)]
        pairs += [(block.norm, layer.output_query.LayerNorm)]
        for mine, name in ((block.self_attention, "attention"), (block.cross_attention, "crossattention")):
            if other := getattr(layer, name, None):
                for half, linear in enumerate((other.attention.key, other.attention.value)):
                    linear.load_state_dict(
                        {k: v.chunk(2)[half] for k, v in mine.key_value.state_dict().items()}
                    )
                pairs += [(mine.query, other.attention.query), (mine.out, other.output.dense)]
                pairs += [(mine.norm, other.output.LayerNorm)]
    for mine, other in pairs:
        other.load_state_dict(mine.state_dict())
    return theirs


def _adapt(adapter: Any, queries: int, _block: nn.Module, _inputs: Any, hidden: Tensor) -> Tensor:
    if hidden.shape[1] == 1:  # `generate` feeds one text token at a time.
        return hidden + adapter.text(hidden)
    visual = (adapter.visual or adapter.text)(hidden[:, :queries])
    return hidden + torch.cat([visual, adapter.text(hidden[:, queries:])], 1)


def caption_tokens(vocabulary: Vocabulary, recipe: VlmRecipe, caption: str) -> list[int]:
    """With the tokens before it, and EOS."""
    template = Template(vocabulary, recipe.data, recipe.model.qformer.queries)
    return [*(prefix := template.prefix([])), *template.cut_target(caption, len(prefix))]


class StockCaptioner(nn.Module):
    """Takes over a model that `build_vlm` made. Its frozen networks are the libraries' own, untuned."""

    def __init__(self, ours: Any, attention: str) -> None:
        super().__init__()
        self.towers, self.fusion, self.llm = ours.towers, ours.fusion, ours.llm.network
        self.queries, self.projection = ours.connector.queries, ours.connector.projection
        self.qformer, self.adapters = stock_qformer(ours.connector).to(self.queries.device), ours.llm.adapters
        self.llm.set_attn_implementation(attention)
        for number, block in enumerate(repeated_blocks(self.llm)):
            block._forward_hooks.clear()
            if str(number) in self.adapters:
                hook = partial(_adapt, self.adapters[str(number)], len(self.queries))
                block.register_forward_hook(hook)
        for tower in self.towers:
            network = tower.network
            if isinstance(tower, TransformersTower):
                repeated_blocks(network)[-1]._forward_hooks.clear()
                network.set_attn_implementation(attention)
                network.layernorm = nn.Identity()
            else:
                network.norm = nn.Identity()

    def cast_weights(self, dtype: torch.dtype) -> None:
        for weight in self.parameters():
            weight.data = weight.to(dtype)

    def visual_tokens(self, pixels: Tensor) -> Tensor:
        images, features = pixels.permute(0, 3, 1, 2) / 255, []
        with torch.no_grad():
            for tower in self.towers:
                resized = images
                if images.shape[-1] != tower.size:
                    resized = F.interpolate(images, tower.size, mode="bilinear", antialias=True)
                inputs = ((resized - tower.mean) / tower.std).to(self.queries.dtype)
                features.append(self._encode(tower, inputs)[:, 1:])
        queries = self.queries.expand(len(pixels), -1, -1)
        return self.projection(self.qformer(queries, encoder_hidden_states=self.fusion(features))[0])

    def _encode(self, tower: Any, inputs: Tensor) -> Tensor:
        if not isinstance(tower, TransformersTower):
            return tower.network.forward_features(inputs)
        return tower.network(inputs)[0]

    def forward(self, pixels: Tensor, tokens: Tensor, word_loss: float) -> tuple[Tensor, Tensor]:
        """The summed objective and caption loss. `tokens` is padded with -100."""
        visual, inputs, targets = self.visual_tokens(pixels), tokens[:, :-1], tokens[:, 1:]
        embeddings = torch.cat([visual, self.llm.get_input_embeddings()(inputs.clamp(min=0))], 1)
        # Padding follows the tokens, so causal attention needs no mask and can use its fastest kernel.
        logits = self.llm(inputs_embeds=embeddings, use_cache=False, logits_to_keep=inputs.shape[1]).logits
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        if not word_loss:
            return loss, loss
        words = self.llm.get_output_embeddings()(visual.mean(1)).float().log_softmax(-1)
        return loss - word_loss * (words.gather(1, targets.clamp(min=0)) * (targets >= 0)).sum(), loss

    @torch.no_grad()
    def generate(self, pixels: Tensor, start: int, stop: int, decode: SearchConfig) -> list[list[int]]:
        visual = self.visual_tokens(pixels)
        opening = self.llm.get_input_embeddings()(torch.full((len(pixels), 1), start, device=pixels.device))
        prefix, processors = torch.cat([visual, opening], 1), []
        if decode.word_bonus:
            chances = self.llm.get_output_embeddings()(visual.mean(1)).float().softmax(-1)
            bonus = decode.word_bonus * (1 - (1 - chances) ** decode.max_new_tokens)
            bonus[:, stop] = 0
            bonus = bonus.repeat_interleave(decode.beams, 0)
            processors.append(lambda history, scores: scores + bonus.scatter(1, history, 0.0))
        return self.llm.generate(
            inputs_embeds=prefix,
            attention_mask=torch.ones_like(prefix[..., 0], dtype=torch.long),
            logits_processor=processors,
            num_beams=decode.beams,
            min_new_tokens=decode.min_new_tokens,
            max_new_tokens=decode.max_new_tokens,
            repetition_penalty=decode.repetition_penalty,
            length_penalty=decode.length_penalty,
            no_repeat_ngram_size=decode.no_repeat_ngram,
            eos_token_id=stop,
            pad_token_id=stop,
        ).tolist()
