"""Training beside stock DeepSpeed: speed, traffic and memory. Both sides' losses must agree."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rows import Row, row, timed

# Without dropout the losses can be compared. Validation is another row's matter.
COMPARABLE = ["model.qformer.dropout=0", "data.valid_split=null"]
BLOCKS = 4


@dataclass(frozen=True)
class Setting:
    recipe: str
    shards: Path
    scratch: Path
    ranks: int
    warm_up: int
    steps: int

    def run(self, name: str, side: str, overrides: Sequence[str] = (), **variables: str) -> dict[str, Any]:
        launcher = [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={self.ranks}",
        ]
        keys = [*COMPARABLE, f"train.max_steps={self.warm_up + self.steps}", *overrides]
        out = self.scratch / name
        timed(
            *launcher,
            "-m",
            "benchmarks.train_worker",
            side,
            self.recipe,
            self.shards,
            out,
            *keys,
            **variables,
        )
        return json.loads(Path(f"{out}.json").read_bytes()) | {"side": side}

    def rates(self, run: dict[str, Any]) -> list[float]:
        """Samples a second, in a few blocks of steps."""
        ends = [step["seconds"] for step in run["steps"][self.warm_up - 1 :: self.steps // BLOCKS]]
        return (run["batch"] * (self.steps // BLOCKS) / np.diff(ends)).tolist()

    def compare(
        self, name: str, ours: dict[str, Any], peers: Sequence[dict[str, Any]], same: bool = True
    ) -> Row:
        """With the fastest of the peers."""
        peer = max(peers, key=lambda run: np.median(self.rates(run)))
        measured = ours["steps"][self.warm_up - 1 :]
        waited = sum(step["data_wait"] for step in measured[1:])
        return row(
            name,
            "samples/s",
            self.rates(ours),
            self.rates(peer),
            peer_setup=f"ZeRO-{peer['side']}",
            loss_difference=loss_difference(ours, peer, same),
            seconds_to_first_step={"ours": ours["steps"][0]["seconds"], "peer": peer["steps"][0]["seconds"]},
            seconds_to_warm={
                "ours": measured[0]["seconds"],
                "peer": peer["steps"][self.warm_up - 1]["seconds"],
            },
            data_wait_share=waited / (measured[-1]["seconds"] - measured[0]["seconds"]),
        )


def loss_difference(ours: dict[str, Any], peer: dict[str, Any], same: bool = True) -> float:
    """The largest relative one. bf16 rounding alone stays below 2%."""
    pairs = zip(ours["steps"], peer["steps"], strict=True)
    difference = max(abs(one["loss"] / other["loss"] - 1) for one, other in pairs)
    if same and not difference < 0.02:
        sys.exit(f"Our losses differ from those of ZeRO-{peer['side']} by {difference:.1%}.")
    return difference


def traffic(setting: Setting, shrunk_by: int) -> Row:
    variables = {"COUNT_TRAFFIC": "1", "SHRUNK_BY": str(shrunk_by)}
    runs = [
        setting.run(f"traffic-{side}", side, ["runtime.precision=bf16"], **variables)
        for side in ("ours", "3-sdpa")
    ]
    ours, peer = (
        np.diff([step["bytes"] for step in run["steps"][setting.warm_up - 1 :]]) / 1e6 for run in runs
    )
    return row(
        "traffic",
        "MB a rank and step",
        ours.tolist(),
        peer.tolist(),
        loss_difference=loss_difference(runs[0], runs[1]),
    )
