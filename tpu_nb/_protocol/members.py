"""A job's executors, which the hub calls its hosts. A host has one or, with PyTorch, one for each rank.

`processes` has an entry for each. That is JAX's index of it or, where a host has several, the number of its host.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

FRAMEWORKS = ("jax", "torch", "torch_xla")


def ranks_per_host(processes: Sequence[int]) -> int:
    return processes.count(0) if len(processes) > 1 and processes[0] == processes[1] else 1


def only_ranks(processes: Sequence[int]) -> Sequence[int]:
    """For wording that leaves JAX's indices out."""
    return processes if ranks_per_host(processes) > 1 else ()


def only_indices(processes: Sequence[int]) -> Sequence[int]:
    """For wording that is about whole hosts."""
    return processes if ranks_per_host(processes) == 1 else ()


def hosts_of(members: Iterable[int], processes: Sequence[int]) -> list[int]:
    per_host = ranks_per_host(processes)
    return sorted({member // per_host for member in members})


def members_of(hosts: Iterable[int], processes: Sequence[int]) -> list[int]:
    per_host = ranks_per_host(processes)
    return [host * per_host + rank for host in hosts for rank in range(per_host)]
