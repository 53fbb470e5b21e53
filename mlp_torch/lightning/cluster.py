"""This process's place among those of one run, and starting the others where no launcher has."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from mlp_torch.memory import require_memory
from mlp_torch.recipe import Recipe
from mlp_torch.runtime import resolve_device

OUR_WORKER = "MLP_TORCH_WORKER"  # set for the processes that `workers` starts
PROCESS_BYTES = 3e8  # at least, once torch is imported


@dataclass(frozen=True)
class Cluster:
    devices: int = 1  # on each machine
    nodes: int = 1
    launcher: ClusterEnvironment | None = None  # what has started all the processes, if anything has

    @classmethod
    def of(cls, recipe: Recipe) -> "Cluster":
        size = recipe.devices * recipe.nodes
        launcher: ClusterEnvironment | None = None
        if TorchElasticEnvironment.detect():
            launcher, name = TorchElasticEnvironment(), "torchrun"
        elif size > 1 and int(os.environ.get("SLURM_NTASKS", 1)) > 1 and SLURMEnvironment.detect():
            if os.environ.get("SLURM_NTASKS_PER_NODE") != str(recipe.devices):
                raise ValueError(
                    f"under SLURM, --devices {recipe.devices} needs as many tasks on each machine; "
                    f"give sbatch or srun --ntasks-per-node {recipe.devices}"
                )
            launcher, name = SLURMEnvironment(auto_requeue=False), "SLURM"
        if launcher and launcher.world_size() != size:
            raise ValueError(
                f"{name} started {launcher.world_size()} processes, but --devices {recipe.devices} times --nodes "
                f"{recipe.nodes} is {size}; pass the processes on each machine as --devices and the machines as --nodes"
            )
        require_memory(PROCESS_BYTES * (recipe.devices - 1), f"{recipe.devices:,} processes", "lower --devices")
        if not launcher and recipe.nodes > 1:
            raise ValueError("several machines need a launcher; start this on each with torchrun, or with SLURM's srun")
        if os.environ.get(OUR_WORKER):
            threading.Thread(target=_end_with_parent, daemon=True).start()
        return cls(recipe.devices, recipe.nodes, launcher if size > 1 else None)

    @property
    def size(self) -> int:
        return self.devices * self.nodes

    @property
    def is_first(self) -> bool:
        """The first process alone reads and writes the run's folder, and prints."""
        return self.launcher is None or self.launcher.global_rank() == 0

    def device(self, name: str) -> torch.device:
        device = resolve_device(name)
        if self.size == 1 or device.type == "cpu":
            return device
        if self.devices > (count := torch.cuda.device_count()):
            remedy = "lower it"
            if isinstance(self.launcher, SLURMEnvironment):
                remedy = (
                    f"every task must see all of its machine's GPUs, so ask SLURM for --gpus-per-node {self.devices}, "
                    "without --gpus-per-task or --gpu-bind"
                )
            raise ValueError(f"--devices is {self.devices}, but this process sees only {count} of the GPUs; {remedy}")
        return torch.device("cuda", self.launcher.local_rank() if self.launcher else 0)

    @contextmanager
    def workers(self, config: Path) -> Iterator["Cluster"]:
        """Start this machine's other processes on the same options, as torchrun would, unless a launcher has."""
        if self.launcher or self.size == 1:
            yield self
            return
        shared = {"WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": self.size, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "one"}
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": LightningEnvironment().main_port}
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        threads = max(1, torch.get_num_threads() // self.size)

        def variables(rank: int) -> dict[str, str]:
            own = {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": threads}
            return {name: str(value) for name, value in (loopback | shared | address | own).items()}

        command, ending = [sys.executable, "-m", "mlp_torch", "train", "--config", str(config)], threading.Event()
        with ExitStack() as stack:
            for rank in range(1, self.size):
                # In a session of its own a worker gets no Ctrl-C: the processes agree on the step to stop at.
                environment = os.environ | variables(rank) | {OUR_WORKER: "1"}
                worker = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
                stack.enter_context(worker)  # closing its input ends it
                threading.Thread(target=_end_with_worker, args=(worker, ending), daemon=True).start()
            stack.callback(ending.set)
            stack.callback(_restore, dict(os.environ))
            os.environ.update(variables(0))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            yield Cluster(self.devices, self.nodes, TorchElasticEnvironment())


def _restore(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def _end_with_parent() -> None:
    """A process left alone would wait for the others for half an hour. Its input closes however the first ends."""
    os.read(0, 1)
    os._exit(0)


def _end_with_worker(worker: "subprocess.Popen[bytes]", ending: threading.Event) -> None:
    if (status := worker.wait()) and not ending.wait(5):
        print(f"error: one of the run's processes ended with status {status}; continue with --resume", file=sys.stderr)
        os._exit(1)
