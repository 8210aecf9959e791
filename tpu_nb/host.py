"""For code that runs on a host: `from tpu_nb import host`.

Attributes:
    index: This host's number, as messages and views give it. On a TPU, `jax.process_index()` can differ from it.
    count: How many hosts the job has, over all its slices.
    storage: A `Path` that all hosts and all restarts of this job share. Each job name has its own, inside the place
        that the `storage` option names.
"""

from __future__ import annotations

import difflib
import json
import operator
import os
import select
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex

from tpu_nb._protocol import environ
from tpu_nb._protocol.names import resource_name
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._worker.frameworks.base import current
from tpu_nb.errors import TpuError

__all__ = ["count", "index", "mesh", "report", "should_stop", "storage", "storage_of"]

index: int
count: int
storage: Path
_NUMBERS = {"index": environ.HOST_VARIABLE, "count": environ.HOSTS_VARIABLE}


def mesh(ici: Mapping[str, int] | None = None, dcn: Mapping[str, int] | None = None) -> Any:
    """A mesh of all devices. Its `dcn` axes come first and cross slices, and its `ici` axes stay inside one.

    It is a `jax.sharding.Mesh`, PyTorch's `DeviceMesh` or torch_xla's `Mesh`, as the slice's `framework` has it.

    In each, one size may be -1, for what the others leave. A name that is in both is one axis that does both.

    Args:
        ici: Sizes that multiply to the devices in a slice. By default, `{"fsdp": -1}`.
        dcn: Sizes that multiply to the number of slices. By default, `{"data": -1}` if there are several.

    Raises:
        ShapeError: The sizes do not fit.

    Example:
        >>> mesh = host.mesh(ici={"fsdp": -1, "tensor": 2}, dcn={"data": -1})
    """
    _check_on_host("mesh")
    return current().mesh(ici, dcn, int(os.environ[environ.SLICES_VARIABLE]))


def should_stop(step: SupportsIndex) -> bool:
    """Whether the job is being preempted. It turns true on all hosts at the same step, and stays true.

    Call it on every host with the same rising steps. When it is true, save and end: the job then starts again.

    Example:
        >>> if host.should_stop(step):
        ...     save(step, state)
        ...     break
    """
    _check_on_host("should_stop")
    try:
        number = operator.index(step)
    except TypeError:
        raise TpuError(f"host.should_stop takes the number of the step, not {a_or_an(type(step).__name__)}.") from None
    return current().should_stop(number)


def report(**numbers: SupportsFloat | str) -> None:
    """Record numbers for `job.metrics()` and the curves in the job's display. `step`, if given, is their x axis.

    Every host may call it: of each name, the first host to report it is heard. It waits for a JAX value to be ready.
    Text given as `run` labels the numbers, and each run gets a curve of its own.

    Example:
        >>> host.report(step=step, loss=loss)
        >>> host.report(run=f"rate {rate}", step=step, loss=loss)
    """
    _check_on_host("report")
    values: dict[str, float | str] = {}
    for name, number in numbers.items():
        try:
            values[name] = number if name == "run" and isinstance(number, str) else current().number(number)
        except (TypeError, ValueError):
            raise TpuError(f"host.report takes single numbers, and {name} is not one. Report its mean, say.") from None
    line = json.dumps([time.time(), values]).encode() + b"\n"
    if len(line) > select.PIPE_BUF:  # past which the lines of two processes could mix
        raise TpuError(f"One host.report holds {select.PIPE_BUF:,} bytes, about 100 numbers. Split it into several.")
    with open(os.environ[environ.REPORTS_VARIABLE], "wb", buffering=0) as pipe:
        pipe.write(line)


def storage_of(name: str) -> Path:
    """The `host.storage` of the job of this name, which must have had the same `storage` option.

    Example:
        >>> state = restore(host.storage_of("explore") / "checkpoints")
    """
    _check_on_host("storage_of")
    own = _own_storage()
    if not (folder := own.with_name(resource_name(name))).is_dir() and folder != own:
        close = difflib.get_close_matches(folder.name, [it.name for it in own.parent.glob("[!.]*")], 1)
        advice = f"Did you mean {close[0]!r}?" if close else "Give both jobs the same storage=."
        raise TpuError(f"No job named {name!r} has a folder in this job's storage. {advice}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def __getattr__(name: str) -> Path | int:
    if name in _NUMBERS:
        _check_on_host(name)
        return int(os.environ[_NUMBERS[name]])
    if name != "storage":
        raise AttributeError(f"tpu_nb.host has no {name!r}. It has {', '.join(__all__)}.")
    _check_on_host("storage")
    (folder := _own_storage()).mkdir(parents=True, exist_ok=True)
    return folder


def _own_storage() -> Path:
    if not (folder := os.environ.get(environ.STORAGE_VARIABLE)):
        raise TpuError('This job has no storage. Give it some: cluster.slice(..., storage="gs://BUCKET/PATH")')
    return Path(folder)


def __dir__() -> list[str]:
    # `help` reads every name that is listed, and reading these can raise.
    return [name for name in __all__ if name not in ("storage", *_NUMBERS)]


def _check_on_host(name: str) -> None:
    if environ.HOST_VARIABLE not in os.environ:
        raise TpuError(f"host.{name} works only on a host. Use it in a %%tpu cell, or in code given to tpu.submit.")
