"""The fused step: lays out the kernels' buffers, picks their tiles and launches them in order."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain
from typing import Any

from torch import Tensor
from triton import cdiv, next_power_of_2

from mlp_torch.engine.job import Job
from mlp_torch.engine.kernels import passes
from mlp_torch.engine.kernels.formulas import to_triton
from mlp_torch.engine.kernels.tile_sizes import TILES, Tile, Tiles
from mlp_torch.engine.kernels.update import update
from mlp_torch.engine.members import ALIGNMENT
from mlp_torch.engine.optimizers import EPSILON, RATE_COLUMNS
from mlp_torch.engine.stack import ChunkLoss, Stack
from mlp_torch.engine.step import Chunk
from mlp_torch.runtime import uses_tf32

Launch = Callable[..., Any]  # takes `slot`, the step's place in its chunk

MANY_TILES = 2048  # of 16×32; with so many a GPU is full anyway, and larger ones reuse more of what they load


class FusedStep:
    """`dropping=False` runs the very same binaries at a dropout rate of 0, so that they can be checked."""

    name = "fused"
    capturable = True
    one_thread = False

    def __init__(self, job: Job, stack: Stack, dropping: bool = True, tiles: Tiles = TILES) -> None:
        self.job, self.stack, self.dropping, self.tiles = job, stack, dropping, tiles
        self.precision = "tf32" if uses_tf32() else "ieee"
        self.members, self.batch = job.settings.members, job.batches[0][1]
        lengths = (cdiv(self.batch * layer.outputs, ALIGNMENT) * ALIGNMENT for layer in stack.layers)
        *self.output_at, width = accumulate(lengths, initial=0)
        self.activations, self.slopes, self.grads = (stack.x.new_zeros(self.members, width) for _ in range(3))
        self.common = {"P": job.members.values.shape[1], "H": width, "PRECISION": self.precision}

    def bind(self, chunk: Chunk) -> Callable[[], None]:
        return self.bind_with_loss(chunk)[1]

    def bind_with_loss(self, chunk: Chunk) -> tuple[ChunkLoss, Callable[[], None]]:
        loss = ChunkLoss(self.job, self.stack, chunk)
        keys, launches = self.launches(chunk, loss)

        def run() -> None:
            loss.before()
            if any(layer.dropout for layer in self.stack.layers):
                keys.random_()
            for slot in range(chunk.steps):
                for launch in chain(*launches.values()):
                    launch(slot=slot)
            loss.after()

        return loss, run

    def launches(self, chunk: Chunk, loss: ChunkLoss) -> tuple[Tensor, dict[str, list[Launch]]]:
        """The keys that seed the dropout masks, one per layer, step and member, and a step's launches by kernel."""
        last = len(self.stack.layers) - 1
        keys = chunk.rows.new_zeros(last + 1, cdiv(chunk.steps * self.members, ALIGNMENT) * ALIGNMENT)
        return keys, {
            "forward": [self._forward(n, chunk, keys[n]) for n in range(last)],
            "head": [self._head(last, chunk, keys[last], loss)],
            "backward": [self._backward(n, chunk) for n in range(last - 1, 0, -1)],
            "update": [self._update(chunk)],
        }

    def results(self, n: int) -> list[Tensor]:
        """Layer n's a, ∂a/∂z and ∂L/∂z in the latest step, each (members, B, O). The head writes only the last."""
        shape = (self.batch, self.stack.layers[n].outputs)
        buffers = (self.activations, self.slopes, self.grads)
        return [self._of(buffer, n)[:, : shape[0] * shape[1]].unflatten(1, shape) for buffer in buffers]

    def _forward(self, n: int, chunk: Chunk, keys: Tensor) -> Launch:
        layer = self.stack.layers[n]
        tiles = _fitted(self._tile("forward", self.batch, layer.outputs), self.batch, layer.outputs, layer.inputs)
        grid = (cdiv(chunk.batch, tiles["BM"]), cdiv(layer.outputs, tiles["BN"]), self.members)
        outputs = {"a_out": self._of(self.activations, n), "slope_out": self._of(self.slopes, n)}
        return partial(passes.forward[grid], **self._layer(n, chunk, keys), **outputs, **tiles)

    def _head(self, n: int, chunk: Chunk, keys: Tensor, loss: ChunkLoss) -> Launch:
        layer = self.stack.layers[n]
        # A softmax needs whole rows. A tile that is widened for them gives up as much of its depth.
        tile, width = self._tile("head", self.batch, layer.inputs), _fit(layer.outputs, layer.outputs)
        tile = tile._replace(columns=width, depth=min(tile.depth, tile.depth * tile.columns // width))
        tiles = _fitted(tile, self.batch, width, layer.inputs)
        return partial(
            passes.head[cdiv(chunk.batch, tiles["BM"]), self.members],
            **self._layer(n, chunk, keys),
            scores=loss.scores,
            targets=loss.targets,
            weights=loss.weights,
            **self._gradients(n),
            LOSS=to_triton(self.stack.formula.backward),
            **tiles,
        )

    def _backward(self, n: int, chunk: Chunk) -> Launch:
        layer = self.stack.layers[n]
        tiles = _fitted(self._tile("backward", self.batch, layer.inputs), self.batch, layer.inputs, layer.outputs)
        grid = (cdiv(chunk.batch, tiles["BM"]), cdiv(layer.inputs, tiles["BN"]), self.members)
        return partial(passes.backward[grid], **self._product(n, chunk), **self._gradients(n), **tiles)

    def _update(self, chunk: Chunk) -> Launch:
        layers, members, settings = self.stack.layers, self.job.members, self.job.settings
        largest = max(layers, key=lambda layer: layer.inputs * layer.outputs)
        tile = self._tile("update", largest.outputs, largest.inputs)
        tiles = _fitted(tile, largest.outputs, largest.inputs, self.batch)
        counts = [
            cdiv(layer.outputs, tiles["BM"]) * (cdiv(layer.inputs, tiles["BN"]) + bool(layer.bias)) for layer in layers
        ]
        return partial(
            update[sum(counts), self.members],
            self.stack.x,
            chunk.rows,
            self.activations,
            self.grads,
            members.values,
            *members.moments,
            chunk.rates,
            settings.decay,
            batch=chunk.batch,
            SIZES=(layers[0].inputs, *(layer.outputs for layer in layers)),
            WEIGHT_AT=tuple(members.places[layer.weight][0] for layer in layers),
            BIAS_AT=tuple(members.places[layer.bias or layer.weight][0] for layer in layers),
            OUTPUT_AT=tuple(self.output_at),
            FIRST_TILE=tuple(accumulate(counts, initial=0)),
            LAYERS=len(layers),
            RATE_COLUMNS=RATE_COLUMNS,
            ADAMW=settings.optimizer == "adamw",
            MOMENTUM=settings.momentum,
            BETA2=settings.beta2,
            EPSILON=EPSILON,
            B=self.batch,
            **self.common,
            **tiles,
        )

    def _product(self, n: int, chunk: Chunk) -> dict[str, Any]:
        """The arguments of every kernel that multiplies by layer n's weight."""
        layer, members = self.stack.layers[n], self.job.members
        weight = members.view(members.values, layer.weight)
        return {"weight": weight, "batch": chunk.batch, "I": layer.inputs, "O": layer.outputs, **self.common}

    def _layer(self, n: int, chunk: Chunk, keys: Tensor) -> dict[str, Any]:
        """The arguments of layer n's forward pass."""
        layer, members = self.stack.layers[n], self.job.members
        return self._product(n, chunk) | {
            "x": self._of(self.activations, n - 1) if n else self.stack.x,
            "rows": chunk.rows,
            "bias": members.view(members.values, layer.bias or layer.weight),
            "keys": keys,
            "rate": float(layer.dropout) if self.dropping else 0.0,
            "GATHER": n == 0,
            "BIAS": bool(layer.bias),
            "VALUE": to_triton(layer.activation.value),
            "BACKWARD": to_triton(layer.activation.backward),
            "OPTION": float(layer.option[0]) if layer.option else None,
            "DROPOUT": bool(layer.dropout),
        }

    def _gradients(self, n: int) -> dict[str, Tensor]:
        """Where layer n's ∂L/∂z is, and where the layer before it has its slopes and takes its own."""
        before = {"slope_in": self._of(self.slopes, n - 1), "grad_in": self._of(self.grads, n - 1)}
        return {"grad_out": self._of(self.grads, n), **before}

    def _of(self, buffer: Tensor, n: int) -> Tensor:
        return buffer[:, self.output_at[n] :]

    def _tile(self, kernel: str, rows: int, columns: int) -> Tile:
        """For a kernel whose largest result has that size."""
        small, large = self.tiles[kernel, self.precision]
        return large if rows * columns * self.members >= MANY_TILES * 16 * 32 else small


def _fitted(tile: Tile, rows: int, columns: int, depth: int) -> dict[str, int]:
    """A kernel's arguments for that tile, cut down to a (rows, depth) @ (depth, columns) product."""
    sides = {"BM": _fit(tile.rows, rows), "BN": _fit(tile.columns, columns), "BK": _fit(tile.depth, depth)}
    return sides | {"num_warps": tile.warps}


def _fit(tile: int, length: int) -> int:
    """A tile's side, cut down to a short matrix: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, next_power_of_2(min(tile, length)))
