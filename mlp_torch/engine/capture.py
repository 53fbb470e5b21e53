"""Records a function's work on the GPU as a CUDA graph, so that repeating it costs a single launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


class CaptureError(Exception):
    """The function runs, but CUDA could not record it."""


def captured(run: Callable[[], None]) -> Callable[[], None]:
    """A function that replays what `run` does. `run` is called once for real first.

    That first call compiles kernels and lets cuBLAS set itself up, neither of which may happen during a capture.
    """
    stream, graph, pool = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            run()
            try:
                with (
                    _without_collector(),
                    _own_workspace(),
                    torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
                ):
                    run()
            except RuntimeError as error:
                _end_failed_capture(pool, stream)
                raise CaptureError(str(error.__context__ or error).strip().partition("\n")[0]) from error
    finally:
        torch.cuda.current_stream().wait_stream(stream)

    def replay(buffers: object = run) -> None:  # the graph has only their addresses, so `run` keeps the buffers alive
        graph.replay()

    return replay


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its scratch memory from the graph's own pool, which lives exactly as long as the graph.

    Otherwise the graph would use the workspace that torch keeps for the stream. Lightning frees that when a Trainer
    starts, and torch frees it when another graph of the same stream is destroyed. Clearing it again afterwards keeps
    later work out of this graph's memory. torch's own compiler does the same.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _without_collector() -> Iterator[None]:
    """Python's garbage collector might destroy an old graph, which would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _end_failed_capture(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """Some versions of torch leave the allocator and the random numbers as if the capture were still going on."""
    with suppress(RuntimeError):  # raised where torch has done this itself
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # Only a capture that succeeds frees the random numbers.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local"):
        torch.zeros(1, device="cuda")
