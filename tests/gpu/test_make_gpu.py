import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts import gpu
from tests.helpers import needs_triton

ROOT = Path(__file__).parents[2]


@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="run `make gpu` itself")
def test_a_rehearsal_on_the_simulated_gpu(tmp_path):
    """In this environment as it is, with nothing installed."""
    from mlp_torch.engine.kernels.tile_sizes import TILES, Tile, Tiles

    paths = os.pathsep.join([str(Path(__file__).with_name("startup")), str(ROOT)])
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"ARGS=--tiny --out {tmp_path / 'report.txt'}"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.txt").read_text("utf-8")
    assert "pip install" not in done.stdout and report.partition("## Summary")[2].count(": passed") == 5
    for words in ("simulated GPU", "1 passed", "fused on cuda:0", "manual on cuda:0", "fit takes the fused engine"):
        assert words in report
    assert "autograd in a CUDA graph" in report and "did not run" not in report
    exec(report[report.index("TILES:") : report.index("## Summary")], names := {"Tile": Tile, "Tiles": Tiles})
    assert names["TILES"].keys() == TILES.keys()


def test_it_carries_on_past_a_part_that_fails_hangs_or_misses_its_aim(tmp_path):
    def part(title, code, until=1.0, aim=0.0):
        return gpu.Part(title, [gpu.Command(["-c", code], aim)], until)

    parts = [
        part("first", "pass"),
        part("hanging", "import time; print('so far'); time.sleep(600)", until=0.02),
        part("failing", "raise SystemExit(3)"),
        part("weak", "print('test        accuracy 89.40% on')", aim=89.5),
        part("last", "print('test        accuracy 89.50% on')", aim=89.5),
    ]
    with open(tmp_path / "report.txt", "w") as file:
        assert not gpu.run(iter(parts), 100, gpu.Report(file))
    report = (tmp_path / "report.txt").read_text()
    for words in ("so far", "hanging: ran out", "failing: failed with status 3", "weak: missed", "last: passed"):
        assert words in report
