"""A frozen Hugging Face causal language model with adapters, run packed or from our cache."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface

from medvlfm.config import AdapterConfig
from medvlfm.models.adapters import Adapter
from medvlfm.models.cache import BeamCache
from medvlfm.runtime.attention import Packing, Scoring, attend_packed
from medvlfm.runtime.blocks import repeated_blocks

ATTENTION_NAME = "medvlfm"


class _Pass(NamedTuple):
    """What one forward pass carries, as a keyword, to every block and attention layer."""

    layout: Packing | BeamCache
    is_visual: Tensor | None
    kernel: str


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    medvlfm_pass: _Pass,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, dropout, sliding_window, softcap)
    layout = medvlfm_pass.layout
    if isinstance(layout, BeamCache):
        return layout.attend(module.layer_idx, query, key, value, scoring).transpose(1, 2).contiguous(), None
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return attend_packed(medvlfm_pass.kernel, query, key, value, layout, scoring)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention)


def _adapt(adapter: Adapter, _block: nn.Module, _args: Any, keywords: dict[str, Any], output: Any) -> Any:
    is_visual = keywords["medvlfm_pass"].is_visual
    if isinstance(output, tuple):
        return adapter(output[0], is_visual), *output[1:]
    return adapter(output, is_visual)


class LanguageModel(nn.Module):
    def __init__(self, network: Any, adapters: AdapterConfig, kernel: str) -> None:
        super().__init__()
        self.network, self.kernel = network.requires_grad_(False), kernel
        network.set_attn_implementation(ATTENTION_NAME)
        for weight in self.embedding_weights().values():
            weight.requires_grad_(True)
        self.width: int = network.get_input_embeddings().weight.shape[1]
        self.adapters = nn.ModuleDict()
        for number, block in enumerate(repeated_blocks(network)):
            if adapters.kind != "none" and number % adapters.every == 0:
                adapter = self.adapters[str(number)] = Adapter(adapters, network.config.hidden_size)
                block.register_forward_hook(partial(_adapt, adapter), with_kwargs=True)

    def embedding_weights(self) -> dict[str, nn.Parameter]:
        """Under names of our own, so that checkpoints outlive a renaming in transformers."""
        tokens, head = self.network.get_input_embeddings().weight, self.head_weight
        return {"tokens": tokens} if head is tokens else {"tokens": tokens, "head": head}

    @property
    def head_weight(self) -> nn.Parameter:
        return self.network.get_output_embeddings().weight

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.get_input_embeddings()(tokens)

    def forward(self, embeddings: Tensor, packing: Packing, is_visual: Tensor, scored: Tensor) -> Tensor:
        """Logits at the `scored` places of packed [tokens, width] embeddings."""
        return self._logits(embeddings[None], packing, is_visual, scored)[0]

    def prefill(self, prefix: Tensor, is_visual: Tensor, beams: int, steps: int) -> tuple[Tensor, BeamCache]:
        """The first token's [images, 1, vocabulary] logits, and a cache with room for `steps` more."""
        cache = BeamCache(len(prefix), prefix.shape[1], beams, steps, prefix.device)
        return self._logits(prefix, cache, is_visual, 1), cache

    def step(self, tokens: Tensor, parents: Tensor, cache: BeamCache) -> Tensor:
        """[images, beams, vocabulary] logits after each beam's new token."""
        cache.advance(parents)
        return self._logits(self.embed(tokens), cache, None, tokens.shape[1])

    def _logits(
        self, embeddings: Tensor, layout: Packing | BeamCache, is_visual: Tensor | None, scored: Tensor | int
    ) -> Tensor:
        return self.network(
            inputs_embeds=embeddings,
            position_ids=layout.positions[None],
            use_cache=False,
            logits_to_keep=scored,
            medvlfm_pass=_Pass(layout, is_visual, self.kernel),
        ).logits
