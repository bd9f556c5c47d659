import json
import os
import shutil
import signal
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medvlfm.checkpoints.run import find_checkpoint
from medvlfm.errors import UserError
from medvlfm.runtime.ranks import Ranks
from medvlfm.training import job
from tests.support import TINY, deepspeed, finish, snapshot, start, tiny_recipe
from tests.training.jobs import copy_until


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def status(run):
    return json.loads((run / "status.json").read_text())


def test_frozen_weights_never_change_and_all_others_do(shards, tmp_path, monkeypatch):
    seen, build = {}, job.build_model

    def build_and_remember(*arguments):
        model = seen["model"] = build(*arguments)
        trainable = {weight.data_ptr() for weight in model.trainable_weights().values()}
        seen["frozen"] = {
            k: v.clone() for k, v in model.state_dict().items() if v.data_ptr() not in trainable
        }
        seen["trainable"] = {k: v.detach().cpu().clone() for k, v in model.trainable_weights().items()}
        return model

    monkeypatch.setattr(job, "build_model", build_and_remember)
    with_batch_norm = "model.towers=[{library: timm, name: test_resnet, size: 32, weights: random}]"
    job.train(tiny_recipe(with_batch_norm, "model.adapters.every=3"), shards, tmp_path, Ranks())

    torch.testing.assert_close(dict(seen["model"].state_dict()), seen["frozen"], atol=0, rtol=0)
    assert not any(hasattr(weight, "ds_id") for weight in seen["model"].parameters())
    _, checkpoint = find_checkpoint(f"{tmp_path}@last")
    assert checkpoint.manifest.shapes.keys() == seen["trainable"].keys()
    assert not [
        name for name, first in seen["trainable"].items() if torch.equal(checkpoint.weight(name), first)
    ]


def test_the_best_and_the_last_checkpoints_are_kept(shards, tmp_path):
    overrides = ["train.validate_every=1", "train.save_every=1", "train.select_by=bleu1", "train.lr=0.02"]
    job.train(tiny_recipe(*overrides, "runtime.keep_checkpoints=1"), shards, tmp_path, Ranks())
    _, best = max((row["metrics"]["bleu1"], row["step"]) for row in records(tmp_path / "validation.jsonl"))
    assert best < 8, "the best step must differ from the last for this to test anything"
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        f"step-{best:08d}",
        "step-00000008",
    ]
    assert find_checkpoint(tmp_path)[1].manifest.step == status(tmp_path)["best"]["step"] == best


def test_tensorboard_shows_each_step_once_after_a_resume(trained, shards, tmp_path):
    copy_until(trained, tmp_path / "run", step=3)
    job.train(tiny_recipe(), shards, tmp_path / "run", Ranks())
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    shown = {tag.removeprefix("train/") for tag in board.Tags()["scalars"]}
    assert shown >= {"loss", "lr", "lr_embeddings", "samples_per_second", "data_wait_seconds", "memory_gib"}
    losses = [row["loss"] for row in records(tmp_path / "run" / "log.jsonl")]
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(losses)
    assert [event.step for event in board.Scalars("valid/rouge1")] == [4, 8]
    assert (
        b"phantom_valid_0001" in board.Tensors("valid/captions/text_summary")[-1].tensor_proto.string_val[0]
    )


def test_a_finished_run_is_left_as_it_is(trained, shards):
    before = snapshot(trained)
    job.train(tiny_recipe(), shards, trained, Ranks())
    assert snapshot(trained) == before
    assert status(trained)["status"] == "finished"


def test_a_diverged_step_reaches_no_checkpoint(shards, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        job.train(tiny_recipe("train.lr=1e30", "train.save_every=1"), shards, tmp_path, Ranks())
    assert status(tmp_path)["status"] == "failed"
    _, checkpoint = find_checkpoint(f"{tmp_path}@last")
    assert all(checkpoint.weight(name).isfinite().all() for name in checkpoint.manifest.shapes)


def test_a_killed_job_resumes_by_the_same_command(shards, tmp_path, medvlfm):
    settings = [*TINY, "train.epochs=30", "train.save_every=5", "train.validate_every=50"]
    arguments = ["train", "demo", "--data", shards, "--out", tmp_path / "killed", *settings]
    process = start(*deepspeed(2), "medvlfm", *arguments)
    try:
        while not (tmp_path / "killed/checkpoints/step-00000005").exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGSTOP)
        assert "Another job is training" in medvlfm(*arguments).err
    finally:
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert status(tmp_path / "killed")["status"] == "running"
    _, messages = finish(start(*deepspeed(2), "medvlfm", *arguments))
    assert "Resuming after step" in messages
    job.train(tiny_recipe(*settings), shards, tmp_path / "unbroken", Ranks())
    killed, unbroken = (records(tmp_path / name / "log.jsonl") for name in ("killed", "unbroken"))
    assert [row["step"] for row in killed] == list(range(1, 121))
    assert [row["loss"] for row in killed[:20]] == pytest.approx(
        [row["loss"] for row in unbroken[:20]], abs=1e-4
    )


def test_damage_that_one_rank_meets_ends_all_ranks_with_one_message(shards, tmp_path):
    damaged = shutil.copytree(shards, tmp_path / "shards")
    with (damaged / "train-000002.tar").open("r+b") as shard:
        shard.seek(900)
        shard.write(b"damage")
    arguments = ["train", "demo", "--data", damaged, "--out", tmp_path / "run", *TINY, "runtime.workers=1"]
    _, messages = finish(start(*deepspeed(2), "medvlfm", *arguments), status=1)
    assert messages.count("train-000002.tar is damaged") == 1
    assert "Traceback" not in messages
    assert status(tmp_path / "run")["status"] == "failed"


def test_a_failed_validation_costs_no_training_and_is_made_up(trained, shards, tmp_path):
    copy, run = shutil.copytree(shards, tmp_path / "shards"), tmp_path / "run"
    (copy / "valid-000000.tar").write_bytes(bytes((copy / "valid-000000.tar").stat().st_size))
    with pytest.raises(UserError, match=r"valid-000000.tar is damaged"):
        job.train(tiny_recipe(), copy, run, Ranks())
    before = records(run / "log.jsonl")
    job.train(tiny_recipe(), shards, run, Ranks())
    assert records(run / "log.jsonl")[:4] == before
    assert records(run / "validation.jsonl") == records(trained / "validation.jsonl")


def test_a_finished_run_without_checkpoints_keeps_its_logs(trained, shards, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="finished run whose checkpoints are gone"):
        job.train(tiny_recipe(), shards, run, Ranks())
