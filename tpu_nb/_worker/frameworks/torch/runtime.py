"""PyTorch, as the executor needs it. It never touches JAX, whose back end would take the chips."""

from __future__ import annotations

import contextlib
import functools
import gzip
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpu_nb._protocol import environ, wire
from tpu_nb._protocol.contract import TRACE_NAME
from tpu_nb._worker.frameworks import chips
from tpu_nb._worker.frameworks.axes import axes_of, in_a_grid
from tpu_nb._worker.frameworks.torch import collectives, errors, joining, tensors
from tpu_nb._worker.frameworks.torch.arrays import TorchArrays
from tpu_nb.errors import TpuError

_LONGEST_PAUSE = 0.05


class Runtime:
    arrays = TorchArrays()
    after_join = joining.after_join
    how_to_join = "torch.distributed.init_process_group()"
    pending_work = staticmethod(collectives.over_a_while)

    def __init__(self) -> None:
        self.broken = False
        self._probe: threading.Thread | None = None
        self._is_stopping = False

    def join(self) -> int:
        import torch

        torch.distributed.init_process_group()
        if chips.are_wanted():
            torch.zeros(1, device="tpu").cpu()  # which is where a missing TPU shows
        return int(os.environ[environ.HOST_VARIABLE])

    def join_on_import(self) -> None:
        if "torch" in sys.modules:
            self.join()
        else:
            joining.on_import.append(self.join)

    def process_index(self) -> int | None:
        return int(os.environ[environ.HOST_VARIABLE]) if joining.is_joined() else None

    def adapt(self, shell: Any) -> None:
        joining.is_executor = True
        for module in ("torch.distributed.tensor", "torch.distributed.tensor._api"):
            shell.display_formatter.formatters["text/plain"].for_type_by_name(module, "DTensor", _describe)

    def settle(self, elapsed: float) -> Exception | None:
        try:
            self._launch()
            self._wait()
        except Exception as error:
            self.note_failure(error)
            return error.with_traceback(None)
        return None

    def passes_within(self, timeout: float | None) -> bool:
        """A wait that has not ended is shared, so threads do not pile up behind a hang."""
        probe = self._probe
        if not probe or not probe.is_alive():
            probe = threading.Thread(target=self._wait_quietly, daemon=True)
            probe.start()
            self._probe = probe
        probe.join(timeout)
        return not probe.is_alive()

    def note_failure(self, error: BaseException) -> None:
        self.broken = self.broken or errors.breaks_collectives(error)

    def devices(self) -> list[wire.Header]:
        used = total = None
        if joining.is_joined() and chips.are_wanted():
            free, total = sys.modules["torch"].accelerator.get_memory_info()
            used = total - free
        return [{"coords": None, "hbm": used, "hbm_total": total, "duty": None}] * joining.is_joined()

    @contextlib.contextmanager
    def traced(self, namespace: dict[str, Any], scratch: Path) -> Iterator[None]:
        import torch

        with torch.profiler.profile(acc_events=True) as profile:
            yield
        with tempfile.NamedTemporaryFile(dir=scratch, suffix=".json") as file:
            profile.export_chrome_trace(file.name)
            namespace[TRACE_NAME] = {"pt.trace.json.gz": gzip.compress(Path(file.name).read_bytes(), 1)}

    def forget_compiled(self) -> None:
        if dynamo := sys.modules.get("torch._dynamo"):
            dynamo.reset()

    def mesh(self, ici: Mapping[str, int] | None, dcn: Mapping[str, int] | None, num_slices: int) -> Any:
        import torch
        from torch.distributed.device_mesh import DeviceMesh

        self.join()
        size = torch.distributed.get_world_size()
        names, inner, outer = axes_of(ici, dcn, size, num_slices)
        grid = in_a_grid(range(size), inner, outer)
        if chips.are_wanted():  # TorchTPU lays the axes along the ICI links
            across = tuple(outer) if math.prod(outer) > 1 else None
            lay_out = torch.tpu.distributed.topology_aware_mesh
            grid = lay_out("tpu", grid.shape, dcn_mesh_shape=across, allow_split_physical_axes=True)
        return DeviceMesh("tpu" if chips.are_wanted() else "cpu", grid.tolist(), mesh_dim_names=names)

    def should_stop(self, step: int) -> bool:
        import torch

        if not joining.is_joined():
            raise TpuError(f"host.should_stop needs the ranks to be joined. Call {self.how_to_join} first.")
        if not self._is_stopping:
            flag = torch.tensor([float(joining.told_to_stop)], device="cpu", dtype=torch.float32)
            torch.distributed.all_reduce(flag, group=self._own_group)
            self._is_stopping = bool(flag)
        return self._is_stopping

    def number(self, value: Any) -> float:
        if tensors.is_dtensor(value) and not all(it.is_replicate() for it in value.placements):
            raise TpuError(
                f"This DTensor is {value.placements}, so one rank has only a part of it. Give host.report its "
                "full_tensor(), which all ranks must call."
            )
        if tensors.is_tensor(value) and value.numel() != 1:
            raise ValueError
        return float(value.detach() if tensors.is_tensor(value) else value)

    @functools.cached_property
    def _own_group(self) -> Any:
        """So that ours never pairs with one of the user's collectives."""
        return sys.modules["torch.distributed"].new_group(backend="gloo")

    def _launch(self) -> None:
        """What the main thread has only noted so far."""

    def _wait(self) -> None:
        if chips.are_wanted() and joining.is_joined():
            sys.modules["torch"].accelerator.synchronize()
        pause = 0.001
        while collectives.any_open():
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _wait_quietly(self) -> None:
        try:
            self._wait()
        except Exception as error:
            self.note_failure(error)


def _describe(tensor: Any, printer: Any, cycle: bool) -> None:
    """Its own repr shows one rank's part, which is easily taken for the whole."""
    if all(it.is_replicate() for it in tensor.placements) and tensors.is_ready(tensor):
        printer.text(f"DTensor({tensors.own_part(tensor).detach()!r}, replicated)")
        return
    mesh = tensor.device_mesh
    axes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh.mesh_dim_names else tuple(mesh.shape)
    printer.text(
        f"DTensor(shape={tuple(tensor.shape)}, dtype={tensor.dtype}, placements={tensor.placements} over {axes})"
    )
