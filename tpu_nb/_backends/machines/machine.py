"""One machine, however it is reached, and doing something on many at once."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from tpu_nb._keeper.agent import Agent
from tpu_nb._transport.stream import Stream
from tpu_nb._worker.archive import runnable
from tpu_nb.errors import TpuError

T = TypeVar("T")
M = TypeVar("M")

_AT_ONCE = 64  # gcloud warns above 100
_OF_THE_WORKER = ("__init__", "folders", "processes", "units")


class Machine(Protocol):
    name: str  # for messages
    agent: Agent

    def dial(self, port: int) -> Stream:
        """To a port on its loopback."""

    def hang_up(self) -> None:
        """The next call connects again."""


@functools.cache
def keeper_zip() -> bytes:
    return runnable(
        "_keeper", ["errors.py", "_protocol/*.py", "_keeper/*.py", *(f"_worker/{it}.py" for it in _OF_THE_WORKER)]
    )


def on_each(machines: Sequence[M], work: Callable[[M], T]) -> list[T | TpuError]:
    """In parallel. An interrupt returns at once, and leaves what has begun to end by itself."""
    todo = iter(list(enumerate(machines)))
    done: queue.SimpleQueue[tuple[int, T | Exception]] = queue.SimpleQueue()

    def take_turns() -> None:
        for number, machine in todo:
            try:
                done.put((number, work(machine)))
            except Exception as error:
                done.put((number, error))

    for _ in machines[:_AT_ONCE]:
        threading.Thread(target=take_turns, name="tpu_nb machines", daemon=True).start()
    try:
        found = dict(done.get() for _ in machines)
    finally:
        list(todo)
    results: list[T | TpuError] = []
    for _, result in sorted(found.items()):
        if isinstance(result, Exception) and not isinstance(result, TpuError):
            raise result
        results.append(result)
    return results


def on_all(machines: Sequence[M], work: Callable[[M], T]) -> list[T]:
    """Raises the first failure, and counts the others."""
    results = on_each(machines, work)
    if failures := [it for it in results if isinstance(it, TpuError)]:
        more = f"\n{len(failures) - 1} more of the {len(machines)} machines failed. cluster.check() lists them."
        raise type(failures[0])(f"{failures[0]}{more}") if failures[1:] else failures[0]
    return [it for it in results if not isinstance(it, TpuError)]
