"""Traces the peer: a training step under ZeRO-2, and transformers' `generate`."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.cost.events import Event, Kernel, kernels
from benchmarks.cost.meta_deepspeed import process_group
from benchmarks.cost.meta_gpu import meta_gpu
from benchmarks.cost.timeline import Work, peak_bytes
from benchmarks.cost.tracer import Tracer
from benchmarks.cost.workload import META, PclmedWorkload, hold_weights, name_parts
from benchmarks.peer import StockCaptioner
from medvlfm.distributed.deepspeed_setup import import_deepspeed
from medvlfm.inference.search.stopping_criteria import search_config

# Decoding is timed at the middle step of each span.
SPAN = 9


class _Enough(Exception):
    pass


def _watch(model: StockCaptioner, tracer: Tracer) -> None:
    hold_weights(tracer, model)
    model._encode = tracer.scoped(model._encode, "towers")  # type: ignore[method-assign]
    name_parts(tracer, {"Q-Former": [model.fusion, model.qformer], "LLM": [model.llm]})


def trace_training(workload: PclmedWorkload) -> Work:
    model = workload.peer().train()
    with meta_gpu() as tracer, process_group(1):
        _watch(model, tracer)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        zero = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": sum(map(torch.numel, weights))}
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
        engine, *_ = import_deepspeed(META).initialize(
            model=model, optimizer=torch.optim.AdamW(weights, fused=True), config=config
        )
        heaviest, *typical = workload.typical_batches(lambda captions: max(map(len, captions)))
        starts = []
        for captions in (heaviest, heaviest, *typical):  # The first step creates Adam's moments.
            starts.append(len(tracer.events))
            tokens = pad_sequence(list(map(torch.tensor, captions)), batch_first=True)
            inputs = [part.to(META, non_blocking=True) for part in (workload.pixels(len(tokens)), tokens)]
            tracer.finds = lambda: True  # transformers asks whether each row is one sequence.
            loss, _ = engine(*inputs, 0)
            tracer.finds = lambda: False  # DeepSpeed asks whether a gradient overflowed.
            engine.backward(loss / tokens.numel())
            engine.step()
            loss.item()
        engine.destroy()
    return Work([(tracer.events[starts[2] :], 1 / len(typical))], len(heaviest), peak_bytes(tracer.events))


def trace_captioning(workload: PclmedWorkload, batches: list[int]) -> dict[int, Work]:
    model, vocabulary = workload.peer().eval(), workload.vocabulary
    decode = search_config(workload.recipe(), vocabulary)

    def generate(batch: int) -> None:
        model.generate(workload.pixels(batch).to(META), vocabulary.bos_id, vocabulary.eos_id, decode)

    with meta_gpu() as tracer:
        _watch(model, tracer)
        tracer.finds = lambda: True  # Nothing is padded, and no search has ended.
        return {
            batch: trace_generate(tracer, model.llm, generate, batch, decode.max_new_tokens)
            for batch in batches
        }


def trace_generate(
    tracer: Tracer, llm: nn.Module, generate: Callable[[int], None], batch: int, tokens: int
) -> Work:
    """Four passes of `llm` are traced, and the others follow from them."""
    begin, starts = len(tracer.events), list[int]()

    def note_step(*_: object) -> None:
        starts.append(len(tracer.events))
        if len(starts) == 5:
            raise _Enough

    with (
        llm.register_forward_pre_hook(note_step),
        suppress(_Enough),
        warnings.catch_warnings(action="ignore"),
    ):
        generate(batch)
    opening, _, second, third = (tracer.events[a:b] for a, b in pairwise([begin, *starts[1:]]))
    steps = range(1 + SPAN // 2, tokens, SPAN)
    later = [(_extrapolate(second, third, step - 2), (tokens - 1) / len(steps)) for step in steps]
    return Work([(opening, 1), *later], batch)


def _extrapolate(one: list[Event], following: list[Event], steps: int) -> list[Event]:
    """Decoding steps differ only in the cache's length, and their bytes are linear in it."""
    grown = iter(
        replace(a, reads={0: a.bytes + steps * (b.bytes - a.bytes)}, writes={}) if a.bytes != b.bytes else a
        for a, b in zip(kernels(one), kernels(following), strict=True)
    )
    return [next(grown) if isinstance(event, Kernel) else event for event in one]
