"""PyTorch's tensors, for the debugger, the views and messages."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpu_nb._protocol import wire
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._worker.frameworks.jax import private as pytrees
from tpu_nb._worker.frameworks.pulling import ShardPacker
from tpu_nb._worker.frameworks.torch import tensors
from tpu_nb._worker.frameworks.torch.keep import TorchKept
from tpu_nb._worker.frameworks.torch.pull import TorchPacker
from tpu_nb._worker.frameworks.variables import array_paths, example_in, follow
from tpu_nb._worker.values import TravelError


class TorchArrays:
    is_array = staticmethod(tensors.is_tensor)
    is_spread = staticmethod(tensors.is_dtensor)
    is_ready = staticmethod(tensors.is_ready)
    packer_type: type[ShardPacker] = TorchPacker

    def local_bytes(self, array: Any) -> int | None:
        local = tensors.own_part(array)
        return None if local.is_meta else int(local.numel() * local.element_size())

    def local_part(self, array: Any, name: str, notes: dict[str, None]) -> Any:
        local = tensors.readable(array, name)
        if any(it.is_partial() for it in array.placements):
            notes[f"`{name}` is this rank's term here, of {array.placements}."] = None
        elif local.shape != array.shape and (place := array.device_mesh.get_coordinate()) is not None:
            sides = (
                " and ".join(f"{it.start}:{it.stop}" for it in runs) or "0:0" for runs in tensors.runs_at(array, place)
            )
            notes[f"`{name}` is this rank's part here: [{', '.join(sides)}] of {list(array.shape)}."] = None
        return local

    def map_spread(self, function: Callable[[Any, str], Any], tree: Any, name: str) -> Any:
        from torch.utils import _pytree as trees

        return trees.tree_map_with_path(
            lambda path, it: function(it, name + trees.keystr(path)) if self.is_spread(it) else it, tree
        )

    def brief(self, array: Any) -> str:
        return f"{'D' * tensors.is_dtensor(array)}Tensor({tensors.dtype_name(array)}{list(array.shape)})"

    def packer(self, values: Mapping[str, Any], each: bool) -> ShardPacker:
        return self.packer_type(pytrees, array_paths(values, tensors.is_tensor), each)

    def kept(self, file: Path, namespace: dict[str, Any], notice: Callable[[str], None]) -> TorchKept:
        return TorchKept(file, namespace, notice)

    def layout(self, name: str, namespace: Mapping[str, Any]) -> wire.Header:
        value = follow(name, namespace, tensors.is_tensor)
        array, mesh = (value, value.device_mesh) if tensors.is_dtensor(value) else (None, value)
        if not tensors.is_mesh(mesh):
            example = example_in(name, value, tensors.is_dtensor)
            raise TravelError(f"`{name}` is {a_or_an(type(value).__name__)}. Name a DTensor or a DeviceMesh{example}.")
        places = dict(zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)), strict=True))
        rows = [
            [
                *divmod(rank, int(os.environ["LOCAL_WORLD_SIZE"])),
                places.get(rank),
                _bounds(name, array, places.get(rank)),
            ]
            for rank in range(int(os.environ["WORLD_SIZE"]))
        ]
        names = mesh.mesh_dim_names or [f"axis {axis}" for axis in range(mesh.ndim)]
        answer = {"axes": dict(zip(names, mesh.shape, strict=True)), "rows": rows}
        if array is not None:
            answer |= {"shape": list(array.shape), "dtype": tensors.dtype_name(array), "spec": str(array.placements)}
        return answer


def _bounds(name: str, array: Any, place: tuple[int, ...] | None) -> object:
    """False for a rank that holds nothing of it."""
    if array is None or place is None or not all(held := tensors.runs_at(array, place)):
        return False
    if any(runs[1:] for runs in held):
        raise TravelError(f"Each rank holds several pieces of `{name}`, which the picture cannot show.")
    return [(run.start, run.stop) for [run] in held]
