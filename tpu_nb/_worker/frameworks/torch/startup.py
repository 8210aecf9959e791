"""What PyTorch needs before Python starts. TorchTPU reads its variables when torch is imported, and never again."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from tpu_nb._protocol import environ
from tpu_nb._protocol.contract import MEGASCALE_PORT, WorkerConfig
from tpu_nb._worker.frameworks import chips
from tpu_nb._worker.frameworks.base import Seat, Unfit

TITLE = "PyTorch"
SIGTERM_GOES_TO_ALL = False  # a DataLoader's workers would die of it, before there is a checkpoint
_TORCH_TPU, _OLDEST, _NEWEST = "0.2.0", (2, 11), (2, 15)  # and the versions of torch that it takes
_OLDEST_ON_CPUS = (2, 9)
_FIRST_PORT = 8070  # TorchTPU's own choice


def requirements(config: WorkerConfig, chosen: set[str], present: Callable[[str], str | None]) -> list[str]:
    version = None if "torch" in chosen else present("torch")
    if not chips.are_wanted():
        check_on_cpus(version, chosen)
        return [] if present("numpy") or "numpy" in chosen else ["numpy"]
    if present("torch-tpu") or "torch-tpu" in chosen:
        return []
    if sys.version_info < (3, 12):
        raise Unfit(
            f"TorchTPU needs Python 3.12 or later, and the host has {sys.version.split()[0]}. Run the notebook on a "
            'later Python, which the hosts then get, or pass image="python:3.12".'
        )
    if version and not _OLDEST <= minor_of(version) <= _NEWEST:
        raise Unfit(
            f"The host has torch {version}, and TorchTPU {_TORCH_TPU} needs {_dotted(_OLDEST)} to {_dotted(_NEWEST)}. "
            f'Pass pip=["torch=={_dotted(_NEWEST)}.0"], or framework="torch_xla" if that is what the host has.'
        )
    return [f"torch-tpu=={_TORCH_TPU}"]  # which brings a torch and a libtpu that fit


def check_on_cpus(version: str | None, chosen: set[str]) -> None:
    """PyPI's torch comes with gigabytes of CUDA, so on CPUs it is installed only on request."""
    if "torch" not in chosen and (not version or minor_of(version) < _OLDEST_ON_CPUS):
        raise Unfit(
            f"It has {f'torch {version}' if version else 'no torch'}, and needs {_dotted(_OLDEST_ON_CPUS)} or later. "
            'Pass pip=["torch"]. For the local cluster, you can also install it beside the notebook.'
        )


def variables(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    """torchrun's, and TorchTPU's."""
    per_host = config.ranks_per_host
    rank, (address, _, port) = seat.host * per_host + seat.local_rank, seat.coordinator.rpartition(":")
    found = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), config.members),
        **dict.fromkeys(("GROUP_RANK", "NODE_RANK"), seat.host),
        **dict.fromkeys(("GROUP_WORLD_SIZE", "NNODES"), config.hosts),
        "LOCAL_RANK": seat.local_rank,
        "LOCAL_WORLD_SIZE": per_host,
        "MASTER_ADDR": address.strip("[]"),
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": config.name,
        "TORCHELASTIC_RESTART_COUNT": os.environ.get(environ.ATTEMPT_VARIABLE) or 0,
        "OMP_NUM_THREADS": 1,
        "TORCH_FR_BUFFER_SIZE": 128,  # of the latest collectives, which show who waits for whom
        **(_for_torch_tpu(config, seat, port) if chips.are_wanted() else {}),
    }
    return {name: str(value) for name, value in found.items()}


def preloads(config: WorkerConfig) -> list[str]:
    return [] if chips.are_wanted() else ["torch", "torch.distributed.tensor"]


def minor_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


def _for_torch_tpu(config: WorkerConfig, seat: Seat, port: str) -> dict[str, object]:
    """Each slice is built by itself. `overrides` has what joins them."""
    first = seat.host - seat.host % config.hosts_per_slice
    own_slice = seat.addresses[first : first + config.hosts_per_slice]
    hosts = [f"[{it}]" if ":" in it else it for it in own_slice]
    sides = [*config.topology, 1][:3] + ([cores] if (cores := config.devices_per_chip) > 1 else [])
    return {
        "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(
            f"{host}:{_FIRST_PORT + rank}" for host in hosts for rank in range(config.ranks_per_host)
        ),
        "TORCH_TPU_TOPOLOGY": ",".join(map(str, sides)),
        "TORCH_TPU_XPROF_SESSION_ID": port,  # any number that all ranks share
    }


def overrides(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    """GKE and TPU VMs set these for one process on a host."""
    if config.num_slices == 1 or not chips.are_wanted():
        return {}
    coordinator = os.environ.get("MEGASCALE_COORDINATOR_ADDRESS", "")
    first_port = int(os.environ.get("MEGASCALE_PORT") or MEGASCALE_PORT)
    return {
        "MEGASCALE_COORDINATOR_ADDRESS": coordinator if ":" in coordinator else f"{coordinator}:{first_port}",
        "MEGASCALE_PORT": str(first_port + seat.local_rank),
    }


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
