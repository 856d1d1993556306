"""Starting a job's processes. Detectron2's `launch` needs GPUs, and does not know torchrun."""

import datetime
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import parent_process

import torch
from detectron2.utils import comm
from torch import distributed, multiprocessing

from ..utils.errors import DapeError

# The others wait while one process fills the feature cache or scores.
TIMEOUT = datetime.timedelta(hours=3)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """
    Attributes:
        processes: on each machine; one for each GPU, or on CPUs any number.
        url: where the processes meet, such as tcp://HOST:PORT. Only several machines need it.
    """

    device: str
    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = ""


def launch(work: Callable[[], None], cluster: Cluster) -> None:
    """Run `work` in each of this machine's processes. Under torchrun, those exist already."""
    if distributed.is_torchelastic_launched():
        if cluster.processes * cluster.machines > 1:
            raise DapeError("torchrun starts the processes: drop --num-gpus and --num-machines.")
        check_processes(int(os.environ["LOCAL_WORLD_SIZE"]), cluster.device)
        take_share(int(os.environ["LOCAL_RANK"]), 1, cluster.device)  # torchrun sets the threads
        _join(
            work, cluster.device, "env://", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        )
        return
    if not 0 <= cluster.machine_rank < cluster.machines:
        raise DapeError("--machine-rank must be from 0 to one less than --num-machines.")
    if cluster.processes * cluster.machines == 1:
        work()
        return
    check_processes(cluster.processes, cluster.device)
    if cluster.machines > 1 and "://" not in cluster.url:
        raise DapeError("Several machines need --dist-url tcp://HOST:PORT, naming the first one.")
    url = cluster.url if cluster.machines > 1 else _free_local_url()
    try:
        multiprocessing.spawn(_start, (work, cluster, url), cluster.processes)
    except multiprocessing.ProcessExitedException as error:
        raise DapeError(f"Stopped, since {error}.") from error


def check_processes(count: int, device: str) -> None:
    """Refuse more processes on this machine than it has GPUs for."""
    if device not in ("cpu", "cuda"):
        raise DapeError(f"Several processes cannot share {device}; set MODEL.DEVICE cuda.")
    if device == "cuda" and count > torch.cuda.device_count():
        raise DapeError(f"{count} GPUs wanted, but this machine has {torch.cuda.device_count()}.")


def take_share(index: int, sharers: int, device: str) -> None:
    """Give a process its GPU, and its share of the cores among `sharers`."""
    torch.set_num_threads(max(1, torch.get_num_threads() // sharers))
    if device == "cuda":
        torch.cuda.set_device(index)


def end_with_parent() -> None:
    """A killed command must not leave workers behind that hold its locks, memory and GPUs."""

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _free_local_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def _start(index: int, work: Callable[[], None], cluster: Cluster, url: str) -> None:
    take_share(index, cluster.processes, cluster.device)
    rank = cluster.machine_rank * cluster.processes + index
    _join(work, cluster.device, url, rank, cluster.machines * cluster.processes)


def _join(work: Callable[[], None], device: str, url: str, rank: int, size: int) -> None:
    backend = "gloo" if device == "cpu" else "nccl"
    # gloo greets on standard output, which is for results, when it first connects.
    stdout = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        distributed.init_process_group(backend, url, TIMEOUT, world_size=size, rank=rank)
        comm.all_gather(None)
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
    work()
    distributed.destroy_process_group()
