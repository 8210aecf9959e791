"""Builds pulled values from the hosts' answers."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.members import only_ranks
from tpu_nb._protocol.wording import hosts_phrase
from tpu_nb._session.call import notice
from tpu_nb._session.stale_imports import tell_if_stale
from tpu_nb._worker.frameworks.jax import private
from tpu_nb._worker.units import listed
from tpu_nb._worker.values import TravelError, unpack
from tpu_nb.errors import TpuError

_Shard = tuple[list[list[int]], wire.Buffer]


class Answers:
    """The answers to one pull that have arrived whole, by host."""

    def __init__(self, parts: Mapping[int, wire.Message[messages.Value]]) -> None:
        self._parts = {host: part for host, part in sorted(parts.items()) if part.complete}
        self._leaders = [host for host, part in self._parts.items() if part.header["leads"]]
        self._shards: dict[tuple[Any, ...], dict[str, _Shard]] = {}
        self._built: dict[tuple[Any, ...], Any] = {}
        for host, part in self._parts.items():
            buffers = iter(part.buffers)
            for array in part.header.get("arrays", ()):
                shards = self._shards.setdefault(_identity(host, array), {})
                shards.update({str(bounds): (bounds, next(buffers)) for bounds in array["shards"]})

    def suffice(self) -> bool:
        """Whether the value is whole, or known to fail. A host that has nothing to add may be unable to answer."""
        if any("problem" in self._parts[host].header for host in self._leaders):
            return True
        return bool(self._leaders) and not self._incomplete()

    def have_replicas(self) -> bool:
        return any("checksums" in it for host in self._leaders for it in self._parts[host].header.get("arrays", ()))

    def values(self, processes: Sequence[int]) -> list[dict[str, Any]]:
        """One dict for each host that sent the values themselves. What is not as on all hosts is told."""
        problems = {host: part.header["problem"] for host, part in self._parts.items() if "problem" in part.header}
        incomplete = self._incomplete()
        if failed := [host for host in problems if host in self._leaders or incomplete]:
            problem = problems[failed[0]]
            alike = [host for host in failed if problems[host] == problem]
            raise TpuError(f"Cannot pull from {hosts_phrase(alike, only_ranks(processes))}: {problem}")
        if incomplete:
            raise TpuError(
                f"Cannot pull `{incomplete}`: the hosts do not all hold their shards of it under that name. "
                "Compute it again in a cell that every host finishes."
            )
        for text in self._doubts(processes):
            notice(text)
        return [self._values_of(host) for host in self._leaders]

    def _doubts(self, processes: Sequence[int]) -> Iterator[str]:
        copies: dict[tuple[str, ...], dict[int, list[int]]] = {}  # by array and shard: the hosts of each checksum
        for host, part in self._parts.items():
            for array in part.header.get("arrays", ()):
                for bounds, checksum in array.get("checksums", {}).items():
                    copies.setdefault((array["path"], bounds, str(array.get("among"))), {}).setdefault(
                        checksum, []
                    ).append(host)
        if unlike := {path: list(groups.values()) for (path, *_), groups in copies.items() if len(groups) > 1}:
            first, second, *_ = (hosts_phrase(it, only_ranks(processes)) for it in next(iter(unlike.values())))
            yield (
                f"Warning: the hosts differ in {listed(f'`{path}`' for path in unlike)}, though their copies are taken "
                f"to be equal ({first} against {second}). You get one host's. The usual "
                "cause is an input that each host made by itself, such as NumPy's random numbers with no seed."
            )
        if copies and (silent := set(range(len(processes))) - self._parts.keys()):
            who = hosts_phrase(silent, only_ranks(processes))
            yield f"Replicated arrays were not compared with those of {who}, which did not answer."
        for name, function in self._parts[self._leaders[0]].header.get("left_out", {}).items() if self._leaders else ():
            yield f"{function} uses the global `{name}`, which exists only on the hosts. Here, calling it will fail."

    def _incomplete(self) -> str | None:
        for host in self._leaders:
            for array in self._parts[host].header.get("arrays", ()):
                shards = self._shards[_identity(host, array)].values()
                held = sum(math.prod(stop - start for start, stop in bounds) for bounds, _ in shards)
                if held != math.prod(array["shape"]):
                    return str(array["path"])
        return None

    def _values_of(self, host: int) -> dict[str, Any]:
        part = self._parts[host]
        arrays = part.header["arrays"]
        pickled = part.buffers[sum(len(array["shards"]) for array in arrays) :]
        try:
            return unpack(
                part.header["values"],
                pickled,
                "the notebook",
                private,
                lambda n: self._array(host, arrays[n]),
                tell_if_stale,
            )
        except TravelError as error:
            raise TpuError(str(error)) from None

    def _array(self, host: int, array: facts.Array) -> Any:
        identity = _identity(host, array)
        if identity not in self._built:
            self._built[identity] = _build(array, list(self._shards[identity].values()))
        return self._built[identity]


def _identity(host: int, array: facts.Array) -> tuple[Any, ...]:
    if array["global"]:
        return (array["path"], tuple(array["shape"]), array["dtype"], str(array.get("among")))
    return (host, id(array))


def _build(array: facts.Array, shards: list[_Shard]) -> Any:
    dtype = _dtype(array["dtype"])
    if len(shards) == 1 and all(array["shape"]):
        whole = np.frombuffer(shards[0][1], dtype).reshape(array["shape"])
    else:
        whole = np.empty(array["shape"], dtype)
        for bounds, data in shards:
            region = tuple(slice(start, stop) for start, stop in bounds)
            whole[region] = np.frombuffer(data, dtype).reshape(whole[region].shape)
    if "reduce" in array:
        whole = _reduced(whole, array["reduce"])
    if "tensor" in array and importlib.util.find_spec("torch"):
        return _as_tensor(whole, array)
    if array["key"]:
        import jax  # NumPy has no type for PRNG keys

        return jax.random.wrap_key_data(jax.numpy.asarray(whole), impl=array["key"])
    return whole


def _reduced(terms: Any, how: str) -> Any:
    """Along the first axis. Narrow floats are summed in wider ones, and rounded once."""
    wide = terms.astype(np.float32) if terms.dtype.kind in "fV" and terms.itemsize < 4 else terms
    if how.startswith("norm "):
        power = float(how.split()[1])
        return np.asarray((np.abs(wide.astype(np.float64)) ** power).sum(0) ** (1 / power)).astype(terms.dtype)
    reduce = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min, "product": np.prod}[how]
    return np.asarray(reduce(wide, axis=0)).astype(terms.dtype)  # type: ignore[operator]


def _as_tensor(whole: Any, array: facts.Array) -> Any:
    import torch

    dtype = getattr(torch, array["dtype"])
    data = np.require(whole, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    tensor = (
        torch.from_numpy(data).view(dtype).reshape(whole.shape) if whole.size else torch.empty(whole.shape, dtype=dtype)
    )
    return tensor if array["tensor"] == "plain" else torch.nn.Parameter(tensor, array["tensor"] == "parameter")


@functools.cache
def _dtype(name: str) -> Any:
    if name not in np.sctypeDict:
        import ml_dtypes  # bfloat16 and its kin; slow to import

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)
