"""Prints estimates for one H100, and for 8 and 64, as Markdown tables. It needs no GPU."""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cost import tables
from benchmarks.cost.parts import derive_machine, trace_parts
from benchmarks.cost.workload import PclmedWorkload


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _print(found: dict[str, tables.Table]) -> dict[str, tables.Table]:
    for title, rows in found.items():
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(_cell, row.values()) for row in rows)]
        print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("--only-peer", action="store_true", help="check the model, and estimate nothing else")
    parser.add_argument("--medgemma", action="store_true", help="estimate LoRA on it against TRL instead")
    parser.add_argument("--out", type=Path, help="also write the tables to this JSON file")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        workload = PclmedWorkload(Path(scratch))
        machine, derived = derive_machine(traces := trace_parts(workload))
        if options.medgemma:
            from benchmarks.cost.medgemma import estimates  # Only it needs TRL and PEFT.

            found = _print(estimates(Path(scratch, "medgemma"), machine))
        else:
            peer = tables.Peer(workload, machine)
            found = _print(
                {
                    "Constants from the parts": tables.derived_constants(machine),
                    "Parts timed alone": tables.parts(traces, machine, derived),
                    "The peer's times": peer.predictions(),
                    "The peer's peak memory": peer.memory(),
                }
            )
            if not options.only_peer:
                found |= _print(tables.own_work(workload, machine, peer))
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
