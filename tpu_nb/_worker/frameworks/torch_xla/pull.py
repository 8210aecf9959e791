"""XLA tensors in a pulled value. `.cpu()` of a sharded one would run a program that needs all hosts."""

from __future__ import annotations

import functools
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker.frameworks.pulling import Found
from tpu_nb._worker.frameworks.torch import tensors
from tpu_nb._worker.frameworks.torch.pull import TorchPacker
from tpu_nb._worker.values import TravelError


class XlaPacker(TorchPacker):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "XLAShardedTensor":  # what mark_sharding returns
            tensor = value.global_tensor
            if id(value) in self.paths:
                self.paths[id(tensor)] = self.paths[id(value)]
            value = tensor
        return super().reducer_override(value)

    def _find(self, about: facts.Array, tensor: Any) -> Found:
        if tensor.device.type != "xla":
            return super()._find(about, tensor)
        import torch_xla

        if torch_xla._XLAC._check_tensor_need_materialization([tensor])[0]:
            raise TravelError(f"`{about['path']}` is pending: it is computed at the next torch_xla.sync().")
        about["global"] = is_sharded(tensor)
        if not about["global"]:
            return super()._find(about, tensor)
        return Found(about, tensor.numel() * tensor.element_size(), functools.partial(_shards, about, tensor))


def is_sharded(tensor: Any) -> bool:
    import torch_xla

    return tensor.device.type == "xla" and "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def _shards(about: facts.Array, tensor: Any) -> tuple[facts.Array, list[wire.Buffer]]:
    from torch_xla.distributed.spmd.xla_sharding import wrap_as_sharded_tensor

    own = {}
    for shard in wrap_as_sharded_tensor(tensor.detach()).local_shards:
        bounds = tuple(index.indices(side)[:2] for index, side in zip(shard.indices, tensor.shape, strict=True))
        own[bounds] = tensors.bytes_of(shard.unpadded_data)
    return {**about, "shards": list(own)}, list(own.values())
