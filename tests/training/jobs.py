"""Trains several runs in one launch, because starting DeepSpeed's ranks takes longer than they do."""

import json
import shutil
import sys
from pathlib import Path

from medvlfm.runtime.ranks import join, leave
from medvlfm.training.job import train
from tests.support import tiny_recipe

EVERY_CHECKPOINT = ["train.save_every=3", "runtime.keep_checkpoints=9"]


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
