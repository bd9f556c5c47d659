"""Traces medvlfm as it runs on a GPU: a training step, and captioning."""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.cost import h100
from benchmarks.cost.fusion import fuse
from benchmarks.cost.meta_deepspeed import process_group
from benchmarks.cost.meta_gpu import meta_gpu
from benchmarks.cost.timeline import Work, peak_bytes
from benchmarks.cost.tracer import Tracer
from benchmarks.cost.workload import H100, META, Captions, Workload, hold_weights, name_parts
from medvlfm import family
from medvlfm.builders.optimize import optimize_frozen
from medvlfm.data.batch import Batch
from medvlfm.data.sample import Sample
from medvlfm.distributed.deepspeed_config import read_deepspeed_config
from medvlfm.distributed.process_group import Ranks
from medvlfm.distributed.zero3 import Zero3Engine
from medvlfm.inference.generator import CaptionGenerator
from medvlfm.inference.search.stopping_criteria import search_config
from medvlfm.models.caption_model import CaptionModel
from medvlfm.models.vlm import VisionLanguageModel
from medvlfm.planning.placement import make_plan
from medvlfm.retrieval.index import Retrieval
from medvlfm.training import trainer
from medvlfm.training.prefetcher import DevicePrefetcher
from medvlfm.training.tasks.caption import CaptionTask


def _watch(model: CaptionModel, tracer: Tracer) -> None:
    hold_weights(tracer, model)
    connector = [model.fusion, model.connector] if isinstance(model, VisionLanguageModel) else []
    name_parts(tracer, {"Q-Former": connector, "LLM": [model.llm.network]})
    model.features = tracer.scoped(model.features, "towers")  # type: ignore[method-assign]


def _batch(pixels: torch.Tensor) -> Batch:
    rows = range(len(pixels))
    return Batch(list(rows), [Sample("", ()) for _ in rows], [[row] for row in rows], pixels, {})


def _task(workload: Workload, overrides: Sequence[str]) -> CaptionTask:
    """With its model, made ready as `train` makes it."""
    recipe = workload.recipe(overrides)
    sampler = SimpleNamespace(largest_micro_batch=recipe.train.batch_size)
    origin: Any = SimpleNamespace(read_vocabulary=lambda: workload.vocabulary)
    context: Any = SimpleNamespace(
        run=origin, sampler=sampler, feature_cache=None, wants_cache=False, execution=H100, ranks=Ranks()
    )
    task = CaptionTask(workload.family(overrides), context, origin)
    with META, patch.object(family, "frozen_fingerprints", lambda _: {}), patch.object(trainer, "log"):
        trainer._load_model(task, None)
    return task


def trace_training(workload: Workload, overrides: Sequence[str] = (), ranks: int = 1) -> Work:
    """Each rank has a whole batch of the recipe's size."""

    def step(captions: Captions) -> list[Batch]:
        batch = _batch(workload.pixels(len(captions)))
        if task.recipe.data.cache_features:
            shapes = (tower.output_shape for tower in task.model.towers)
            cached = [torch.empty(len(captions), *shape, dtype=H100.dtype) for shape in shapes]
            batch = batch._replace(images=batch.images[:0], cached=cached)
        prefixes = task.prefixes(batch)
        text = task.pack([prefixes[at]._replace(target=tokens[1:]) for at, tokens in enumerate(captions)])
        return [batch._replace(targets=text, weight=len(text.targets))]

    with meta_gpu() as tracer, process_group(ranks):
        task = _task(workload, overrides)
        _watch(task.model.train(), tracer)
        engine = Zero3Engine(
            task.model,
            task.parameter_groups(),
            read_deepspeed_config(task.recipe.runtime.deepspeed),
            accumulation=1,
            clip_norm=task.recipe.train.clip_norm,
            execution=H100,
            ranks=Ranks(world_size=ranks),
        )
        heaviest, *typical = workload.typical_batches(lambda captions: sum(map(len, captions)), ranks)
        # ZeRO-3 learns the order of the weights in its first step, and the last batch is only prepared.
        batches = [heaviest, heaviest, *typical, heaviest]
        prefetcher, starts = DevicePrefetcher(map(step, batches), task), []
        prefetcher.prepare()
        for _ in batches[1:]:
            starts.append(len(tracer.events))
            engine.update(lambda: task.loss(prefetcher.take()).objective, prefetcher.prepare, 1, 1).item()
        engine.close()
    # Steps overlap, so their time is what they add to the step before them.
    before, all_steps = fuse(tracer.events[starts[1] : starts[2]]), fuse(tracer.events[starts[1] :])
    traces = [(all_steps, 1 / len(typical)), (before, -1 / len(typical))]
    return Work(traces, len(heaviest), peak_bytes(fuse(tracer.events)))


def trace_captioning(workload: Workload, images: int | None, overrides: Sequence[str] = ()) -> Work:
    """Without a number of `images` it is a long job, of which one planned batch is traced."""
    recipe, own_family = workload.recipe(overrides), workload.family(overrides)
    plan = make_plan(own_family.footprint(H100.dtype), 1, h100.MEMORY_BYTES, training=False)
    execution = replace(H100, caption_batch=plan.caption_batch, compile=images is None)
    pixels = workload.pixels(images or plan.caption_batch)
    with META:
        model = own_family.build(workload.vocabulary, execution).eval()
    assert isinstance(model, CaptionModel)
    with meta_gpu() as tracer, torch.no_grad():
        for weight in model.trainable_weights().values():
            weight.data = weight.to(H100.dtype)
        optimize_frozen(model, recipe, execution, training=False)
        if execution.compile:
            model.compile_frozen_towers(execution.tower_batch)
        _watch(model, tracer)
        write = CaptionGenerator(
            model,
            own_family.template(workload.vocabulary),
            recipe,
            execution,
            Retrieval(lambda: None),
            Ranks(),
        )
        # As in the benchmark, every caption runs to the limit.
        steps = search_config(recipe, workload.vocabulary).max_new_tokens - 1
        tracer.finds = lambda: tracer.replays - replays_before >= steps
        for _ in ("first", "recording", "timed"):
            start, replays_before = len(tracer.events), tracer.replays
            write(map(_batch, pixels.split(execution.tower_batch)), False)
    return Work([(fuse(tracer.events[start:]), 1)], len(pixels))
