"""Traces the parts that were timed alone, and derives the machine's rates from their times."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cost import h100
from benchmarks.cost.events import Event, kernels
from benchmarks.cost.fusion import fuse
from benchmarks.cost.meta_gpu import meta_gpu
from benchmarks.cost.timeline import Machine, play
from benchmarks.cost.workload import H100, META, PclmedWorkload
from medvlfm.builders.optimize import optimize_frozen
from medvlfm.utils.modules import repeated_blocks

Traces = dict[str, list[Event]]


def trace_parts(workload: PclmedWorkload) -> Traces:
    """By their names in `h100.PARTS`."""
    recipe = workload.recipe(["model.towers.0.fp8=true"])
    model = workload.model(recipe)
    tower, (patches, width) = repeated_blocks(model.towers[0]), model.towers[0].output_shape
    shape = h100.PART_IMAGES, patches + 1, width
    cudnn = _compiled(tower, shape)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = _compiled(tower, shape)
    with meta_gpu():
        optimize_frozen(model, recipe, H100, training=False)
    llm = workload.peer().llm
    shape_in_llm = h100.PART_IMAGES, h100.PART_TOKENS // h100.PART_IMAGES, model.llm.width
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        both_ways = _compiled(repeated_blocks(llm), shape_in_llm, backward=True)
    return {
        "ViT-g, compiled": cudnn,
        "ViT-g, compiled, FP8": _compiled(tower, shape),
        "ViT-g's attention, cuDNN": [kernel for kernel in kernels(cudnn) if kernel.kind == "cudnn"],
        "ViT-g's attention, flash": [kernel for kernel in kernels(flash) if kernel.kind == "flash"],
        "LLM forward and backward, compiled": both_ways,
        "LLM forward and backward, CUDA graph": _replayed(both_ways),
        "A decoding step's matrices, 3 rows": _matrices(llm, 3),
        "A decoding step's matrices, 768 rows": _matrices(llm, 768),
    }


def _compiled(blocks: nn.Module, shape: tuple[int, ...], *, backward: bool = False) -> list[Event]:
    hidden = torch.empty(shape, dtype=H100.dtype, device=META, requires_grad=backward)
    with meta_gpu() as tracer:
        for block in blocks.children():
            hidden = tracer.scoped(block, compiled=True)(hidden)
        if backward:
            hidden.backward(torch.empty_like(hidden))
    return fuse(tracer.events)


def _matrices(llm: nn.Module, rows: int) -> list[Event]:
    with meta_gpu() as tracer, torch.no_grad():
        for layer in llm.modules():
            if isinstance(layer, nn.Linear):
                layer(layer.weight.new_empty(rows, layer.in_features))
    return _replayed(tracer.events)


def _replayed(events: list[Event]) -> list[Event]:
    return [replace(kernel, replayed=True) for kernel in kernels(events)]


def derive_machine(traces: Traces) -> tuple[Machine, dict[str, str]]:
    """Each unknown from one part. Also what each part gave; the others are checks."""
    machine = Machine(0, 0, {"product": h100.PRODUCT_FLOPS_PER_SECOND})

    def rate(kind: str) -> Callable[[float], Machine]:
        return lambda seconds: replace(
            machine, flops_per_second=machine.flops_per_second | {kind: 1e9 / seconds}
        )

    unknowns: dict[str, tuple[str, Callable[[float], Machine]]] = {
        "A decoding step's matrices, 3 rows": (
            "least kernel time",
            lambda x: replace(machine, kernel_seconds=x),
        ),
        "ViT-g's attention, cuDNN": ("cuDNN's rate", rate("cudnn")),
        "ViT-g's attention, flash": ("flash's rate", rate("flash")),
        "ViT-g, compiled, FP8": ("FP8 rate", rate("fp8")),
        "LLM forward and backward, compiled": (
            "host time for a layer",
            lambda x: replace(machine, layer_seconds=x),
        ),
    }
    for part, (_, vary) in unknowns.items():
        low, high = 1e-7, 1e-3
        while high / low > 1.001:
            machine_there = vary(middle := (low * high) ** 0.5)
            too_slow = play(traces[part], machine_there).seconds > h100.PARTS[part]
            low, high = (low, middle) if too_slow else (middle, high)
        machine = machine_there
    return machine, {part: name for part, (name, _) in unknowns.items()}
