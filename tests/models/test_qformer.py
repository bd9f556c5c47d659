import torch
from transformers import Blip2QFormerConfig, Blip2QFormerModel

from medvlfm.config import QFormerConfig
from medvlfm.models.qformer import QFormer


def test_it_equals_blip2s():
    torch.manual_seed(0)
    ours = QFormer(QFormerConfig(queries=5, layers=3, width=32, heads=4), 24, 16).eval()
    sizes = {"hidden_size": 32, "intermediate_size": 128, "encoder_hidden_size": 24}
    theirs = Blip2QFormerModel(Blip2QFormerConfig(num_hidden_layers=3, num_attention_heads=4, **sizes)).eval()
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    pairs = [(ours.norm, theirs.layernorm)]
    for block, layer in zip(ours.blocks, theirs.encoder.layer, strict=True):
        pairs += [(block.up, layer.intermediate_query.dense), (block.down, layer.output_query.dense)]
        pairs += [(block.norm, layer.output_query.LayerNorm)]
        for mine, name in ((block.self_attention, "attention"), (block.cross_attention, "crossattention")):
            if other := getattr(layer, name, None):
                key, value = other.attention.key.state_dict(), other.attention.value.state_dict()
                mine.key_value.load_state_dict({part: torch.cat([key[part], value[part]]) for part in key})
                pairs += [(mine.query, other.attention.query), (mine.out, other.output.dense)]
                pairs += [(mine.norm, other.output.LayerNorm)]
    for mine, other in pairs:
        mine.load_state_dict(other.state_dict())
    features = torch.randn(2, 9, 24)
    expected = theirs(query_embeds=ours.queries.expand(2, -1, -1), encoder_hidden_states=features)
    torch.testing.assert_close(ours(features), ours.projection(expected.last_hidden_state))


def test_the_papers_size_has_the_papers_parameter_count():
    with torch.device("meta"):
        qformer = QFormer(QFormerConfig(), 1408 + 768, 2560)
    assert sum(weight.numel() for weight in qformer.parameters()) == 58_101_760
