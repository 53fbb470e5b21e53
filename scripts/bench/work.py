"""What is trained in a benchmark, and how it is timed."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from mlp_torch import MLP, PointNet

SAMPLES = 3  # timed stretches per turn, after one that warms up

# Runs SAMPLES + 1 stretches of that many epochs, and returns the seconds per epoch of all but the first.
Timer = Callable[[int], list[float]]


@dataclass(frozen=True)
class Work:
    """A ReLU network under cross-entropy and AdamW, on shuffled rows that are already on the device."""

    sizes: tuple[int, ...]
    batch: int
    point_sizes: tuple[int, ...] = ()  # which make it a PointNet's head
    points: int = 1024
    members: int = 1
    steps: int = 64  # per epoch
    device: str = "cpu"
    precision: str = "tf32"  # on a GPU

    @classmethod
    def drawn(cls, chance: random.Random) -> Self:
        """One to four hidden layers. Widths and the batch are spread evenly in their logarithms, up to 512."""

        def size(least: int, most: int = 512) -> int:
            return round(math.exp(chance.uniform(math.log(least), math.log(most))))

        return cls((size(8), *(size(32) for _ in range(chance.randint(1, 4))), size(2, 100)), size(32))

    def __str__(self) -> str:
        network = ", max, ".join("-".join(map(str, sizes)) for sizes in (self.point_sizes, self.sizes) if sizes)
        rows = f"{self.batch} clouds of {self.points:,} points" if self.point_sizes else f"batch {self.batch}"
        return f"{network}, {rows}" + (f", {self.members} members" if self.members > 1 else "")

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def flops(self) -> int:
        """Of a step's dense products: three per layer, less the first layer's input gradient."""
        shared = [self.points * inputs * outputs for inputs, outputs in pairwise(self.point_sizes)]
        products = [*shared, *(inputs * outputs for inputs, outputs in pairwise(self.sizes))]
        return 2 * self.batch * self.members * (3 * sum(products) - products[0])

    def prepare(self) -> None:
        """Set up this process for it."""
        torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        if self.on_gpu:
            torch.cuda.set_device(self.device)

    def model(self, activation: str = "relu", dropout: float = 0.0) -> nn.Module:
        torch.manual_seed(0)
        if self.point_sizes:
            return PointNet(self.point_sizes, self.sizes, activation, dropout).to(self.device)
        return MLP(self.sizes, activation, dropout).to(self.device)

    def data(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        row = (self.points, self.point_sizes[0]) if self.point_sizes else self.sizes[:1]
        x = torch.randn(self.steps * self.batch, *row)
        return x.to(self.device), (x.flatten(1) @ torch.randn(math.prod(row), self.sizes[-1])).argmax(1).to(self.device)

    def now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def timer(self, epoch: Callable[[], object]) -> Timer:
        def run(epochs: int) -> list[float]:
            marks = []
            for _ in range(SAMPLES + 1):
                for _ in range(epochs):
                    epoch()
                marks.append(self.now())
            return laps(marks, epochs)

        return run


def laps(marks: list[float], epochs: int) -> list[float]:
    return [(end - start) / epochs for start, end in pairwise(marks)]


WORKLOADS = {
    "small": Work((32, 64, 64, 10), 64),
    "table": Work((100, 256, 256, 256, 2), 256),
    "image": Work((784, 256, 128, 10), 128),
    "wide": Work((1024, 2048, 2048, 2048, 100), 4096),
    "pointnet": Work((1024, 512, 256, 40), 32, point_sizes=(3, 64, 128, 1024)),
}
