import sys

import pytest

from benchmarks.rows import row
from tests.support import finish, start


def test_the_narrowed_full_size_model_captions_like_the_stock_peer(tmp_path):
    options = ["--narrower=8", "--steps=1", "--out", tmp_path / "rows.json"]
    out, _ = finish(start(sys.executable, "-m", "benchmarks", "gpu-agreement", *options))
    assert "our captions equal" in out


@pytest.mark.parametrize(("unit", "ratio"), [("images/s", 4), ("seconds", 0.25)])
def test_a_ratio_above_one_means_ahead(unit, ratio):
    assert row("name", unit, [7, 8, 100], [2])["ratio"] == ratio
