"""Tensors, meshes and models across a restart.

A module under FSDP or DDP holds process groups, and cannot be saved. Its state can, and goes back into the module that
a setup cell has made again. So does that of its parts, and that of an optimizer unless its parameters are kept too.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.keeping import Kept, Reduce
from tpu_nb._worker.frameworks.torch import tensors
from tpu_nb._worker.values import TravelError


@dataclass
class _State:
    of: dict[str, Any]
    # What a module's state dict leaves out, by the names of its parts.
    training: dict[str, bool] = field(default_factory=dict)
    learning: dict[str, tuple[bool, Any]] = field(default_factory=dict)  # requires_grad, and the gradient

    @classmethod
    def read(cls, value: Any) -> _State:
        state = cls(value.state_dict())
        if _is_a(value, "nn", "Module"):
            state.training = {name: it.training for name, it in value.named_modules()}
            state.learning = {name: (it.requires_grad, it.grad) for name, it in value.named_parameters()}
        return state

    def load_into(self, value: Any) -> None:
        value.load_state_dict(self.of)
        for name, module in value.named_modules() if self.training else ():
            module.training = self.training.get(name, module.training)
        for name, parameter in value.named_parameters() if self.learning else ():
            parameter.requires_grad, parameter.grad = self.learning.get(name, (parameter.requires_grad, None))


class TorchKept(Kept):
    def __init__(self, file: Path, namespace: dict[str, Any], notice: Callable[[str], None]) -> None:
        super().__init__(file, namespace, tensors.is_tensor)
        self._notice = notice

    def _reducer(self, processes: list[int], with_data: bool) -> Reduce:
        return functools.partial(_reduce, with_data)

    def _leave(self, values: dict[str, Any], with_data: bool) -> dict[str, Any]:
        optimizers = {name: it for name, it in values.items() if _is_a(it, "optim", "Optimizer")}
        wrapped = {key for it in list(self._namespace.values()) if tensors.is_wrapped(it) for key in _parameters(it)}
        by_state = [
            name
            for name, it in values.items()
            if tensors.is_wrapped(it) or (_is_a(it, "nn", "Module") and wrapped & _parameters(it))
        ]
        others = [
            it for name, it in values.items() if name not in (*optimizers, *by_state) and not hasattr(it, "optimizer")
        ]
        whole = {id(tensor) for _, tensor in objects.find("", others, tensors.is_tensor)} - wrapped
        for name, optimizer in optimizers.items():
            if _parameters(optimizer) - whole:
                by_state.append(name)
        # A scheduler would go on with a copy of its optimizer.
        by_state += [
            name for name, it in values.items() if any(getattr(it, "optimizer", None) is values[n] for n in by_state)
        ]
        # FSDP shards its parameters to give its state, so a mere check leaves it alone.
        return values | {name: _State.read(values[name]) if with_data else _State({}) for name in by_state}

    def _arrive(self, load: Callable[[], dict[str, Any]], processes: list[int]) -> dict[str, Any]:
        values = load()
        self._tell_of_optimizers_left_out(values)
        for name, value in values.items():
            if not isinstance(value, _State):
                continue
            if hasattr(made := self._namespace.get(name), "load_state_dict"):
                value.load_into(made)
                values[name] = made
            else:
                values[name] = value.of
                self._notice(
                    f"Only the state of `{name}` could be kept, and no setup cell has made it again. So `{name}` is "
                    "now its state dict, for load_state_dict."
                )
        return values

    def _tell_of_optimizers_left_out(self, values: dict[str, Any]) -> None:
        """A setup cell has made them again, so no NameError would."""
        made = dict(self._namespace)
        models = {name: _parameters(made[name]) for name in values if _is_a(made.get(name), "nn", "Module")}
        for name in (name for name, it in made.items() if name not in values and _is_a(it, "optim", "Optimizer")):
            if model := next((model for model, own in models.items() if own & _parameters(made[name])), None):
                is_the_same = isinstance(values[model], _State)
                fate = "has lost its state" if is_the_same else "does not train it. Make it again, from its parameters"
                self._notice(f"`{model}` was kept, but not its optimizer `{name}`, which now {fate}.")


def _is_a(value: Any, package: str, kind: str) -> bool:
    return objects.is_a(value, getattr(sys.modules.get(f"torch.{package}"), kind, ()))


def _parameters(value: Any) -> set[int]:
    """The ids of a module's, or of an optimizer's."""
    if _is_a(value, "nn", "Module"):
        return set(map(id, value.parameters()))
    return {id(it) for group in value.param_groups for it in group["params"]}


def _reduce(with_data: bool, value: Any, path: str) -> Any:
    if tensors.is_mesh(value):
        root = value._get_root_mesh() if hasattr(value, "_get_root_mesh") else _root_in_older_torch(value)
        if root is not value:  # which differs from rank to rank, so all make the root, and take their own part
            return _submesh, (root, value.mesh_dim_names)
        return _mesh, (value.device_type, value.mesh.tolist(), value.mesh_dim_names)
    if tensors.is_wrapped(value):
        raise TravelError(f"`{path}` holds a module under FSDP or DDP. Keep that module by a name of its own.")
    if not tensors.is_tensor(value) or not tensors.is_dense(value):
        return NotImplemented
    if value.device.type == "xla":
        raise TravelError(f"`{path}` is on an XLA device, and would lose its sharding. Pull it, and push it again.")
    local = tensors.readable(value, path) if with_data or not tensors.is_ready(value) else tensors.own_part(value)
    data = pickle.PickleBuffer(tensors.bytes_of(local) if with_data else b"")
    spread = (value.device_mesh, value.placements, value.shape, value.stride()) if tensors.is_dtensor(value) else None
    is_parameter = isinstance(value, sys.modules["torch"].nn.Parameter)
    return _tensor, (data, local.dtype, local.shape, value.device.type, spread, is_parameter, value.requires_grad)


def _root_in_older_torch(mesh: Any) -> Any:
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def _mesh(device_type: str, ranks: list[Any], names: tuple[str, ...] | None) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(device_type, ranks, mesh_dim_names=names)


def _submesh(root: Any, names: tuple[str, ...]) -> Any:
    return root[names]


def _tensor(data: bytes, dtype: Any, shape: Any, device: str, spread: Any, is_parameter: bool, learns: bool) -> Any:
    import torch
    from torch.distributed.tensor import DTensor

    flat = torch.frombuffer(bytearray(data), dtype=dtype) if len(data) else torch.empty(0, dtype=dtype)
    tensor = flat.reshape(shape).to(device)
    if spread:
        mesh, placements, whole, stride = spread
        tensor = DTensor.from_local(tensor, mesh, placements, run_check=False, shape=whole, stride=stride)
    return torch.nn.Parameter(tensor, learns) if is_parameter else tensor.requires_grad_(learns)
