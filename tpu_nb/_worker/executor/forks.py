"""The fork server: it imports IPython and the framework once, and forks an executor for each supervisor that asks.

It never opens a device, since a process cannot fork once libtpu is open. Each executor has a parent of its own that
waits for it and reports its exit, so that executors outlast the server.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import sys
import warnings
from pathlib import Path
from typing import Any

from tpu_nb._protocol import wire
from tpu_nb._protocol.environ import EXECUTOR_VARIABLE
from tpu_nb._worker.executor import main as executor


def main() -> None:
    """Its arguments are the listening socket and the modules to import. It ends when its standard input does."""
    given = dict(os.environ)
    for name in sys.argv[2:]:
        with contextlib.suppress(Exception):  # an executor meets the same error, and reports it
            importlib.import_module(name)
    # Importing JAX sets variables for libtpu.
    set_by_imports = {name: value for name, value in os.environ.items() if given.get(name) != value}
    gc.freeze()  # or every collection would copy the shared pages
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, __name__)  # NumPy's threads expect it
    request, (control, stdout, stderr) = _fork_for_each_caller(socket.socket(fileno=int(sys.argv[1])))
    os.setsid()
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    _become(request, set_by_imports)
    executor.serve(control, Path(request["workdir"]))


def _fork_for_each_caller(listener: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Returns only in an executor."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while 0 not in select.select([0, listener.fileno()], [], [])[0]:
        with listener.accept()[0] as caller:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                files = socket.recv_fds(caller, 1, 3)[1]
                request = wire.read_frame(caller.recv_into)[0]
                if not (pid := os.fork()):
                    return request, files
                _report_on(pid, caller, files)
            except OSError:  # the supervisor has gone, and its executor ends by itself
                pass
            os._exit(0)
    os._exit(0)


def _report_on(pid: int, caller: socket.socket, files: list[int]) -> None:
    for file in files:
        os.close(file)
    caller.sendall(f"{pid}\n".encode())
    caller.sendall(f"{os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}\n".encode())


def _become(request: dict[str, Any], set_by_imports: dict[str, str]) -> None:
    """As if the caller had started its own Python."""
    variables = request["variables"] | set_by_imports
    # /proc shows the variables that a process began with, and the mark there is how its daemons are found.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    mark = variables[EXECUTOR_VARIABLE].encode()  # which is as long as the server's own
    ctypes.memmove(getenv(EXECUTOR_VARIABLE.encode()), mark, len(mark))
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(variables)
    os.chdir(request["folder"])
    theirs, ours = request["prefix"], sys.prefix
    sys.path[:] = [theirs + path.removeprefix(ours) if path.startswith(f"{ours}/") else path for path in sys.path]
    sys.prefix, sys.exec_prefix, sys.executable = theirs, theirs, request["python"]
    if random := sys.modules.get("numpy.random"):
        random.seed()
