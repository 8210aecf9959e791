"""PyTorch/XLA, as the executor needs it. Its work is lazy: nothing runs until a sync, or until a value is read."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_nb._protocol import environ, wire
from tpu_nb._worker.frameworks.axes import axes_of
from tpu_nb._worker.frameworks.torch import joining, runtime
from tpu_nb._worker.frameworks.torch.arrays import TorchArrays
from tpu_nb._worker.frameworks.torch_xla.pull import XlaPacker
from tpu_nb._worker.values import TravelError
from tpu_nb.errors import TpuError


class XlaArrays(TorchArrays):
    packer_type = XlaPacker

    def layout(self, name: str, namespace: Mapping[str, Any]) -> wire.Header:
        raise TravelError('topology(of=) shows the arrays of JAX and of framework="torch", and not torch_xla\'s.')


class Runtime(runtime.Runtime):
    arrays = XlaArrays()

    def __init__(self) -> None:
        super().__init__()
        self._index: int | None = None

    def join(self) -> int:
        import torch
        import torch_xla.runtime

        if self._index is None:
            torch_xla.runtime.use_spmd()
            self._index = int(torch_xla.runtime.process_index())  # which opens the devices
            torch.distributed.init_process_group()
        return self._index

    def join_on_import(self) -> None:
        """torch_xla imports torch, so the hook on that would come too soon."""
        self.join()

    def process_index(self) -> int | None:
        return (
            self._index
            if self._index is not None or not joining.is_joined()
            else int(os.environ[environ.HOST_VARIABLE])
        )

    def adapt(self, shell: Any) -> None:
        """Reading an XLA tensor runs a program, which the other hosts would miss if only one showed it."""
        super().adapt(shell)
        if os.environ[environ.HOSTS_VARIABLE] == "1":
            return
        show = shell.display_formatter.format

        def without_reading(*args: Any, **options: Any) -> Any:
            with _described_only():
                return show(*args, **options)

        shell.display_formatter.format = without_reading

    def devices(self) -> list[wire.Header]:
        """In SPMD mode it does not tell their memory."""
        return []

    def traced(self, namespace: dict[str, Any], scratch: Path) -> Any:
        raise TpuError("--profile does not see torch_xla's devices. Use torch_xla.debug.profiler in the cell.")

    def mesh(self, ici: Mapping[str, int] | None, dcn: Mapping[str, int] | None, num_slices: int) -> Any:
        import torch_xla.distributed.spmd as spmd
        import torch_xla.runtime

        count = torch_xla.runtime.global_runtime_device_count()
        names, inner, outer = axes_of(ici, dcn, count, num_slices)
        if math.prod(outer) > 1:
            return spmd.HybridMesh(ici_mesh_shape=tuple(inner), dcn_mesh_shape=tuple(outer), axis_names=names)
        return spmd.Mesh(list(range(count)), tuple(inner), names)

    def _launch(self) -> None:
        if self._index is not None:
            sys.modules["torch_xla"].sync()

    def _wait(self) -> None:
        if self._index is not None:
            sys.modules["torch_xla.core.xla_model"].wait_device_ops()


@contextlib.contextmanager
def _described_only() -> Iterator[None]:
    if not (text := sys.modules.get("torch._tensor_str")):
        yield
        return
    whole = text._str

    def describe(tensor: Any, **options: Any) -> Any:
        is_xla = tensor.device.type == "xla"
        return (
            f"tensor(shape={tuple(tensor.shape)}, dtype={tensor.dtype}, device='xla')"
            if is_xla
            else whole(tensor, **options)
        )

    text._str = describe  # type: ignore[attr-defined]
    try:
        yield
    finally:
        text._str = whole  # type: ignore[attr-defined]
