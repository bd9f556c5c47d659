import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from medvlfm.config import DecodeConfig
from medvlfm.decoding import replayed
from medvlfm.decoding.beam import beam_search
from medvlfm.runtime.graphs import recorder
from tests.plain import LANGUAGE_MODELS
from tests.support import tiny_model, tiny_recipe, with_llm

FAMILIES = LANGUAGE_MODELS | {"gpt_pangu": {"hidden_size": 32, "num_layers": 3, "num_heads": 4}}


def traced(work):
    """Like a CUDA graph, a trace replays kernels on the same tensors, and cannot read a value."""
    graph = make_fx(work)()
    assert not [node for node in graph.graph.nodes if "lift_fresh" in str(node.target)], (
        "a copy from the host"
    )
    return graph


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FAMILIES)
def test_replayed_steps_give_the_same_tokens_batch_after_batch(name, device, monkeypatch):
    monkeypatch.setattr(replayed, "STEPS_A_RECORDING", 8)
    options = FAMILIES[name] | {"tie_word_embeddings": False}
    recipe = with_llm(
        tiny_recipe(), name=name, weights="random", options=options, learn_vocabulary=257, vocabulary=None
    )
    llm, recordings = tiny_model(recipe, rows=24).to(device).llm, []

    def counting_recorder():
        record = recorder() if device == "cuda" else traced
        return lambda work: recordings.append(replay := record(work)) or (replay is not work and replay)

    decoder, lengths = replayed.ReplayedDecoder(llm, counting_recorder), set()
    config = DecodeConfig(min_new_tokens=1, max_new_tokens=14, length_penalty=0.5, repetition_penalty=1.2)
    for images in (6, 6, 6, 2):
        prefix, is_visual = (
            torch.randn(images, 5, llm.width, device=device),
            torch.arange(5, device=device) < 4,
        )
        expected = beam_search(llm, prefix, is_visual, 1, config)
        assert beam_search(decoder, prefix, is_visual, 1, config) == expected
        lengths |= {len(beams[0]) for beams in expected}
    assert 2 <= len(recordings) <= 4
    assert len(lengths) > 1
