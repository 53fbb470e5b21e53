"""Compiles the fused engine for a GPU that is not here, and prints what each binary needs as JSON.

The interpreter accepts code that the compiler rejects. This is a program of its own because Triton decides between the
two when it is imported.
"""

import json
import random
import re
import subprocess
import sys
from itertools import cycle
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

from mlp_torch import MLP
from mlp_torch.activations import ACTIVATIONS
from mlp_torch.backprop.loss_rules import LOSS_RULES
from mlp_torch.backprop.registry import layers_of
from mlp_torch.engine.job import Job
from mlp_torch.engine.kernels.launch import FusedStep
from mlp_torch.engine.stack import as_stack
from mlp_torch.engine.step import Chunk
from mlp_torch.runtime import gpu_precision
from mlp_torch.settings import Settings
from scripts.bench.work import WORKLOADS, Work
from tests.helpers import target_for

binaries = {}


def compile_only(kernel, grid):
    def launch(*args, **options):
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        if binary.hash not in binaries:
            sizes = {
                name: options[name] for name in ("SIZES", "I", "O", "BM", "BN", "BK", "PRECISION") if name in options
            }
            binaries[binary.hash] = (
                {"kernel": kernel.__name__, "shared": binary.metadata.shared} | usage(binary) | sizes
            )

    return launch


def usage(binary):
    """Each thread's registers, and the bytes that did not fit in them."""
    with NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"]), file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack, local = (int(re.search(rf"\b{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {"registers": registers, "spilled": stack + local}


def build(model, inputs, outputs, kind, precision, **settings):
    """Returns how many binaries a full and a short batch need between them."""
    rows, before = settings["batch_size"] + 1, len(binaries)
    x, y = torch.randn(rows, inputs), target_for(kind, (rows,), outputs)
    job = Job(model, x, y, kind(), 0, Settings(device="cpu", **settings))
    with gpu_precision(precision):
        step = FusedStep(job, as_stack(job, layers_of(job.members.networks[0]), layers_of(job.loss)[0]))
    for shape in ((2, rows - 1), (1, 1)):
        step.bind(Chunk(job, *shape))()
    return len(binaries) - before


def build_work(work, precision, members=1, dropout=0.0):
    model, (inputs, *_, outputs) = work.model(dropout=dropout), work.sizes
    return build(model, inputs, outputs, nn.CrossEntropyLoss, precision, batch_size=work.batch, members=members)


def pretend(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_only


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    usual = build_work(WORKLOADS["image"], "tf32", dropout=0.2)
    for precision in ("tf32", "float32"):
        for name in ("small", "table", "image"):
            for members in (1, 32):
                build_work(WORKLOADS[name], precision, members)
        build_work(WORKLOADS["wide"], precision)
        build_work(Work.drawn(random.Random(2)), precision)  # odd sizes, whose loads cannot be vectorised
    build(MLP([300, 300, 300, 256]), 300, 256, nn.MSELoss, "float32", batch_size=300, optimizer="sgd")
    build(MLP([256, 256, 256, 256], bias=False), 256, 256, nn.CrossEntropyLoss, "tf32", batch_size=512, members=64)
    for kind, activation in zip(LOSS_RULES, cycle(ACTIVATIONS.values())):  # every formula, in the head
        head = nn.Sequential(nn.Linear(3, 2), activation.layer(**activation.variant))
        build(head, 3, 2, kind, "tf32", batch_size=4)
    print(json.dumps({"binaries": list(binaries.values()), "usual": usual}))
