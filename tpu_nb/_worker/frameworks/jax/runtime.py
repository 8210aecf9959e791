"""JAX, as the executor needs it. It is loaded only by `join`, or by the user's code."""

from __future__ import annotations

import contextlib
import math
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tpu_nb._protocol import facts
from tpu_nb._worker.frameworks.axes import axes_of
from tpu_nb._worker.frameworks.jax import c_stdout, errors, joining, layout, local_parts, private, profile, vitals
from tpu_nb._worker.frameworks.jax.arrays import is_array, plain
from tpu_nb._worker.frameworks.jax.fence import Fence
from tpu_nb._worker.frameworks.jax.keep import JaxKept
from tpu_nb._worker.frameworks.jax.meshes import arrange
from tpu_nb._worker.frameworks.jax.pending import PendingWork
from tpu_nb._worker.frameworks.jax.preemption import StopSignal
from tpu_nb._worker.frameworks.jax.pull import JaxPacker
from tpu_nb._worker.frameworks.variables import array_paths

# Looking at every live array takes milliseconds, so it is left to cells that took much longer than that. A collective
# that fails for want of a peer takes seconds.
_SWEEP_AFTER = 0.2


class JaxArrays:
    is_array = staticmethod(is_array)
    is_spread = staticmethod(local_parts.is_spread)
    local_part = staticmethod(local_parts.local_part)
    layout = staticmethod(layout.describe)

    def local_bytes(self, array: Any) -> int | None:
        if isinstance(array, sys.modules["jax"].core.Tracer) or array.is_deleted():
            return None
        shard = math.prod(array.sharding.shard_shape(array.shape))
        return int(shard * array.dtype.itemsize * len(array.sharding.addressable_devices))

    def is_ready(self, array: Any) -> bool:
        is_tracer = isinstance(array, sys.modules["jax"].core.Tracer)
        return is_tracer or (not array.is_deleted() and plain(array)[0].is_ready())

    def map_spread(self, function: Callable[[Any, str], Any], tree: Any, name: str) -> Any:
        trees = sys.modules["jax"].tree_util
        return trees.tree_map_with_path(
            lambda path, it: function(it, name + trees.keystr(path)) if self.is_spread(it) else it, tree
        )

    def brief(self, array: Any) -> str:
        return f"Array({array.dtype}{list(array.shape)})"

    def packer(self, values: Mapping[str, Any], each: bool) -> JaxPacker:
        return JaxPacker(private, array_paths(values, is_array) if "jax" in sys.modules else {}, each)

    def kept(self, file: Path, namespace: dict[str, Any], notice: Callable[[str], None]) -> JaxKept:
        return JaxKept(file, namespace, is_array)


class Runtime:
    arrays = JaxArrays()
    after_join = joining.after_join
    how_to_join = "jax.distributed.initialize()"
    join_on_import = staticmethod(joining.join_on_import)
    process_index = staticmethod(joining.process_index)
    devices = staticmethod(vitals.devices)
    traced = staticmethod(profile.traced)
    number = float

    def __init__(self) -> None:
        self.broken = False
        self._shell: Any = None  # until it has been told how to show an array
        self._fence = Fence(self.note_failure)
        self._work = PendingWork()
        self._known_bad: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.should_stop = StopSignal().reached

    def adapt(self, shell: Any) -> None:
        self._shell = shell

    def join(self) -> int:
        import jax

        jax.distributed.initialize()
        jax.devices()  # which is where a missing TPU shows
        self._wait()
        return jax.process_index()

    def settle(self, elapsed: float) -> Exception | None:
        started = time.monotonic()
        try:
            if self._wait() and elapsed + time.monotonic() - started > _SWEEP_AFTER:
                self._sweep()
        except Exception as error:
            self.note_failure(error)
            return error.with_traceback(None)
        finally:
            c_stdout.flush()
        return None

    def note_failure(self, error: BaseException) -> None:
        self.broken = self.broken or errors.breaks_collectives(error)

    def passes_within(self, timeout: float | None) -> bool:
        return self._fence.passes_within(timeout)

    def pending_work(self) -> contextlib.AbstractContextManager[facts.Look]:
        return self._work.over_a_while()

    def forget_compiled(self) -> None:
        if jax := sys.modules.get("jax"):
            jax.clear_caches()

    def mesh(self, ici: Mapping[str, int] | None, dcn: Mapping[str, int] | None, num_slices: int) -> Any:
        import jax

        names, inner, outer = axes_of(ici, dcn, jax.device_count(), num_slices)
        return jax.sharding.Mesh(arrange(jax.devices(), inner, outer), names)

    def _wait(self) -> bool:
        results = self._fence.wait()
        if results and self._shell:
            _describe_global_arrays(self._shell, type(results[0]))
            self._shell = None
        return bool(results)

    def _sweep(self) -> None:
        failure = None
        for array in sys.modules["jax"].live_arrays():
            try:
                if id(array) not in self._known_bad:
                    array.block_until_ready()
            except Exception as error:
                if not array.is_deleted():
                    self._known_bad[id(array)] = array
                    failure = failure or error
        if failure:
            raise failure


def _describe_global_arrays(shell: Any, array_type: type) -> None:
    def describe(array: Any, printer: Any, cycle: bool) -> None:
        if array.is_deleted() or array.is_fully_addressable or array.is_fully_replicated:
            printer.text(repr(array))
            return
        sharding = array.sharding
        layout = f"{sharding.spec} over {dict(sharding.mesh.shape)}" if hasattr(sharding, "spec") else sharding
        printer.text(f"Array(shape={array.shape}, dtype={array.dtype}, sharding={layout})")

    shell.display_formatter.formatters["text/plain"].for_type(array_type, describe)
