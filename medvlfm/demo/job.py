"""The `demo` command: the same steps as on real data."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from medvlfm.checkpoints.run import Run
from medvlfm.console import say
from medvlfm.data.dataset import open_split
from medvlfm.data.prepare import prepare
from medvlfm.data.shards import INDEX_NAME
from medvlfm.demo.phantoms import write_phantoms
from medvlfm.errors import UserError
from medvlfm.evaluation.evaluate import Evaluation
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.scores import Scores
from medvlfm.evaluation.scoring import Evaluator
from medvlfm.metrics.protocols import WORD_OVERLAP
from medvlfm.runtime.ranks import Ranks

PHANTOMS = {"train": 2400, "valid": 64, "test": 200}
RANKS = 2


def demo(out: Path) -> tuple[Pairs, Scores]:
    """Run again, it continues where it stopped."""
    images, shards, run = out / "phantoms", out / "shards", out / "run"
    if not images.is_dir() and (out.is_file() or any(out.glob("[!.]*"))):
        raise UserError(f"{out} exists and holds no demo. Choose a new or empty folder for --out.")
    evaluator = Evaluator(WORD_OVERLAP, Ranks(), required=False)  # The others download gigabytes.
    if not images.is_dir():
        say(f"Drawing {sum(PHANTOMS.values()):,} phantoms in {images}.")
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as scratch:
            write_phantoms(Path(scratch, images.name), PHANTOMS)
            Path(scratch, images.name).rename(images)
    if not (shards / INDEX_NAME).is_file():
        prepare(images, shards)
    _launch("train", "demo", "--data", str(shards), "--out", str(run))
    if Run(run).status() != "finished":
        raise UserError("The demo's training was stopped. Run it again to continue.")
    evaluation = Evaluation.of(str(run), open_split(shards, "test"), [], Ranks())
    scores = evaluator.score(evaluation.pairs)
    evaluation.record(scores)
    return evaluation.pairs, scores


def _launch(*arguments: str) -> None:
    """torchrun, because `deepspeed --num_gpus` ignores which GPUs the user was given."""
    ranks = min(RANKS, torch.cuda.device_count() or RANKS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, *address, "-m", "medvlfm", *arguments]
    # The model is too small for more threads, and torchrun warns unless it is told.
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    if subprocess.run(command, env=environment, stdout=sys.stderr, check=False).returncode:
        raise UserError("The demo's training failed. The cause is in the first message above.")
