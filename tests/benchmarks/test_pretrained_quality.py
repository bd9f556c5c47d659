import json
import sys

from benchmarks import pretrained_quality, quality
from medvlfm.commands.train import train
from medvlfm.data.shards.shard_set import open_split
from tests.image_text_models import save_image_text_model


def test_four_systems_are_compared_on_a_share_of_the_data(phantoms, tmp_path, monkeypatch):
    def in_this_process(name, words, out, _ranks):
        train(words[0], words[1:], str(out / "shards"), out / name, None)

    save_image_text_model(model := tmp_path / "model", "idefics3")
    monkeypatch.setattr(quality, "train", in_this_process)
    monkeypatch.setattr(quality, "METRICS", {"rouge1": "ROUGE-1"})
    monkeypatch.setenv("MEDVLFM_FEATURE_CACHE", str(tmp_path / "features"))
    options = [f"--data={phantoms}", f"--out={tmp_path}", f"--model={model}", "--share=0.5"]
    monkeypatch.setattr(sys, "argv", ["", *options, "train.epochs=1", "decode.max_new_tokens=4"])
    pretrained_quality.main()
    assert [len(open_split(tmp_path / "shards", name)) for name in ("train", "valid", "test")] == [7, 1, 5]
    results = json.loads((tmp_path / "test.json").read_bytes())
    assert {name: result.get("against", {}).get("system") for name, result in results.items()} == {
        "Untuned": None,
        "Untuned, retrieving": "Untuned",
        "Tuned": "Untuned",
        "Tuned, retrieving": "Tuned",
    }
    assert len(list((tmp_path / "features").iterdir())) == 1  # Training and scoring agree on the tower.
