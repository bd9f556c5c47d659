import gc
import random
import shutil
import sys
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from medvlfm import cli
from medvlfm.commands.demo.phantoms import FINDINGS, draw_phantom, write_phantoms
from medvlfm.commands.prepare import prepare
from medvlfm.distributed.process_group import Ranks
from medvlfm.training.trainer import train
from tests import process_marker
from tests.scoring_models import write_scoring_models
from tests.support import tiny_kde, tiny_recipe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The models are too small for more, and idle threads spin on cores that other tests need.
torch.set_num_threads(1)


def pytest_configure(config):
    config.pluginmanager.register(process_marker)


def pytest_collection_finish():
    gc.freeze()  # Each collection would search all imported libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings would list what was not collected as leaks.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test, since a GPU's node may lack the packages that those need."""
    is_test = collection_path.match("test_*.py") and config.getoption("markexpr") == "gpu"
    return True if is_test and "mark.gpu" not in collection_path.read_text(encoding="utf-8") else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("java") and not shutil.which("java"):
        pytest.skip("METEOR needs Java")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEDVLFM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("MEDVLFM_FEATURE_CACHE", raising=False)
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one."""
    monkeypatch.setenv("MEDVLFM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def judges(tmp_path_factory):
    return write_scoring_models(tmp_path_factory.mktemp("judges"))


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(folder, {"train": 13, "valid": 2, "test": 5})
    # Unequal lengths, so that a loss that is not weighted by tokens shows.
    table = folder / "train_captions.csv"
    header, *rows = table.read_text().splitlines()
    table.write_text(
        "\n".join([header, *(row + " no change" * (at % 5) ** 2 for at, row in enumerate(rows))])
    )
    concepts = ["C0040405;C1", "C1306645;C0817096", "C1"]
    for split, count in (("train", 13), ("valid", 2), ("test", 5)):
        rows = (f"phantom_{split}_{at:04d},{concepts[at % 3]}\n" for at in range(count))
        (folder / f"{split}_concepts.csv").write_text("ID,CUIs\n" + "".join(rows))
    return folder


@pytest.fixture(scope="session")
def shards(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    prepare(phantoms, folder, shard_size=4)
    return folder


@pytest.fixture(scope="session")
def studies(tmp_path_factory):
    """Shards of 16, 2 and 5 questions on one to three images. Some share images, or have two answers."""
    folder, rng = tmp_path_factory.mktemp("studies"), random.Random(0)
    rows = ["Image,Study,Split,Question,Answer"]
    for split, count in (("train", 16), ("valid", 2), ("test", 5)):
        for number in range(count):
            study, question = f"{split}{number // 2}", f"Question {number}: what{' else' * (number % 4)}?"
            answers = rng.sample(["yes", "a cyst on the left", "no", "two of them"], 1 + (number % 3 == 0))
            for view in range(1 + number // 2 % 3):
                draw_phantom(rng.choice(FINDINGS), "left", rng).save(folder / f"{study}_{view}.png")
                rows += [f"{study}_{view}.png,{study},{split},{question},{answer}" for answer in answers]
    (folder / "questions.csv").write_text("\n".join(rows))
    prepare(folder, shards := tmp_path_factory.mktemp("shards"), shard_size=4)
    return shards


@pytest.fixture(scope="session")
def trained(shards, tmp_path_factory):
    """A finished run of 8 steps. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("run")
    train(tiny_recipe("train.save_every=3", "runtime.keep_checkpoints=9"), shards, folder, Ranks())
    return folder


@pytest.fixture(scope="session")
def retriever(shards, tmp_path_factory):
    """The same for KDE."""
    folder = tmp_path_factory.mktemp("kde")
    train(tiny_kde("train.save_every=3", "runtime.keep_checkpoints=9"), shards, folder, Ranks())
    return folder


class Outcome(NamedTuple):
    failed: bool
    out: str
    err: str


@pytest.fixture
def medvlfm(monkeypatch, capsys):
    """Runs a command in this process. Any exception that would print a traceback fails the test."""
    monkeypatch.setattr(cli, "destroy_ranks", lambda: None)  # DeepSpeed cannot join a second process group.

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["medvlfm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return Outcome(bool(ending.value.code), *capsys.readouterr())

    return run
