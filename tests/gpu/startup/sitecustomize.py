"""With this folder on PYTHONPATH, every Python process has a simulated GPU from its start."""

import atexit
import os
import sys

if not sys.orig_argv[-1].startswith("from multiprocessing.resource_tracker"):  # which needs no torch
    os.environ["TRITON_INTERPRET"] = "1"

    from tests.gpu.simulation.patches import simulated_gpus

    (simulation := simulated_gpus()).__enter__()
    atexit.register(simulation.__exit__, None, None, None)
