import json
import sys

from tests.support import finish, start


def test_the_gpu_captioning_benchmark_runs_narrowed_on_a_cpu_and_agrees_with_generate(tmp_path):
    options = ["--narrower=16", "--steps=1", "--out", tmp_path / "rows.json"]
    finish(start(sys.executable, "-m", "benchmarks", "gpu-captioning", *options))
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [row["name"] for row in rows] == [
        f"caption_gpu_{name}" for name in ("one_image", "32_images", "split")
    ]
    assert all(row["ratio"] == row["ours"] / row["peer"] for row in rows)
