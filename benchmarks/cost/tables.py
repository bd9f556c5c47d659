"""The model's results, as tables of plain values."""

from dataclasses import replace
from typing import Any

from benchmarks.cost import h100, ours, stock
from benchmarks.cost.parts import Traces
from benchmarks.cost.timeline import Machine, Work, play
from benchmarks.cost.workload import PclmedWorkload
from benchmarks.gpu_groups import FP8, SPLIT_BATCHES

Table = list[dict[str, Any]]

GIB = 2**30
CACHED = ["data.cache_features=true"]
LINKS_GB = (200, 50, 12.5)
KINDS = {"product": "products", "fp8": "products", "cudnn": "attention", "flash": "attention"}


def derived_constants(machine: Machine) -> Table:
    rates = {f"{kind} TFLOP/s": rate / 1e12 for kind, rate in machine.flops_per_second.items()}
    times = {"least kernel µs": machine.kernel_seconds * 1e6, "host µs a layer": machine.layer_seconds * 1e6}
    return [rates | times]


def parts(traces: Traces, machine: Machine, derived: dict[str, str]) -> Table:
    return [
        {
            "Part": name,
            "Measured ms": 1e3 * seconds,
            "Model ms": 1e3 * play(traces[name], machine).seconds,
            "Gives": derived.get(name, "nothing: a check"),
        }
        for name, seconds in h100.PARTS.items()
    ]


def breakdown(work: Work, machine: Machine) -> dict[str, str]:
    timing, kinds = work.time(machine), dict.fromkeys(("products", "attention", "other"), 0.0)
    for kind, seconds in timing.kinds.items():
        kinds[KINDS.get(kind, "other")] += seconds

    def listed(times: dict[str, float]) -> str:
        ranked = sorted(times.items(), key=lambda item: -item[1])
        return ", ".join(f"{name} {1e3 * seconds:,.0f}" for name, seconds in ranked if seconds >= 5e-4)

    return {"ms by part": listed(timing.parts | {"GPU idle": timing.idle}), "ms by kernel": listed(kinds)}


def _counts(work: Work) -> dict[str, float]:
    return {
        "TFLOP": work.total(lambda kernel: kernel.flops) / 1e12,
        "GB": work.total(lambda kernel: kernel.bytes) / 1e9,
        "Launches": work.total(lambda kernel: not kernel.replayed),
    }


class Peer:
    def __init__(self, workload: PclmedWorkload, machine: Machine) -> None:
        self.machine, self.training = machine, stock.trace_training(workload)
        self.captioning = stock.trace_captioning(workload, [*h100.PEER_IMAGES_PER_SECOND])

    def predictions(self) -> Table:
        works = {"ZeRO-2, batch 32": (self.training, h100.PEER_SAMPLES_PER_SECOND)}
        for batch, rate in h100.PEER_IMAGES_PER_SECOND.items():
            works[f"`generate`, batch {batch}"] = self.captioning[batch], rate
        table = []
        for name, (work, rate) in works.items():
            timing, measured = work.time(self.machine), work.items / rate
            times = {"Measured ms": 1e3 * measured, "Model ms": 1e3 * timing.seconds}
            errors = {"Error %": 100 * (timing.seconds / measured - 1), "GPU idle ms": 1e3 * timing.idle}
            table.append({"Row": name} | times | errors | _counts(work))
        return table

    def memory(self) -> Table:
        return [{"Measured GiB": h100.PEER_PEAK_GIB, "Model GiB": self.training.peak_bytes / GIB}]


def own_work(workload: PclmedWorkload, machine: Machine, peer: Peer) -> dict[str, Table]:
    plain, cached = ours.trace_training(workload), ours.trace_training(workload, CACHED)
    largest = stock.trace_captioning(workload, [max(SPLIT_BATCHES)])
    # Each is the peer's rate as measured, and as modelled.
    training = h100.PEER_SAMPLES_PER_SECOND, peer.training.rate(machine)
    one, many = ((h100.PEER_IMAGES_PER_SECOND[n], peer.captioning[n].rate(machine)) for n in (1, 32))
    best = max(work.rate(machine) for work in (peer.captioning | largest).values())
    split = max(h100.PEER_IMAGES_PER_SECOND.values()), best
    rows = {
        "Training, bf16": (plain, training, 1.65),
        "Training, FP8": (ours.trace_training(workload, FP8), training, 2),
        "Training, cached features": (cached, training, 4),
        "Captioning one image": (ours.trace_captioning(workload, 1), one, 6),
        "Captioning 32 images": (ours.trace_captioning(workload, 32), many, 5),
        "Captioning a split": (ours.trace_captioning(workload, None), split, 3),
        "Captioning a split, FP8": (ours.trace_captioning(workload, None, FP8), split, 3.5),
    }
    targets, bounds = [], []
    for name, (work, peer_rates, target) in rows.items():
        rate = work.rate(machine)
        targets.append(_against(name, f"{rate:.3g}/s", [rate / theirs for theirs in peer_rates], target))
        size = {"Work": name, "Batch": work.items, "ms": 1e3 * work.items / rate}
        bounds.append(size | _counts(work) | breakdown(work, machine))
    savings = [theirs / plain.peak_bytes for theirs in (h100.PEER_PEAK_GIB * GIB, peer.training.peak_bytes)]
    targets.append(_against("Peak memory in training", f"{plain.peak_bytes / GIB:.3g} GiB", savings, 3 / 2))
    return {
        "Our estimates": targets,
        "What bounds them": bounds,
        "Training on several GPUs, with 32 samples each: ms a step, and share of linear": [
            *_scaling(workload, machine, [], plain),
            *_scaling(workload, machine, CACHED, cached),
        ],
    }


def _against(name: str, estimate: str, ratios: list[float], target: float) -> dict[str, Any]:
    verdict = ("missed", "too close to call", "met")[sum(ratio >= target for ratio in ratios)]
    columns = "To the measured peer", "To the modelled peer", "Target"
    figures = {column: f"{ratio:.2f}×" for column, ratio in zip(columns, [*ratios, target], strict=True)}
    return {"Work": name, "Estimate": estimate} | figures | {"Verdict": verdict}


def _scaling(workload: PclmedWorkload, machine: Machine, overrides: list[str], alone: Work) -> Table:
    table, linear = [], alone.time(machine).seconds
    for ranks in (8, 64):
        work = ours.trace_training(workload, overrides, ranks)
        sent = work.total(lambda kernel: kernel.bytes * (kernel.kind == "collective"))
        row = {"Features": "cached" if overrides else "computed", "GPUs": ranks, "GB sent": sent / 1e9}
        for link in LINKS_GB:
            seconds = work.time(replace(machine, link_bytes_per_second=link * 1e9)).seconds
            row[f"{link} GB/s"] = f"{1e3 * seconds:.0f}, {linear / seconds:.0%}"
        table.append(row)
    return table
