"""Times each of the fused engine's kernels with each candidate tile on this GPU, and prints the best as a table.

The table can replace TILES in mlp_torch/engine/kernels/tile_sizes.py. A candidate is passed over if it spills
registers or needs more shared memory than a consumer card has.
"""

import argparse
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import product

import torch
from bench.work import WORKLOADS, Work
from triton.errors import TritonError

from mlp_torch.backprop.registry import layers_of
from mlp_torch.engine.capture import captured
from mlp_torch.engine.job import Job
from mlp_torch.engine.kernels.launch import FusedStep, Launch
from mlp_torch.engine.kernels.tile_sizes import MOST_SHARED_BYTES, TILES, Tile
from mlp_torch.engine.stack import ChunkLoss, Stack, as_stack
from mlp_torch.engine.step import Chunk
from mlp_torch.runtime import gpu_precision, resolve_device
from mlp_torch.settings import Settings

OTHERS = [Tile(16, 16, 64, 2), Tile(16, 64, 64, 4), Tile(32, 32, 64, 4), Tile(32, 64, 32, 4), Tile(64, 64, 32, 4)]
CANDIDATES = sorted({*OTHERS, *(tile for pair in TILES.values() for tile in pair)})
PRECISIONS = {"tf32": "tf32", "ieee": "float32"}  # as Triton names them, and as the options do
COLUMNS = ("little work", "a full GPU")  # of the table
GAIN = 1.02  # a smaller one may be noise, so the present tile stays


def works_for(column: int, tiny: bool) -> list[Work]:
    if tiny:
        return [Work((4, 8, 8, 3), 4, members=1 + column, steps=1)]
    if column == 0:
        return [WORKLOADS[name] for name in ("small", "table", "image")]
    return [replace(WORKLOADS[name], members=32) for name in ("table", "image")]


@cache
def prepared(work: Work) -> tuple[Job, Stack, Chunk]:
    settings = Settings(batch_size=work.batch, members=work.members, device=work.device)
    job = Job(work.model(), *work.data(), None, 0, settings)
    chunk = Chunk(job, work.steps, work.batch)
    chunk.rows.random_(len(job.training))
    return job, as_stack(job, layers_of(job.members.networks[0]), layers_of(job.loss)[0]), chunk


def usable_launches(work: Work, precision: str, column: int, tile: Tile) -> dict[str, list[Launch]]:
    """Compile a step with `tile` in that column of the table, and return the kernels that it suits."""
    job, stack, chunk = prepared(work)
    table = {key: (small, tile) if column else (tile, large) for key, (small, large) in TILES.items()}
    with gpu_precision(PRECISIONS[precision]):
        step = FusedStep(job, stack, tiles=table)
    (loss := ChunkLoss(job, stack, chunk)).before()
    return {kernel: each for kernel, each in step.launches(chunk, loss)[1].items() if all(map(fits, each))}


def fits(launch: Launch) -> bool:
    try:
        binary = launch(slot=0)  # Triton's interpreter returns none
    except TritonError:
        return False
    return binary is None or (binary.n_spills == 0 and binary.metadata.shared <= MOST_SHARED_BYTES)


def compile_only(trial: tuple[Work, str, int, Tile]) -> None:
    torch.cuda.set_device(trial[0].device)
    usable_launches(*trial)


def microseconds(work: Work, launches: list[Launch]) -> float:
    """Of one step's launches of a kernel, replayed from a CUDA graph as in training."""

    def run() -> None:
        for slot, launch in product(range(work.steps), launches):
            launch(slot=slot)

    return min(work.timer(captured(run))(1)) / work.steps * 1e6


def best_tiles(works: list[Work], precision: str, column: int, candidates: list[Tile]) -> dict[str, Tile]:
    times: dict[str, dict[Tile, float]] = {kernel: {} for kernel, _ in TILES}
    print(f"\n{precision}, for {COLUMNS[column]}: µs per step, added up over {'; '.join(map(str, works))}")
    print(f"{'':<22}" + "".join(f"{kernel:>10}" for kernel in times))
    for tile in candidates:
        usable = {work: usable_launches(work, precision, column, tile) for work in works}
        for kernel, found in times.items():
            found[tile] = sum(
                microseconds(work, each[kernel]) if kernel in each else math.inf for work, each in usable.items()
            )
        cells = "".join(f"{found[tile]:>10.1f}" for found in times.values())
        print(f"{source(tile):<22}{cells.replace('    inf', 'too big')}", flush=True)
    present = {kernel: TILES[kernel, precision][column] for kernel in times}
    return {
        kernel: min(found, key=lambda tile: found[tile] / (GAIN if tile == present[kernel] else 1))
        for kernel, found in times.items()
    }


def source(tile: Tile) -> str:
    return f"Tile{tuple(tile)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--tiny", action="store_true", help="use a tiny network and two candidates, as a rehearsal")
    options = parser.parse_args()
    try:
        device = str(resolve_device(options.device))
    except ValueError as error:
        parser.error(str(error))
    torch.cuda.set_device(device)
    works = [[replace(work, device=device) for work in works_for(column, options.tiny)] for column in range(2)]
    candidates = CANDIDATES[:2] if options.tiny else CANDIDATES
    trials = [(w, p, column, t) for column in range(2) for w, p, t in product(works[column], PRECISIONS, candidates)]
    # Compiling takes far longer than timing, so other processes fill Triton's cache on the disk first.
    workers = 1 if options.tiny else min(12, os.cpu_count() or 1, 1 + torch.cuda.mem_get_info()[0] // 2**31)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_only, trials))
    sweep = partial(best_tiles, candidates=candidates)
    best = {precision: [sweep(works[column], precision, column) for column in range(2)] for precision in PRECISIONS}
    print("\nTILES: Tiles = {")
    for kernel, precision in TILES:
        print(f'    ("{kernel}", "{precision}"): ({", ".join(source(each[kernel]) for each in best[precision])}),')
    print("}")


if __name__ == "__main__":
    main()
