"""Where an array or a mesh lies, for the topology picture. It runs nothing on the devices."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tpu_nb._protocol import wire
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.jax.arrays import is_array
from tpu_nb._worker.frameworks.variables import example_in, follow
from tpu_nb._worker.values import TravelError

_LOOKS = 20


def describe(name: str, namespace: Mapping[str, Any]) -> wire.Header:
    """Every host knows the whole of a global array's layout."""
    value = _find(name, namespace)
    array: Any = value if is_array(value) else None
    mesh: Any = value if array is None else getattr(array.sharding, "mesh", None)
    positions = (
        dict(zip(mesh.devices.flat, sys.modules["numpy"].ndindex(mesh.devices.shape), strict=True)) if mesh else {}
    )
    shards = {} if array is None else array.sharding.devices_indices_map(array.shape)
    counts: Counter[int] = Counter()
    rows = []
    for device in sys.modules["jax"].devices():
        bounds = device in shards and [
            part.indices(size)[:2] for part, size in zip(shards[device], array.shape, strict=True)
        ]
        rows.append([device.process_index, counts[device.process_index], positions.get(device), bounds])
        counts[device.process_index] += 1
    answer = {"axes": dict(mesh.shape) if mesh else {}, "rows": rows}
    if array is not None:
        answer |= {"shape": array.shape, "dtype": str(array.dtype), "spec": str(getattr(array.sharding, "spec", ""))}
    return answer


def _find(name: str, namespace: Mapping[str, Any]) -> Any:
    first = _array_or_mesh(name, follow(name, namespace, is_array))
    if not is_array(first) or not first.is_deleted():
        return first
    for _ in range(_LOOKS):  # a running loop donates its arrays, and binds their successors a moment later
        time.sleep(0.05)
        if (successor := _array_or_mesh(name, follow(name, namespace, is_array))) is not first:
            return successor  # it may be donated too by now, but still knows its layout
    raise TravelError(f"`{name}` was donated to a computation or deleted, so no chip holds it.")


def _array_or_mesh(name: str, value: Any) -> Any:
    jax = sys.modules.get("jax")
    arrays = list(objects.find(name, value, is_array)) if jax else []
    if len(arrays) == 1 and not isinstance(value, Mapping):
        value = arrays[0][1]  # it may be in a wrapper, such as Flax's Param
    if jax and isinstance(value, jax.core.Tracer):
        raise TravelError(f"`{name}` is a tracer that leaked from a jitted function, so no chip holds it.")
    if jax and isinstance(value, jax.Array | jax.sharding.Mesh):
        return value
    example = example_in(name, value, is_array)
    raise TravelError(f"`{name}` is {a_or_an(type(value).__name__)}. Name a JAX array or a Mesh{example}.")
