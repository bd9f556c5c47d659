"""Trains several runs in one launch, because starting DeepSpeed's ranks takes longer than they do."""

import json
import shutil
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medvlfm.checkpoints.run import find_checkpoint
from medvlfm.runtime.ranks import join, leave
from medvlfm.training.job import train
from tests.support import deepspeed, finish, start, tiny_recipe

EVERY_CHECKPOINT = ["train.save_every=3", "runtime.keep_checkpoints=9"]


def launch(ranks, shards, folder, jobs, gpu=False):
    finish(start(*deepspeed(ranks), "tests.training.jobs", shards, folder, json.dumps(jobs), gpu=gpu))


def logged(run, key, file="log.jsonl"):
    return [json.loads(line)[key] for line in (run / file).read_text().splitlines()]


def validation_captions(run):
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    return board.Tensors("valid/captions/text_summary")[-1].tensor_proto.string_val[0]


def final_weights(run, step=8):
    _, checkpoint = find_checkpoint(f"{run}@{step}")
    return {name: checkpoint.weight(name) for name in checkpoint.manifest.shapes}


def copy_until(source, target, step):
    """The run as a job killed after that checkpoint would have left it, with later steps in its logs."""
    shutil.copytree(source, target)
    for checkpoint in (target / "checkpoints").iterdir():
        if checkpoint.name > f"step-{step:08d}":
            shutil.rmtree(checkpoint)


def run(shards, folder, jobs):
    ranks = join()
    for name, job in jobs.items():
        if "resumes" in job:
            with ranks.together():
                if ranks.first:
                    copy_until(folder / job["resumes"], folder / name, step=3)
        train(tiny_recipe(*EVERY_CHECKPOINT, *job["overrides"]), shards, folder / name, ranks)


if __name__ == "__main__":
    run(Path(sys.argv[-3]), Path(sys.argv[-2]), json.loads(sys.argv[-1]))
    leave()
