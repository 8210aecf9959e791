"""Which device work does not end, and which hosts it runs on, from the arrays that wait for it. It runs nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from tpu_nb._protocol import facts, wire
from tpu_nb._worker.frameworks.jax import private

_COMPUTING = 0.15  # of a core. A collective that waits takes none.


class PendingWork:
    def __init__(self) -> None:
        self._oldest: tuple[weakref.ref[Any], float] | None = None  # and when it was first seen

    @contextlib.contextmanager
    def over_a_while(self) -> Iterator[facts.Look]:
        look: facts.Look = {}
        # Weakly, since a loop's old results would fill the devices. JAX lists the newest first.
        arrays = sys.modules["jax"].live_arrays() if private.backend_is_open() else []
        references = [weakref.ref(array) for array in reversed(arrays) if _is_pending(array)]
        del arrays
        began, used = time.monotonic(), _native_seconds()
        yield look
        load = (_native_seconds() - used) / (time.monotonic() - began)
        if still := [array for it in references if (array := it()) is not None and _is_pending(array)]:
            look.update(self._describe(still, began, load > _COMPUTING))

    def _describe(self, arrays: list[Any], began: float, cpu_is_busy: bool) -> facts.Look:
        jax, oldest = sys.modules["jax"], arrays[0]
        computing = cpu_is_busy and jax.default_backend() == "cpu"
        shared = next((array for array in arrays if not array.is_fully_addressable), None)
        if shared is not oldest and computing:
            return {"waiting": True, "processes": []}
        if shared is None:  # it may be queued behind a collective whose result was dropped
            return {"waiting": True}
        processes = {device.process_index for device in shared.sharding.device_set}
        look: facts.Look = {"waiting": True, "processes": wire.to_ranges(processes)}
        if shared is oldest and not computing:
            if not self._oldest or self._oldest[0]() is not oldest:
                self._oldest = weakref.ref(oldest), began
            look["blocked_for"] = time.monotonic() - self._oldest[1]
        else:
            self._oldest = None
        return look


def _is_pending(array: Any) -> bool:
    try:
        return not array.is_ready()
    except Exception:  # it has been donated or deleted
        return False


def _native_seconds() -> float:
    """The CPU time of the threads that are not Python's, which is where XLA computes."""
    seconds = time.process_time()
    for thread in threading.enumerate():
        with contextlib.suppress(OSError, ValueError), open(f"/proc/self/task/{thread.native_id}/schedstat") as file:
            seconds -= int(file.read().split()[0]) / 1e9
    return seconds
