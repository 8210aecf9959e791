"""Tensors in a pulled value. Each rank sends its part of a DTensor, and the notebook joins and sums them."""

from __future__ import annotations

import functools
import math
import sys
import zlib
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.pulling import Found, ShardPacker
from tpu_nb._worker.frameworks.torch import tensors
from tpu_nb._worker.values import TravelError

_REDUCTIONS = ("sum", "avg", "max", "min", "product")


class TorchPacker(ShardPacker):
    def reducer_override(self, value: Any) -> Any:
        if tensors.is_mesh(value):
            raise TravelError(
                f"`{self.name}` holds a DeviceMesh, which exists only on the hosts. Pull what describes it instead, "
                "such as `mesh.shape`."
            )
        if tensors.is_wrapped(value):
            raise TravelError(
                f"`{self.name}` holds a module under FSDP or DDP, which works only on the hosts. Set "
                "`state = model.state_dict()` in a cell, and pull that. It follows later training."
            )
        is_optimizer = objects.is_a(value, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))
        if is_optimizer and any(map(tensors.is_dtensor, value.state)):
            raise TravelError(
                f"`{self.name}` holds an optimizer of DTensors, which works only on the hosts. Set "
                "`state = optimizer.state_dict()` in a cell, and pull that."
            )
        if not tensors.is_tensor(value) or not tensors.is_dense(value):
            return super().reducer_override(value)
        about: facts.Array = {
            "path": self.paths.get(id(value), self.name),
            "shape": list(value.shape),
            "dtype": tensors.dtype_name(value),
            "key": None,
            "global": False,
            "shards": [],
            "tensor": "parameter" if isinstance(value, sys.modules["torch"].nn.Parameter) else "plain",
        }
        if about["tensor"] == "parameter" and not value.requires_grad:
            about["tensor"] = "frozen"
        return self.refer(value, self._find(about, value))

    def _find(self, about: facts.Array, tensor: Any) -> Found:
        size = tensor.numel() * tensor.element_size()
        is_whole = not tensors.is_dtensor(tensor) or (self.each and all(it.is_replicate() for it in tensor.placements))
        if is_whole:
            return Found(about, size, functools.partial(_whole, about, tensor))
        # Ranks may each have a DTensor of their own group under one name.
        about.update({"global": True, "among": wire.to_ranges(tensor.device_mesh.mesh.flatten().tolist())})
        if terms := _terms(tensor):
            about.update(
                {"reduce": _reduction(tensor, about["path"]), "shape": [math.prod(terms.values()), *about["shape"]]}
            )
        return Found(about, size * math.prod(terms.values()), functools.partial(_parts, about, tensor))


def _whole(about: facts.Array, tensor: Any) -> tuple[facts.Array, list[wire.Buffer]]:
    bounds = [(0, size) for size in about["shape"]]
    return {**about, "shards": [bounds]}, [tensors.bytes_of(tensors.readable(tensor, about["path"]))]


def _parts(about: facts.Array, tensor: Any) -> tuple[facts.Array, list[wire.Buffer]]:
    """Of replicas the first sends its data, and all a checksum. The terms of a partial sum lie along one more axis."""
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return about, []
    local, held = tensors.readable(tensor, about["path"]), tensors.runs_at(tensor, coordinate)
    if list(local.shape) != [sum(map(len, runs)) for runs in held]:
        raise TravelError(
            f"This rank's part of `{about['path']}` has the shape {list(local.shape)}, which does not fit its "
            f"placements in {list(tensor.shape)}. For uneven shards, give DTensor.from_local the shape and the stride."
        )
    term, terms = 0, _terms(tensor)
    for axis, count in terms.items():
        term = term * count + coordinate[axis]
    own = {((term, term + 1),) * bool(terms) + at: tensors.bytes_of(block) for at, block in tensors.boxes(local, held)}
    copies = [place for place, it in zip(coordinate, tensor.placements, strict=True) if it.is_replicate()]
    sent = {} if any(copies) else own
    described: facts.Array = {**about, "shards": list(sent)}
    if copies:
        described["checksums"] = {str(bounds): zlib.crc32(data) for bounds, data in own.items()}
    return described, list(sent.values())


def _terms(tensor: Any) -> dict[int, int]:
    """The sizes of the mesh's axes along which it has yet to be reduced."""
    return {axis: tensor.device_mesh.size(axis) for axis, it in enumerate(tensor.placements) if it.is_partial()}


def _reduction(tensor: Any, path: str) -> str:
    names = {"Partial": lambda it: it.reduce_op, "_NormPartial": lambda it: f"norm {it.norm_type}"}
    kinds = {names.get(type(it).__name__, repr)(it) for it in tensor.placements if it.is_partial()}
    kind = str(kinds.pop())
    if kinds or not (kind in _REDUCTIONS or kind.startswith("norm ")):
        raise TravelError(
            f"`{path}` has the placements {tensor.placements}, which only a collective can reduce. Pull its "
            "full_tensor(), from a cell."
        )
    return kind
