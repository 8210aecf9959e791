"""JAX's arrays in a pulled value."""

from __future__ import annotations

import functools
import math
import sys
import types
import zlib
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker.frameworks.jax.arrays import is_array, readable, shard_bounds, shard_bytes
from tpu_nb._worker.frameworks.pulling import Found, ShardPacker
from tpu_nb._worker.values import TravelError


class JaxPacker(ShardPacker):
    def reducer_override(self, value: Any) -> Any:
        if _exists_only_here(value):
            raise TravelError(
                f"`{self.name}` holds a mesh, a sharding or a device, which exist only on the hosts. "
                "Pull what describes it instead, such as `dict(mesh.shape)`."
            )
        if not is_array(value):
            reduced = super().reducer_override(value)
            if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
                # An object is still of use if one of its methods is not.
                names = reduced[2][1]["__globals__"]
                for name in [name for name, it in names.items() if _exists_only_here(it)]:
                    self.left_out[name] = value.__qualname__
                    del names[name]
            return reduced
        path = self.paths.get(id(value), self.name)
        data, key_impl = readable(value, path)
        about: facts.Array = {
            "path": path,
            "shape": data.shape,
            "dtype": data.dtype.name,
            "key": key_impl,
            # With `each`, every host gives its own copy of what it has whole.
            "global": not data.is_fully_addressable and not (self.each and data.is_fully_replicated),
            "shards": [],
        }
        return self.refer(value, Found(about, data.nbytes, functools.partial(_describe, about, data)))


def _exists_only_here(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, (jax.Device, jax.sharding.Mesh, jax.sharding.Sharding))


def _describe(about: facts.Array, data: Any) -> tuple[facts.Array, list[wire.Buffer]]:
    """The shards that this host sends and, of those that other hosts should have the same of, a checksum."""
    own = {shard_bounds(shard, data.shape): shard for shard in data.addressable_shards}
    firsts = [shard for shard in data.addressable_shards if shard.replica_id == 0]
    sent = firsts if about["global"] else list(own.values())
    described: facts.Array = {**about, "shards": [shard_bounds(shard, data.shape) for shard in sent]}
    if about["global"] and math.prod(data.sharding.shard_shape(data.shape)) * len(data.sharding.device_set) > data.size:
        described["checksums"] = {str(bounds): zlib.crc32(shard_bytes(shard)) for bounds, shard in own.items()}
    return described, [shard_bytes(shard) for shard in sent]
