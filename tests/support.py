"""Small recipes and process launchers for the tests."""

import io
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from medvlfm.builders.vlm import build_vlm
from medvlfm.config.load import load_recipe
from medvlfm.data.batch import Batch
from medvlfm.data.dataset import TrainDataset
from medvlfm.data.loader import TrainLoader
from medvlfm.data.sample import Sample
from medvlfm.data.sampler import TrainSampler
from medvlfm.data.shards.shard_set import open_split
from medvlfm.distributed.device import Execution
from medvlfm.models.text.packed_text import PackedText, TokenSequence, visual_ids
from medvlfm.models.text.template import Template
from medvlfm.models.text.vocabulary import Vocabulary
from tests import fork_server

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
CPU = Execution(torch.device("cpu"), torch.float32, "sdpa", compile=False, workers=0)

# 13 training samples in batches of 4: the last batch has one, so with more ranks some have none.
TINY = [
    "train.batch_size=4",
    "train.epochs=2",
    "train.warmup_steps=2",
    "train.lr=0.002",
    "train.validate_every=null",
    "train.word_loss=1",
    "data.crop_area=[0.9,1]",
    "decode.beams=3",
    "decode.min_new_tokens=2",
    "decode.max_new_tokens=6",
    "runtime.precision=fp32",
    "runtime.compile=false",
    "runtime.workers=0",
]

# The beginnings of variables' names.
READ_ON_IMPORT = ("PYTHON", "HF_", "LC_", "OMP_", "TMPDIR", "TRITON_INTERPRET")

needs_java = pytest.mark.java


def shared(relative):
    if not (SHARED / relative).exists():
        pytest.skip(f"../shared/{relative} is absent")
    return SHARED / relative


def tiny_recipe(*overrides):
    return load_recipe("demo", [*TINY, *overrides])


def with_llm(recipe, **fields):
    llm = type(recipe.model.llm)(**fields)
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"llm": llm})})


def tiny_model(recipe, execution=CPU, rows=257):
    """In evaluation mode, with adapters that do something."""
    model = build_vlm(recipe, replace(Vocabulary.learn([], 257), vocab_size=rows), execution).eval()
    torch.manual_seed(1)
    for weight in [*model.llm.adapters.parameters(), *model.llm.lora.parameters()]:
        torch.nn.init.normal_(weight, std=0.1)
    return model


def train_sampler(shards, recipe, micro_batch=4):
    return TrainSampler(TrainDataset([open_split(shards, "train")]), recipe, micro_batch)


def train_batch(shards, recipe, step):
    (batch,) = TrainLoader(train_sampler(shards, recipe), recipe).load_step(step)
    return batch


def captions_of(batch):
    return [sample.targets[0] for sample in batch.samples]


def caption_tokens(vocabulary, caption, config):
    """With the tokens before it, and EOS."""
    template = Template(vocabulary, config, 0)
    return [*(prefix := template.prefix([])), *template.cut_target(caption, len(prefix))]


def packed(captions, queries, prompt_length=1, bucketed=False):
    """Each caption behind its own image."""
    sequences = [
        TokenSequence([*visual_ids(at, queries), *tokens[:prompt_length]], tokens[prompt_length:], at)
        for at, tokens in enumerate(captions)
    ]
    return PackedText.of(sequences, bucketed=bucketed)


def batch_of(pixels):
    rows = range(len(pixels))
    return Batch(list(rows), [Sample("", ()) for _ in rows], [[row] for row in rows], pixels, {})


def random_pixels(count, size=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator)


def image_bytes(seed, format="JPEG", size=(40, 30)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _environment(gpu=False):
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "1",  # Inductor would compile a probe for each instruction set.
        # Idle threads spin, on cores that other ranks need.
        **({} if gpu else {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}),
    }


def _read_on_import(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_ON_IMPORT)}


_USUAL_ENVIRONMENT = _environment()


@cache
def _forking_popen(simulated):
    return fork_server.start_server(_USUAL_ENVIRONMENT, simulated=simulated)


def start(*command, gpu=False, forked=None, **variables):
    """In its own process group, so that a test can kill the launcher and its ranks at once.

    Launchers and ranks are `forked` unless told otherwise, which saves each its imports. A process is never
    forked if it uses a real GPU, or if its variables would have changed those imports.
    """
    command, environment = list(map(str, command)), _environment(gpu) | variables
    if forked is None:
        forked = command[0] in fork_server.LAUNCHERS or "RANK" in variables
    same_imports = _read_on_import(environment) == _read_on_import(_USUAL_ENVIRONMENT)
    forked = forked and not gpu and same_imports and fork_server.is_python(command)
    popen = _forking_popen(fork_server.SIMULATOR in command) if forked else subprocess.Popen
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return popen(command, env=environment, text=True, start_new_session=True, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=900)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status, out + err
    return out, err


def deepspeed(ranks):
    return "deepspeed", "--num_gpus", ranks, "--master_port", free_port(), "--module"


def tiny_concepts(*overrides):
    tower = "{library: timm, name: test_resnet, size: 32, weights: random}"
    shared_keys = [key for key in TINY if not key.startswith(("decode.", "train.word_loss", "data.crop"))]
    return load_recipe("concepts-small", [f"model.towers=[{tower}]", *shared_keys, *overrides])


def tiny_kde(*overrides):
    tower = "{library: timm, name: test_resnet, size: 32, weights: random, lr_scale: 0.1}"
    shared_keys = [key for key in TINY if not key.startswith(("decode.", "train.word_loss"))]
    return load_recipe("kde", [f"model.towers=[{tower}]", *shared_keys, *overrides])
