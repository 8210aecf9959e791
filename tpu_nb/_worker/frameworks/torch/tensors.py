"""Reading tensors from the side thread, and which part of a DTensor a rank holds. No collective runs."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.torch import collectives
from tpu_nb._worker.values import TravelError

Runs = list[range]  # of indices along one dimension
Bounds = tuple[tuple[int, int], ...]


def is_tensor(value: Any) -> bool:
    return objects.is_a(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dtensor(value: Any) -> bool:
    return objects.is_a(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_mesh(value: Any) -> bool:
    return objects.is_a(value, getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", ()))


def is_wrapped(value: Any) -> bool:
    """Whether it is a module with FSDP or DDP in it, which holds process groups."""
    fsdp, torch = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch")
    if not torch or not objects.is_a(value, torch.nn.Module):
        return False
    kinds = (torch.nn.parallel.DistributedDataParallel, *([fsdp.FSDPModule] if fsdp else []))
    return any(isinstance(module, kinds) for module in value.modules())


def own_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def is_ready(tensor: Any) -> bool:
    """The result of a collective is waited for only when it is first used."""
    return getattr(own_part(tensor), "completed", True) or not collectives.any_open()


def readable(tensor: Any, path: str) -> Any:
    """This rank's part, as a plain tensor on the CPU."""
    if not is_ready(tensor):
        raise TravelError(f"`{path}` is pending: the collective that makes it has not finished.")
    local = own_part(tensor)
    local = local.trigger_wait() if hasattr(local, "trigger_wait") else local
    if local.is_meta or (local.numel() and local.device.type == "cpu" and not local.untyped_storage().nbytes()):
        raise TravelError(f"`{path}` has no data: it is on the meta device, or FSDP has freed it.")
    return local.detach().cpu()


def is_dense(tensor: Any) -> bool:
    return tensor.layout == sys.modules["torch"].strided and not (tensor.is_quantized or tensor.is_nested)


def bytes_of(tensor: Any) -> memoryview:
    """Through a byte view, because NumPy has no bfloat16."""
    if not tensor.numel():
        return memoryview(b"")
    flat = tensor.resolve_conj().resolve_neg().contiguous().reshape(-1).as_strided([tensor.numel()], [1])
    view: memoryview = flat.view(sys.modules["torch"].uint8).numpy().data
    return view


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def runs_at(array: Any, coordinate: Sequence[int]) -> list[Runs]:
    """Along each dimension, the indices that the rank at this place in the mesh holds, in its own order."""
    held = [[range(size)] for size in array.shape]
    for placement, count, place in zip(array.placements, array.device_mesh.shape, coordinate, strict=True):
        if hasattr(placement, "dim"):  # FSDP over tensor parallelism shards each of several pieces
            pieces = getattr(placement, "split_factor", 1)
            runs = held[placement.dim]
            held[placement.dim] = _joined(
                [it for n in range(pieces) for it in _chunk(_chunk(runs, pieces, n), count, place)]
            )
    return held


def boxes(local: Any, held: list[Runs]) -> Iterator[tuple[Bounds, Any]]:
    """The contiguous blocks of a rank's part, each with its bounds in the whole."""
    starts = [itertools.accumulate(map(len, runs), initial=0) for runs in held]
    for box in itertools.product(*(zip(runs, at, strict=False) for runs, at in zip(held, starts, strict=True))):
        block = local[tuple(slice(start, start + len(run)) for run, start in box)]
        yield tuple((run.start, run.stop) for run, _ in box), block


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """As `torch.chunk` cuts: the last ones may be short, or empty."""
    size = math.ceil(sum(map(len, runs)) / count)
    start, stop, found = number * size, (number + 1) * size, []
    for run in runs:
        found.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in found if run]


def _joined(runs: Runs) -> Runs:
    joined = runs[:1]
    for run in runs[1:]:
        joined[-1:] = [range(joined[-1].start, run.stop)] if joined[-1].stop == run.start else [joined[-1], run]
    return joined
