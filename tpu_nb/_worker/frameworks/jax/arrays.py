"""Reading a JAX array's shards from the side thread, with no collective and no computation."""

from __future__ import annotations

import sys
import time
from typing import Any

from tpu_nb._worker import objects
from tpu_nb._worker.values import TravelError

_READY_PATIENCE = 2.0


def is_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and type(value) not in objects.ATOMS and isinstance(value, jax.Array)


def readable(array: Any, path: str) -> tuple[Any, str | None]:
    """The array as plain numbers, and its implementation if it holds PRNG keys. Refuses one that would block."""
    import jax

    if isinstance(array, jax.core.Tracer):
        raise TravelError(f"`{path}` is a tracer that leaked from a jitted function, and has no value.")
    if array.is_deleted():
        raise TravelError(f"`{path}` was donated to a computation or deleted, so its data is gone.")
    array, key_impl = plain(array)
    deadline = time.monotonic() + _READY_PATIENCE
    while not array.is_ready():
        if time.monotonic() > deadline:
            raise TravelError(f"`{path}` is pending: the computation that makes it has not finished.")
        time.sleep(0.01)
    try:
        array.block_until_ready()
    except Exception as error:
        raise TravelError(f"`{path}` has no value, because its computation failed: {str(error)[:300]}") from None
    return array, key_impl


def plain(array: Any) -> tuple[Any, str | None]:
    import jax

    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array), str(jax.random.key_impl(array))
    return array, None


def shard_bounds(shard: Any, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple(index.indices(side)[:2] for index, side in zip(shard.index, shape, strict=True))


def shard_bytes(shard: Any) -> memoryview:
    import numpy as np

    # Through a byte view, because bfloat16 has no buffer format.
    return np.ascontiguousarray(shard.data).reshape(-1).view(np.uint8).data
