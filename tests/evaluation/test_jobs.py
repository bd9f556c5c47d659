import gc
import json
import shutil
import signal

import pytest
import transformers

from medvlfm import Captioner
from medvlfm.errors import UserError
from medvlfm.metrics.cider import Cider
from medvlfm.runtime.ranks import Ranks
from medvlfm.training.job import train
from tests.support import needs_java, tiny_recipe
from tests.training.jobs import logged


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))


@pytest.fixture
def batches(monkeypatch):
    """The size of each captioned batch. The third is interrupted."""
    sizes, caption = [], Captioner.caption_pixels

    def counted(self, pixels, details):
        sizes.append(len(pixels))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return caption(self, pixels, details)

    monkeypatch.setattr(Captioner, "caption_pixels", counted)
    return sizes


def test_an_interrupted_evaluation_continues_where_it_stopped(medvlfm, run, shards, batches):
    arguments = [
        "evaluate",
        run,
        "--data",
        shards,
        "--split=train",
        "--metrics=cider",
        "runtime.caption_batch=3",
    ]
    assert medvlfm(*arguments).failed
    (journal,) = run.glob("evaluations/*/.captions-0.jsonl")
    journal.write_text(journal.read_text() + '\n[[6, "half a li')
    resumed = medvlfm(*arguments)
    assert "6 of 13 captions are already" in resumed.err
    assert medvlfm(*arguments).out == resumed.out
    assert batches == [3, 3, 3, 3, 2, 2]
    captions = journal.with_name("captions.csv").read_text()
    shutil.rmtree(run / "evaluations")
    assert medvlfm(*arguments).out == resumed.out
    assert journal.with_name("captions.csv").read_text() == captions


@pytest.mark.parametrize("change", ["decode.beams=2", "runtime.precision=bf16", "--split=valid"])
def test_captions_made_another_way_are_not_reused(medvlfm, run, shards, batches, change):
    arguments = ["evaluate", run, "--data", shards, "--split=test", "--metrics=rouge1"]
    assert not medvlfm(*arguments).failed
    assert not medvlfm(*arguments, change).failed
    assert len(batches) == 2


def test_a_metric_that_fails_costs_neither_the_captions_nor_the_others(
    medvlfm, run, shards, judges, tmp_path
):
    broken = shutil.copytree(judges.bleurt, tmp_path / "broken")
    (broken / "pytorch_model.bin").write_text("cut short")
    outcome = medvlfm("evaluate", run, "--data", shards, "--metrics", f"bleurt:{broken},rouge1", "--json")
    assert outcome.failed
    assert list(json.loads(outcome.out)["metrics"]) == ["rouge1"]
    (folder,) = run.glob("evaluations/valid-step-*")
    assert len((folder / "captions.csv").read_text().splitlines()) == 1 + 2
    assert json.loads((folder / "scores.jsonl").read_text()) == json.loads(outcome.out)


@needs_java
def test_training_validates_on_all_eleven_and_keeps_no_scoring_model(trained, shards, judges, tmp_path):
    metrics = [
        f"train.metrics={','.join(judges.eleven)}",
        "train.select_by=refclipscore",
        "train.save_every=3",
    ]
    train(tiny_recipe(*metrics), shards, tmp_path, Ranks())
    scores = logged(tmp_path, "metrics", "validation.jsonl")
    assert list(map(len, scores)) == [11, 11]
    best = json.loads((tmp_path / "status.json").read_text())["best"]
    assert best["score"] == max(row[f"refclipscore:{judges.clip}"] for row in scores)
    assert logged(tmp_path, "loss") == logged(trained, "loss")
    gc.collect()
    kinds = (transformers.CLIPModel, transformers.DebertaModel, transformers.RemBertModel)
    assert not [thing for thing in gc.get_objects() if type(thing) in kinds]


def test_training_does_not_go_on_without_the_metric_that_selects(shards, judges, tmp_path):
    model, run = shutil.copytree(judges.bleurt, tmp_path / "model"), tmp_path / "run"
    (model / "pytorch_model.bin").write_text("cut short")
    recipe = tiny_recipe(f"train.select_by=bleurt:{model}")
    with pytest.raises(UserError, match=r"train.select_by: bleurt.*Step 4 is saved"):
        train(recipe, shards, run, Ranks())
    shutil.copy(judges.bleurt / "pytorch_model.bin", model)
    train(recipe, shards, run, Ranks())
    assert logged(run, "step", "validation.jsonl") == [4, 8]


def test_an_evaluation_interrupted_while_scoring_is_not_blocked_by_its_own_file(
    medvlfm, run, shards, tmp_path
):
    arguments = ["evaluate", run, "--data", shards, "--metrics=cider", "--out", tmp_path / "out.csv"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Cider, "measure", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert medvlfm(*arguments).failed
    assert not medvlfm(*arguments).failed
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 1 + 2
