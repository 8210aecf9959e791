"""Makes `torch.distributed.init_process_group()` join this job, wherever on a host it is called.

So a training script works unchanged, whichever back end it names, and in a cell its set-up and tear-down do no harm.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from tpu_nb._protocol import environ
from tpu_nb._worker.after_import import after_import

_WEEK = 7 * 24 * 3600  # a rank may sit in the debugger while the others wait
_GET_ADDRESS = 0x8915  # SIOCGIFADDR
after_join: list[Callable[[], object]] = []
on_import: list[Callable[[], object]] = []
is_executor = False  # whose group serves later cells too
told_to_stop = False


def install() -> None:
    if environ.COORDINATOR_VARIABLE in os.environ:
        after_import("torch", _wrap, before=_drop_kaggles_address)
        os.register_at_fork(after_in_child=on_import.clear)


def is_joined() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return hasattr(distributed, "is_initialized") and bool(distributed.is_initialized())  # type: ignore[union-attr]


def join_group(initialize: Callable[..., None], backend: str, rank: int, size: int) -> None:
    import datetime
    import signal

    import torch.distributed

    own, patience = os.environ[environ.ADDRESS_VARIABLE], datetime.timedelta(seconds=_WEEK)
    if interface := _interface_of(own):  # Gloo would listen on whatever the machine's name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    address, _, port = os.environ[environ.COORDINATOR_VARIABLE].rpartition(":")
    if rank:
        _await_listener(address.strip("[]"), int(port))
    listener = None if rank else _listen(own, int(port))
    store = torch.distributed.TCPStore(
        address.strip("[]"), int(port), size, rank == 0, patience, master_listen_fd=listener
    )
    initialize(backend, store=store, rank=rank, world_size=size, timeout=patience)
    _hide_rank_prefix()
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # for `host.should_stop`
        signal.signal(signal.SIGTERM, _note_stop)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    for callback in after_join:
        callback()


def _drop_kaggles_address() -> None:
    """It says that one process has all the chips, and would not be overwritten."""
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" and os.environ.get("TPU_PROCESS_ADDRESSES") == "local":
        del os.environ["TPU_PROCESS_ADDRESSES"]


def _wrap(torch: Any) -> None:
    from tpu_nb._worker.frameworks import chips

    distributed = torch.distributed
    initialize, destroy = distributed.init_process_group, distributed.destroy_process_group

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **options: Any) -> None:
        if is_joined():
            return
        if os.environ[environ.FRAMEWORK_VARIABLE] == "torch":
            backend = "cpu:gloo,tpu:tpu_dist" if chips.are_wanted() else "gloo"  # checkpoints need one for CPUs
            join_group(initialize, backend, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        else:
            host, hosts = (int(os.environ[it]) for it in (environ.HOST_VARIABLE, environ.HOSTS_VARIABLE))
            join_group(initialize, "gloo", host, hosts)

    @functools.wraps(destroy)
    def destroy_process_group(group: Any = None) -> None:
        if not is_executor or group not in (None, distributed.group.WORLD):
            destroy(group)

    for module in (distributed, distributed.distributed_c10d, sys.modules.get("torch.distributed.device_mesh")):
        for function in (init_process_group, destroy_process_group):
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)
    while on_import:
        on_import.pop()()


def _note_stop(*signal: object) -> None:
    global told_to_stop
    told_to_stop = True


def _hide_rank_prefix() -> None:
    """PyTorch would begin each line of a traceback with the rank, which keeps equal ones from merging."""
    sys.excepthook = sys.__excepthook__ if "distributed_excepthook" in repr(sys.excepthook) else sys.excepthook


def _listen(own: str, port: int) -> int | None:
    """PyTorch would listen on all addresses."""
    import socket

    return socket.create_server((own, port), backlog=4096).detach() if own == environ.LOOPBACK else None


def _await_listener(address: str, port: int) -> None:
    """PyTorch waits longer and longer between its tries."""
    import contextlib
    import socket
    import time

    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=1):
            return
        time.sleep(0.02)


def _interface_of(address: str) -> str | None:
    import contextlib
    import fcntl
    import socket

    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if (
                    socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(256, b"\0"))[20:24])
                    == address
                ):
                    return name
    return None
