"""What PyTorch/XLA needs before Python starts. pip does not check that its torch is of the same minor version."""

from __future__ import annotations

from collections.abc import Callable

from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.frameworks import chips
from tpu_nb._worker.frameworks.base import Seat, Unfit
from tpu_nb._worker.frameworks.torch.startup import minor_of

TITLE = "PyTorch/XLA"
SIGTERM_GOES_TO_ALL = False
_LAST = "2.9.0"  # there will be no later one


def requirements(config: WorkerConfig, chosen: set[str], present: Callable[[str], str | None]) -> list[str]:
    if not chips.are_wanted() and config.hosts > 1:
        raise Unfit("On CPUs, PyTorch/XLA cannot join several hosts. Use a shape of one host, such as v5e-4.")
    if chosen & {"torch", "torch-xla"}:
        return [] if "torch-xla" in chosen or present("torch_xla") else [_with_libtpu(_LAST)]
    torch, xla = present("torch"), present("torch_xla")
    cure = f'Pass pip=["torch=={xla or _LAST}", "{_with_libtpu(xla or _LAST)}"].'
    if not torch and not chips.are_wanted():  # PyPI's comes with gigabytes of CUDA
        raise Unfit(f"It has no torch. {cure}")
    if torch and minor_of(torch) != minor_of(xla or _LAST):
        raise Unfit(f"It has torch {torch}, and torch_xla {xla or _LAST} needs one of its own minor version. {cure}")
    has_libtpu = present("libtpu") or present("libtpu-nightly") or not chips.are_wanted()
    return [
        *([] if torch else [f"torch=={xla or _LAST}"]),
        *([] if xla and has_libtpu else [_with_libtpu(xla or _LAST)]),
    ]


def variables(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    """libtpu finds its peers as it does for JAX. The address is for the checkpoints' process group."""
    address, _, port = seat.coordinator.rpartition(":")
    on_cpus = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(config.devices_per_host)}
    return {
        "MASTER_ADDR": address.strip("[]"),
        "MASTER_PORT": port,
        **({"PJRT_DEVICE": "TPU"} if chips.are_wanted() else on_cpus),
    }


def overrides(config: WorkerConfig, seat: Seat) -> dict[str, str]:
    return {}


def preloads(config: WorkerConfig) -> list[str]:
    return ["torch", "torch_xla"]


def _with_libtpu(version: str) -> str:
    return f"torch_xla{'[tpu]' * chips.are_wanted()}=={version}"
