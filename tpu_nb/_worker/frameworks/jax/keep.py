"""JAX's arrays and devices across a restart."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.frameworks.jax import private
from tpu_nb._worker.frameworks.jax.arrays import is_array, readable, shard_bounds, shard_bytes
from tpu_nb._worker.frameworks.keeping import Kept, Reduce

# For the pickle being loaded. Process indices, and with them device ids, can change at a restart.
_processes: list[int] = []  # each host's index now
_same_chip: dict[Any, Any] = {}  # for the device that has a saved id, the one that is the saved chip
_misplaced: dict[int, tuple[Any, Any]] = {}  # by id: an array that lies on the saved chips, and its saved sharding


class JaxKept(Kept):
    def _reducer(self, processes: list[int], with_data: bool) -> Reduce:
        return functools.partial(_reduce, processes, with_data)

    def _arrive(self, load: Callable[[], dict[str, Any]], processes: list[int]) -> dict[str, Any]:
        _processes[:] = processes
        try:
            return {name: _on_saved_ids(name, value) for name, value in load().items()}
        finally:
            _misplaced.clear()


def _reduce(processes: list[int], with_data: bool, value: Any, path: str) -> Any:
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Device):
        siblings = jax.local_devices(value.process_index, value.platform)
        return _device, (value.id, processes.index(value.process_index), siblings.index(value), value.platform)
    if not is_array(value):
        return NotImplemented
    data, key_impl = readable(value, path)
    pieces: dict[Any, pickle.PickleBuffer] = {}  # replicas are stored once
    shards = []
    for shard in data.addressable_shards if with_data else ():
        bounds = shard_bounds(shard, data.shape)
        if bounds not in pieces:
            pieces[bounds] = pickle.PickleBuffer(shard_bytes(shard))
        shards.append((shard.device, bounds))
    return _array, (data.shape, data.dtype, data.sharding, data.committed, key_impl, shards, pieces, data.weak_type)


def _on_saved_ids(name: str, value: Any) -> Any:
    """Meshes that setup cells make go by id. Moving is a collective, so all hosts do it in the order of the paths."""
    if not _misplaced:
        return value
    jax = sys.modules["jax"]
    arrays = [array for _, array in sorted(objects.find(name, value, is_array), key=lambda found: found[0])]
    moved = {id(array): jax.device_put(*_misplaced[id(array)]) for array in arrays if id(array) in _misplaced}
    return jax.tree.map(lambda leaf: moved.get(id(leaf), leaf), value) if moved else value


def _device(number: int, host: int, place: int, platform: str) -> Any:
    import jax

    chip = jax.local_devices(_processes[host], platform)[place]
    device = chip if chip.id == number else next((it for it in jax.devices(platform) if it.id == number), chip)
    _same_chip[device] = chip
    return device


def _on_saved_chips(sharding: Any) -> Any:
    import jax
    import numpy as np

    if all(_same_chip.get(device, device) == device for device in sharding.device_set):
        return sharding
    if len(sharding.device_set) == 1:
        return jax.sharding.SingleDeviceSharding(_same_chip[min(sharding.device_set)], memory_kind=sharding.memory_kind)
    mesh = sharding.mesh
    moved = jax.sharding.Mesh(np.vectorize(_same_chip.get)(mesh.devices), mesh.axis_names, mesh.axis_types)
    return jax.NamedSharding(moved, sharding.spec, memory_kind=sharding.memory_kind)


def _array(
    shape: tuple[int, ...],
    dtype: Any,
    sharding: Any,
    committed: bool,
    key_impl: str | None,
    shards: list[tuple[Any, Any]],
    pieces: dict[Any, bytes],
    weak_type: bool,
) -> Any:
    import jax
    import numpy as np

    def piece(bounds: Any) -> Any:
        return np.frombuffer(pieces[bounds], dtype).reshape([stop - start for start, stop in bounds])

    x64 = jax.config.read("jax_enable_x64")
    jax.config.update("jax_enable_x64", True)  # or 64-bit data would be narrowed in silence
    try:
        if committed:
            on = {
                device: jax.sharding.SingleDeviceSharding(_same_chip[device], memory_kind=sharding.memory_kind)
                for device, _ in shards
            }
            placed = [jax.device_put(piece(bounds), on[device]) for device, bounds in shards]
            array = jax.make_array_from_single_device_arrays(shape, _on_saved_chips(sharding), placed, dtype=dtype)
        else:  # it must stay free to follow whichever arrays it is used with
            array = jax.device_put(piece(shards[0][1]))
        array = private.weakly_typed(array) if weak_type else array
    finally:
        jax.config.update("jax_enable_x64", x64)
    moves = committed and array.sharding != sharding and len(sharding.device_set) == jax.device_count()
    array = jax.random.wrap_key_data(array, impl=key_impl) if key_impl else array
    if moves:
        _misplaced[id(array)] = array, jax.NamedSharding(sharding.mesh, array.sharding.spec)
    return array
