"""A host's own part of a sharded array, which it can look at with no other host's help."""

from __future__ import annotations

import math
import sys
from typing import Any

from tpu_nb._worker.frameworks.jax.arrays import is_array, readable, shard_bounds


def is_spread(value: Any) -> bool:
    return is_array(value) and not isinstance(value, sys.modules["jax"].core.Tracer) and not value.is_fully_addressable


def local_part(array: Any, name: str, notes: dict[str, None]) -> Any:
    import numpy as np

    data, key_impl = readable(array, name)
    shards = {shard_bounds(shard, data.shape): np.asarray(shard.data) for shard in data.addressable_shards}
    spans = [sorted(set(side)) for side in zip(*shards, strict=True)]
    if math.prod(map(len, spans)) != len(shards):
        notes[f"`{name}` is this host's {len(shards)} shards here, stacked."] = None
        return np.stack([shards[bounds] for bounds in sorted(shards)])

    def blocks(bounds: tuple[Any, ...]) -> Any:
        return [blocks((*bounds, it)) for it in spans[len(bounds)]] if len(bounds) < len(spans) else shards[bounds]

    part = np.block(blocks(()))
    if part.shape != data.shape:
        where = ", ".join(" and ".join(f"{start}:{stop}" for start, stop in _joined(side)) for side in spans)
        notes[f"`{name}` is this host's part here: [{where}] of {list(data.shape)}."] = None
    return sys.modules["jax"].random.wrap_key_data(part, impl=key_impl) if key_impl else part


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined = spans[:1]
    for start, stop in spans[1:]:
        joined[-1:] = [(joined[-1][0], stop)] if joined[-1][1] == start else [joined[-1], (start, stop)]
    return joined
