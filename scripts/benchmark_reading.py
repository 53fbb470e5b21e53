"""Time and peak memory of reading and encoding a generated CSV of 30 columns, beside `pandas.read_csv` on it."""

import argparse
import multiprocessing
import resource
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from mlp_torch.lightning.training import Training
from mlp_torch.recipe import Recipe


def write(path: Path, rows: int) -> None:
    """18 decimals, some with gaps, 4 counts, 6 categories, a date and the target."""
    random, words = np.random.default_rng(0), pa.array(["alpha", "beta", "gamma", "delta", "epsilon"])
    columns = [
        pa.array(random.normal(size=rows).round(4), mask=random.random(rows) < 0.02 * (n < 4)) for n in range(18)
    ]
    columns += [random.integers(50, size=rows) for _ in range(4)]
    columns += [words.take(random.integers(5, size=rows)) for _ in range(6)]
    columns += [
        np.datetime64("2015-01-01") + random.integers(3000, size=rows),
        words.take(random.integers(2, size=rows)),
    ]
    csv.write_csv(pa.table(columns, [f"c{n}" for n in range(30)]), path, csv.WriteOptions(quoting_style="none"))


def measure(path: Path) -> None:
    warnings.simplefilter("ignore", UserWarning)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    encoded = 4 * Training(Recipe(data=str(path), target="c29", device="cpu")).course.job.training.x[0].shape.numel()
    ours, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    start = time.perf_counter()
    frame = pd.read_csv(path)
    theirs, size = time.perf_counter() - start, frame.memory_usage(deep=True).sum()
    print(
        f"| {len(frame):,} | {ours:.1f} s | {theirs:.2f} s |",
        *(f"{b / 1e6:,.0f} MB |" for b in (1024 * peak, encoded, size)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    print(f"| Rows | Read and encode | pandas {pd.__version__} reads | Peak memory | Encoded matrix | Frame |")
    print("|--:" * 6 + "|", flush=True)
    for rows in sizes:
        with TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            for task in (partial(write, path, rows), partial(measure, path)):  # apart, so that each has its own peak
                (process := multiprocessing.get_context("spawn").Process(target=task)).start()
                process.join()


if __name__ == "__main__":
    main()
