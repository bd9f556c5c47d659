"""Loads the language model and its vocabulary."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from medvlfm.config import LanguageModelConfig, Recipe
from medvlfm.errors import UserError
from medvlfm.loading.sources import explaining_failure, randomise, transformers_config, transformers_network
from medvlfm.models.vocabulary import Vocabulary, tidy

PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def new_vocabulary(recipe: Recipe, captions: Iterable[str]) -> Vocabulary:
    llm = recipe.model.llm
    if llm.learn_vocabulary:
        return Vocabulary.learn((tidy(caption, recipe.data) for caption in captions), llm.learn_vocabulary)
    with explaining_failure("model.llm", llm):
        return _own_vocabulary(llm)


def _own_vocabulary(llm: LanguageModelConfig) -> Vocabulary:
    tokenizer = AutoTokenizer.from_pretrained(llm.name, trust_remote_code=False)
    stop = tokenizer.eos_token_id
    # Without its files, a tokenizer loads all the same, and holds only special tokens.
    if stop is None or not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.tokenize("image"):
        raise ValueError("it has no usable tokenizer")
    start = stop if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return Vocabulary(tokenizer.backend_tokenizer, start, stop)


def load_network(recipe: Recipe, vocabulary: Vocabulary, dtype: torch.dtype) -> Any:
    llm = recipe.model.llm
    config = transformers_config(llm)
    if config.get_text_config() is not config:
        raise UserError(f"model.llm: {llm.name} is a multimodal model. Choose a text-only one.")
    _check_positions(recipe, config)
    for name, value in config.to_dict().items():
        if name.endswith(("dropout", "dropout_prob", "pdrop")) and isinstance(value, float | int):
            setattr(config, name, llm.dropout)
    if llm.weights == "random" and llm.learn_vocabulary:
        config.update({"vocab_size": len(vocabulary), "pad_token_id": None})
    network = transformers_network(AutoModelForCausalLM, llm, config, dtype)
    _check_attention(llm, network)
    if llm.weights == "random":
        randomise(network, recipe.seed)
    elif llm.learn_vocabulary:
        _transfer_embeddings(network, _own_vocabulary(llm), vocabulary)
    # The padding token often doubles as our start token, whose embedding must train.
    network.get_input_embeddings().padding_idx = None
    return network


def _check_positions(recipe: Recipe, config: Any) -> None:
    room = getattr(config, "max_position_embeddings", None)
    longest = max(recipe.data.max_tokens - 1, recipe.decode.max_new_tokens)
    if room is not None and recipe.model.qformer.queries + longest > room:
        raise UserError(
            f"{recipe.model.llm.name} has {room} positions, too few for {recipe.model.qformer.queries} "
            f"visual and {longest} text tokens. Lower data.max_tokens and decode.max_new_tokens."
        )


def _check_attention(llm: LanguageModelConfig, network: Any) -> None:
    """Any other way of mixing tokens would leak between packed captions."""
    layers = set(getattr(network.config, "layer_types", None) or ())
    has_state = any(isinstance(module, torch.nn.Conv1d) for module in network.modules())
    has_sinks = any(name.endswith(".sinks") for name, _ in network.named_parameters())
    causal = all(getattr(module, "is_causal", True) for module in network.modules())
    if not (causal and network.is_backend_compatible()) or has_state or layers - PLAIN_LAYERS or has_sinks:
        raise UserError(
            f"model.llm: {llm.name} does not use plain causal attention through transformers' attention "
            "interface. Choose another model, such as a GPT-2, OPT, Llama, Qwen, Mistral or Gemma."
        )


@torch.no_grad()
def _transfer_embeddings(network: Any, old: Vocabulary, new: Vocabulary) -> None:
    """A new token starts as the mean of the old tokens that spell it."""
    pieces = [old.encode(new.spell([token])) or [old.stop] for token in range(len(new))]

    def tables() -> list[torch.Tensor]:
        head = network.get_output_embeddings()
        return [network.get_input_embeddings().weight, *head.parameters()]

    transferred = [torch.stack([table[tokens].float().mean(0) for tokens in pieces]) for table in tables()]
    network.get_input_embeddings().padding_idx = None
    network.resize_token_embeddings(len(new), mean_resizing=False)
    for table, values in zip(tables(), transferred, strict=True):
        table.copy_(values)
