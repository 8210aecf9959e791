"""Makes `jax.distributed.initialize()` join this job, wherever on a host it is called.

Every Python process on a host imports this module as it starts, so training scripts work unchanged. JAX could find
its peers by itself only on GKE, and there it asks the metadata server for whatever is not set.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from tpu_nb._protocol.environ import (
    ADDRESS_VARIABLE,
    COMPILED_VARIABLE,
    COORDINATOR_VARIABLE,
    HOST_VARIABLE,
    HOSTS_VARIABLE,
    LOOPBACK,
)
from tpu_nb._worker.after_import import after_import
from tpu_nb._worker.frameworks.jax import private

_WEEK = 7 * 24 * 3600
_after_import: list[Callable[[], object]] = []
after_join: list[Callable[[], object]] = []


def install() -> None:
    if COORDINATOR_VARIABLE in os.environ:
        after_import("jax", _wrap, before=_respect_xla_flags)


def join_on_import() -> None:
    """In this process. Until then the code can set what JAX reads at its import, and what XLA reads even later."""
    _after_import.append(lambda: sys.modules["jax"].distributed.initialize())
    os.register_at_fork(after_in_child=_after_import.clear)


def _respect_xla_flags() -> None:
    if "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        os.environ.pop("JAX_NUM_CPU_DEVICES", None)  # ours, which would overrule the user's


def _wrap(jax: Any) -> None:
    on_cpus = "JAX_NUM_CPU_DEVICES" in os.environ or "force_host_platform_device" in os.environ.get("XLA_FLAGS", "")
    jax.distributed.initialize = _joining(jax.distributed.initialize, jax.distributed.is_initialized, on_cpus)
    if folder := os.environ.get(COMPILED_VARIABLE):
        from tpu_nb._worker.frameworks.jax import compiled

        compiled.keep_in(folder)
    while _after_import:
        _after_import.pop()()


def _joining(initialize: Callable[..., None], is_initialized: Callable[[], bool], on_cpus: bool) -> Callable[..., None]:
    @functools.wraps(initialize)
    def join(coordinator_address: str | None = None, *args: Any, **options: Any) -> None:
        if is_initialized():
            return
        if (own := os.environ[ADDRESS_VARIABLE]) == LOOPBACK:
            options.setdefault("coordinator_bind_address", coordinator_address or os.environ[COORDINATOR_VARIABLE])
        private.bind_gloo(own)
        os.register_at_fork(after_in_child=_release_sigterm)
        if on_cpus:  # a TPU's collectives do not use Gloo
            from tpu_nb._worker.frameworks.jax import c_stdout

            c_stdout.write_whole_lines()
        if coordinator_address is not None:
            initialize(coordinator_address, *args, **options)
        else:
            _join_this_job(initialize, options)
        for callback in after_join:
            callback()

    return join


def _join_this_job(initialize: Callable[..., None], options: dict[str, Any]) -> None:
    address, host = os.environ[COORDINATOR_VARIABLE], int(os.environ[HOST_VARIABLE])
    options.update(
        num_processes=int(os.environ[HOSTS_VARIABLE]), process_id=host, cluster_detection_method="deactivate"
    )
    _wait_long_at_shutdown(initialize, options)
    if host:
        _await_listener(address)
    initialize(address, **options)


def process_index() -> int | None:
    """On a TPU it follows from where the chips lie, so it is known only once they have been opened."""
    jax: Any = sys.modules.get("jax")
    return jax.process_index() if private.backend_is_open() and jax.distributed.is_initialized() else None


def _release_sigterm() -> None:
    """JAX catches it below Python, for its preemption service. A forked child would be deaf to `terminate()`."""
    import signal

    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _wait_long_at_shutdown(initialize: Callable[..., None], options: dict[str, Any]) -> None:
    """Or a host that ends early aborts the others."""
    import inspect

    if "shutdown_timeout_seconds" in inspect.signature(initialize).parameters:
        options.setdefault("shutdown_timeout_seconds", _WEEK)
    else:
        private.set_shutdown_timeout(_WEEK)


def _await_listener(address: str) -> None:
    """JAX waits a whole second before it dials a second time."""
    import socket

    name, _, port = address.rpartition(":")
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((name.strip("[]"), int(port)), timeout=1):
            return
        time.sleep(0.02)
