"""The local cluster has as many slices, of any shape, as fit in this machine's memory."""

from __future__ import annotations

from tpu_nb._backends import memory
from tpu_nb._model.spec import JobSpec

# A host's two processes before any cell has run, with room for a small one.
HOST_WITH_JAX = 250 << 20
_HOST_WITHOUT_JAX = 64 << 20


def memory_needed(spec: JobSpec) -> int:
    host = (HOST_WITH_JAX if spec.init_jax else _HOST_WITHOUT_JAX) * spec.ranks_per_host + spec.workload.extra_memory
    return spec.shape.hosts * spec.num_slices * host


def memory_offered() -> int:
    return memory.total_memory() * 3 // 4  # the notebook needs some too
