"""Runs groups of benchmarks, and writes their rows as JSON."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import captioning, loading, scoring
from benchmarks.rows import Row, row
from benchmarks.stand_in import write_stand_in
from benchmarks.training import Setting, traffic
from medvlfm.data.inputs import Input, find_inputs
from medvlfm.data.prepare import prepare

NARROWER_FOR_TRAFFIC = 8
FP8 = [f"model.{part}.fp8=true" for part in ("towers.0", "towers.1", "llm")]


def small_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    prepare(options.data / "sample", scratch / "shards")
    setting = Setting("small", scratch / "shards", scratch, ranks=2, warm_up=4, steps=20)
    ours = setting.run("ours", "ours")
    peers = [setting.run(side, side) for side in ("3-sdpa", "3-eager", "2-sdpa", "2-eager")]
    yield setting.compare("train_cpu", ours, peers[:2])
    yield setting.compare("train_cpu_fastest_peer", ours, peers)
    model, images = options.model or scratch / "ours", find_inputs([options.data / "sample/test"])
    captioning.check_agreement(model, images[:8])
    sides = [captioning.load_ours(model, []), captioning.load_peer(model, [], "eager")]
    yield captioning.compare("caption_cpu", sides, images, [50, 100], 2)
    yield captioning.compare("caption_cpu_one_image", sides, images[:4], [1], 2)


def traffic_rows(_options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    recipe, shards = write_stand_in(scratch, 192, NARROWER_FOR_TRAFFIC)
    yield traffic(Setting(str(recipe), shards, scratch, ranks=2, warm_up=2, steps=2), NARROWER_FOR_TRAFFIC**2)


def data_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    yield loading.preparing(options.data / "sample", scratch)
    yield loading.loader(scratch / "prepared-0")
    yield from loading.quick_commands()
    yield from loading.retrieval()


def scoring_rows(options: argparse.Namespace, _scratch: Path) -> Iterator[Row]:
    yield from scoring.measure(options.data / "text", options.pairs, 3 if options.pairs <= 1000 else 1)


def _full_size(options: argparse.Namespace, scratch: Path) -> Setting:
    """The warm-up is one epoch, after which all is compiled and cached."""
    recipe, shards = write_stand_in(scratch, 32 * options.steps, options.narrower)
    return Setting(str(recipe), shards, scratch, ranks=1, warm_up=options.steps, steps=options.steps)


def _compiled() -> list[str]:
    return [f"runtime.compile={torch.cuda.is_available()}"]  # A run as short as this would not compile.


def gpu_training_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    setting = _full_size(options, scratch)
    ours, zero3, zero2 = (
        setting.run("ours", "ours", _compiled()),
        *(setting.run(s, s) for s in ("3-sdpa", "2-sdpa")),
    )
    yield setting.compare("train_gpu", ours, [zero3])
    yield setting.compare("train_gpu_fastest_peer", ours, [zero3, zero2])
    yield row("memory_gpu", "GiB", [ours["gib"]], [min(zero3["gib"], zero2["gib"])])


def gpu_option_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    setting = _full_size(options, scratch)
    peer = setting.run("peer", "2-sdpa")
    for name, keys in (("fp8", FP8), ("cached", ["data.cache_features=true"])):
        yield setting.compare(
            f"train_gpu_{name}", setting.run(name, "ours", _compiled() + keys), [peer], same=False
        )


def _random_captioner(options: argparse.Namespace, scratch: Path) -> tuple[Path, list[Input]]:
    """It hardly ever stops, so its captions have the full 64 tokens."""
    replace(_full_size(options, scratch), warm_up=1, steps=0).run("model", "ours")
    return scratch / "model", find_inputs([scratch / "images"])[:512]


def gpu_agreement_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """A part of its own, because each load of the full model takes a minute or two."""
    model, images = _random_captioner(options, scratch)
    captioning.check_agreement(model, images[:2])
    print("In fp32, our captions equal `generate`'s.")
    yield from ()


def gpu_captioning_rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    model, images = _random_captioner(options, scratch)
    sides = [captioning.load_ours(model, []), captioning.load_peer(model, [])]
    yield captioning.compare("caption_gpu_one_image", sides, images[:1], [1], 3)
    yield captioning.compare("caption_gpu_32_images", sides, images[:32], [32], 3)
    count = len(images) // options.narrower
    yield captioning.compare("caption_gpu_split", sides, images[:count], [count // 4, count // 2, count], 2)


GROUPS: dict[str, Callable[[argparse.Namespace, Path], Iterator[Row]]] = {
    "small": small_rows,
    "traffic": traffic_rows,
    "data": data_rows,
    "scoring": scoring_rows,
    "gpu-training": gpu_training_rows,
    "gpu-options": gpu_option_rows,
    "gpu-agreement": gpu_agreement_rows,
    "gpu-captioning": gpu_captioning_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds sample/ and text/")
    parser.add_argument("--model", type=Path, help="a run of `small` to caption with, for realistic lengths")
    parser.add_argument("--pairs", type=int, default=200, help="for scoring")
    parser.add_argument(
        "--steps", type=int, default=20, help="timed steps of the gpu groups: a multiple of 4"
    )
    parser.add_argument(
        "--narrower",
        type=int,
        choices=[1, 2, 4, 8],
        default=1,
        help="divides their widths, to try them on a CPU",
    )
    options, rows = parser.parse_args(), []
    if (
        options.narrower == 1
        and any("gpu" in group for group in options.groups)
        and not torch.cuda.is_available()
    ):
        parser.error("there is no GPU. To try the code on a CPU, add --narrower 8 --steps 4")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for group in options.groups:
        with TemporaryDirectory() as scratch:
            for result in GROUPS[group](options, Path(scratch)):
                print(
                    "{name:28}{ratio:6.2f}×  ours {ours:.4g}, peer {peer:.4g} {unit}".format(**result),
                    flush=True,
                )
                rows.append(result)
                options.out.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
