"""What every benchmark shares: running a command, and a row of results."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

Row = dict[str, Any]


def timed(*arguments: object, **variables: str) -> tuple[float, str]:
    """The seconds and the output of `python -m ...`."""
    started, command = time.perf_counter(), [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return time.perf_counter() - started, result.stdout


def row(name: str, unit: str, ours: Sequence[float], peer: Sequence[float], **details: object) -> Row:
    """A unit with `/s` is a rate, and any other a cost. The ratio is above 1 when we are ahead."""
    ratio = median(ours) / median(peer)
    return {
        "name": name,
        "ratio": ratio if "/s" in unit else 1 / ratio,
        "unit": unit,
        "ours": median(ours),
        "peer": median(peer),
        "spread": {"ours": [min(ours), max(ours)], "peer": [min(peer), max(peer)]},
        **details,
    }
