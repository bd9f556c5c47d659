import numpy as np
import pytest
import torch

from benchmarks.heat_maps import phantom
from medvlfm import Captioner, Study
from medvlfm.inference.heat_map import Occlusion
from medvlfm.inference.image_inputs import as_sample
from medvlfm.models.text.packed_text import PackedText
from tests.image_text_models import CHECKED, UNCHECKED, save_image_text_model


def sample_of(captioner, images):
    return as_sample(images, "", None, captioner.recipe, captioner.resize)


def test_a_words_odds_are_those_of_its_tokens(trained):
    captioner, words = Captioner.load(trained), ["Chest", "zebra", "side."]
    batch = captioner.load_batch([sample_of(captioner, phantom(0))], [0])
    template, model = captioner._predict._template, captioner.model
    text = PackedText.of([template.continued(template.prefix([0]), template.target(" ".join(words)))])
    with torch.no_grad():
        chances = model.caption_logits(model.visual_tokens(batch.images), text).softmax(1)
    odds = chances.gather(1, text.targets[:, None])[:-1, 0].logit()
    lengths = [len(template.vocabulary.encode(" " * bool(at) + word)) for at, word in enumerate(words)]
    expected = torch.stack([own.sum() for own in odds.split(lengths)])
    torch.testing.assert_close(
        captioner.evidence(batch, " ".join(words))(batch)[0], expected, atol=1e-3, rtol=0
    )


def test_a_model_without_words_has_one_map_whose_peak_is_the_only_thing_to_see(retriever):
    captioner, image = Captioner.load(retriever), np.full((64, 64), 60, np.uint8)
    image[10:22, 42:54] = 255
    maps = Occlusion(captioner, sample_of(captioner, image), "any text").heat_maps()
    row, column = divmod(maps.whole.argmax(), 8)
    assert (row in (1, 2), column in (5, 6), len(maps.words)) == (True, True, 0)


@pytest.mark.parametrize("kind", [*(kind for kind in CHECKED if "qwen" in kind), UNCHECKED])
def test_a_pretrained_model_has_a_map_for_each_word_and_image(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("medvlfm.inference.heat_map.MAX_WINDOWS", 3)
    monkeypatch.setattr("medvlfm.inference.heat_map.NOISE_ODDS", 0)
    captioner = Captioner.load(save_image_text_model(tmp_path, kind), {"runtime.precision": "fp32"})
    study = Study([phantom(0).resize((70, 30)), np.zeros((50, 21), np.uint8)], "Is there a mass?")
    maps = Occlusion(captioner, sample_of(captioner, study), "A mass.").heat_maps()
    assert maps.words.shape == (2, 2, 4, 4)
    assert maps.whole[0].max() > 100 * maps.whole[1].max()  # Nothing can change a blank.
