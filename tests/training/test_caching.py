"""Features that are cached unasked, and in a folder that outlasts the jobs."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image

from medvlfm.commands.prepare import prepare
from medvlfm.data.feature_cache import FeatureCache, cache_key
from medvlfm.data.shards.shard_set import open_split
from medvlfm.distributed.process_group import Ranks
from medvlfm.models.vision import Tower
from medvlfm.runs.run import Run
from medvlfm.training.trainer import train
from tests.support import tiny_recipe
from tests.training.jobs import EVERY_CHECKPOINT, assert_same_run, copy_until, logged

UNCROPPED = ["data.crop_area=[1,1]", *EVERY_CHECKPOINT]
TRAIN, VALID = 13, 2
PROBE = 1


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that a tower gets, without the blank that measures it."""
    sizes, forward = [], Tower.forward

    def counting(tower, images):
        sizes.extend([len(images)] if not images.is_meta and images.any() else [])
        return forward(tower, images)

    monkeypatch.setattr(Tower, "forward", counting)
    return sizes


def test_each_image_meets_the_tower_once_and_a_full_disk_changes_no_bit(
    shards, tmp_path, encoded, monkeypatch, capsys
):
    train(tiny_recipe(*UNCROPPED), shards, tmp_path / "cached", Ranks())
    assert sum(encoded) == TRAIN + VALID
    assert not Run(tmp_path / "cached").features_path.exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    train(tiny_recipe(*UNCROPPED), shards, tmp_path / "full", Ranks())
    assert "lacks room" in capsys.readouterr().err
    assert sum(encoded) == TRAIN + VALID + 3 * TRAIN + 2 * VALID
    assert_same_run(tmp_path / "full", tmp_path / "cached")


def test_a_run_that_began_without_a_cache_resumes_without_one(shards, tmp_path):
    train(tiny_recipe(*UNCROPPED, "data.cache_features=false"), shards, tmp_path / "old", Ranks())
    copy_until(tmp_path / "old", tmp_path / "resumed", 6)
    train(tiny_recipe(*UNCROPPED), shards, tmp_path / "resumed", Ranks())
    assert_same_run(tmp_path / "resumed", tmp_path / "old")
    train(tiny_recipe(*UNCROPPED), shards, tmp_path / "cached", Ranks())
    assert logged(tmp_path / "cached", "loss") == pytest.approx(logged(tmp_path / "old", "loss"), abs=1e-5)


def test_a_random_crop_is_kept(shards, tmp_path, encoded):
    train(tiny_recipe("data.valid_split=null", "train.index_images=0"), shards, tmp_path, Ranks())
    assert sum(encoded) == 2 * TRAIN


def test_a_lasting_cache_serves_later_jobs_and_changes_no_bit(
    shards, tmp_path, encoded, monkeypatch, medvlfm
):
    train(tiny_recipe(*UNCROPPED), shards, tmp_path / "alone", Ranks())
    monkeypatch.setenv("MEDVLFM_FEATURE_CACHE", str(tmp_path / "features"))
    for name, images in {"first": TRAIN + VALID, "second": 0}.items():
        encoded.clear()
        train(tiny_recipe(*UNCROPPED), shards, tmp_path / name, Ranks())
        assert sum(encoded) == PROBE + images
        assert_same_run(tmp_path / name, tmp_path / "alone")
    encoded.clear()
    scoring = ["--data", shards, "--split", "valid", "--metrics", "rouge1"]
    assert not medvlfm("evaluate", tmp_path / "second", *scoring).failed
    assert sum(encoded) == PROBE
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "features").glob("*/*/*"))


@pytest.mark.parametrize("other", ["seed=7", "model.towers.0.layer=-2", "model.towers.0.mean=[0.1,0.2,0.3]"])
def test_other_towers_never_get_a_lasting_caches_features(shards, tmp_path, monkeypatch, other):
    """The seed decides these towers' weights."""
    keys = [*UNCROPPED, "data.valid_split=null", "model.towers.0.layer=-1"]
    train(tiny_recipe(*keys, other), shards, tmp_path / "alone", Ranks())
    monkeypatch.setenv("MEDVLFM_FEATURE_CACHE", str(tmp_path / "features"))
    train(tiny_recipe(*keys), shards, tmp_path / "first", Ranks())
    train(tiny_recipe(*keys, other), shards, tmp_path / "other", Ranks())
    assert len(list((tmp_path / "features").iterdir())) == 2
    assert_same_run(tmp_path / "other", tmp_path / "alone")


def test_questions_and_their_control_bring_an_image_to_the_tower_once(studies, tmp_path, encoded, medvlfm):
    split, answers, counts = open_split(studies, "test"), [], []
    for key in ("null", "false"):
        folder = tmp_path / key
        train(tiny_recipe("data.valid_split=null", f"data.cache_features={key}"), studies, folder, Ranks())
        encoded.clear()
        scoring = ["--data", studies, "--split", "test", "--metrics", "rouge1", "--json"]
        scores = json.loads(medvlfm("evaluate", folder, *scoring, "runtime.caption_batch=2").out)
        (made,) = Run(folder).evaluations_path.iterdir()
        assert not (made / "cached-features").exists()
        answers.append(((made / "captions.csv").read_text(), scores["other_images"]))
        counts.append(sum(encoded))
    assert answers[0] == answers[1]
    assert counts[0] == PROBE + len({image for at in range(len(split)) for image in split[at].images})
    assert counts[1] > counts[0]


def test_a_grey_copy_of_the_shards_has_other_keys(tmp_path):
    colour, keys = (
        Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype="uint8")),
        [],
    )
    for mode in ("RGB", "L"):
        (source := tmp_path / mode).mkdir()
        colour.convert(mode).save(source / "a.png")
        (source / "captions.csv").write_text("File,Caption,Split\na.png,A lesion.,train\n")
        prepare(source, tmp_path / f"{mode}-shards")
        keys.append(cache_key(open_split(tmp_path / f"{mode}-shards", "train")[0].images[0]))
    assert keys[0] != keys[1]


def test_a_cache_of_unknown_size_leaves_half_of_the_free_space(tmp_path, monkeypatch):
    def usage(_):
        return namedtuple("Usage", "free")(10_000 - sum(path.stat().st_size for path in tmp_path.glob("*/*")))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    cache = FeatureCache.of_unknown_size(tmp_path, torch.float32)
    for key in "abcdef":
        cache.write([key], [torch.ones(1, 1, 500)], [(8, 8)])
    assert [key for key in "abcdef" if cache.read(key)] == ["a", "b", "c"]
