"""Runs in each Python of a command job, and tells the executor what cannot be seen from outside.

A process that has joined JAX does not exit when its code ends. It waits for the other hosts, even after an error, and
even if they are waiting for it.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import dis
import functools
import os
import socket
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, NoReturn

from tpu_nb._protocol.environ import WITNESS_VARIABLE

if TYPE_CHECKING:
    from tpu_nb._protocol import messages
    from tpu_nb._worker.executor.errors import Sources


@functools.cache  # Python reads a venv's .pth files twice, and a second witness would contradict the first
def install(joining: ModuleType) -> Witness:
    return Witness(joining)


class Witness:
    """Most Pythons never join and never fail, so the rest of the worker is imported only when it is needed."""

    def __init__(self, joining: ModuleType) -> None:
        self._pid = os.getpid()
        self._workdir, _, self._address = os.environ[WITNESS_VARIABLE].rpartition(os.pathsep)
        self._connection: socket.socket | None = None
        self._sending = threading.RLock()
        self._told_failure = False
        self._exit: tuple[SystemExit, FrameType, int] | None = None  # with the main module's frame, and where it was
        sys.exit = self._noting_exit  # now, since `sys.exit(main())` looks it up before the code has joined
        atexit.register(self._tell_any_failure)
        joining.after_join.append(self._joined)

    def _joined(self) -> None:
        from tpu_nb._worker.executor.position import ProcessIndex

        self._pid = os.getpid()
        self._connect(joined=True)
        ProcessIndex(self._send)
        vars(builtins)["exit"] = self._noting_exit
        atexit.register(self._leave)  # it runs before JAX's own, which waits
        threading.Thread(target=self._outlast_the_main_thread, name="tpu_nb witness", daemon=True).start()

    def _outlast_the_main_thread(self) -> None:
        threading.main_thread().join()  # other threads may keep Python from getting to its exit functions
        self._tell_any_failure()

    def _leave(self) -> None:
        if os.getpid() == self._pid and not self._tell_any_failure():
            self._send({"type": "left"})

    def _noting_exit(self, code: object = None, /) -> NoReturn:
        """Python keeps no trace of the code that it is about to exit with."""
        trace = None
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            trace = TracebackType(trace, frame, frame.f_lasti, line or 0)
            if frame.f_globals.get("__name__") == "__main__" and frame.f_code.co_name == "<module>":
                failure = SystemExit(code).with_traceback(trace)
                self._exit = None if code in (0, None) else (failure, frame, frame.f_lasti)
        raise SystemExit() if code is None else SystemExit(code)

    def _failure(self) -> BaseException | None:
        """What has ended the main thread."""
        trace = getattr(sys, "last_traceback", None)
        if trace and trace.tb_frame.f_back is None:
            return sys.last_value
        if self._exit:
            failure, frame, offset = self._exit
            if frame.f_lasti == offset or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RERAISE":  # not caught
                return failure
        return None

    def _tell_any_failure(self) -> bool:
        if os.getpid() != self._pid or not (failure := self._failure()):
            return False
        with self._sending:
            if not self._told_failure:
                self._told_failure = True
                if not self._connection:
                    self._connect(joined=False)
                self._send({"type": "raised", "error": self._sources().describe(failure), "details": {}})
        return True

    def _sources(self) -> Sources:
        from tpu_nb._worker.executor.errors import Sources

        return Sources(Path(self._workdir))

    def _send(self, message: messages.FromWitness) -> None:
        from tpu_nb._protocol import wire

        with self._sending, contextlib.suppress(OSError):  # the executor has gone, and so will we
            if self._connection:
                self._connection.sendall(wire.encode(message))

    def _connect(self, joined: bool) -> None:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(self._address):
            connection.close()
            return
        self._connection = connection
        self._send({"type": "hello", "pid": self._pid, "joined": joined})
        if joined:
            threading.Thread(target=self._answer, args=(connection,), name="tpu_nb witness", daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        from tpu_nb._protocol import wire
        from tpu_nb._worker.executor.position import Lookout
        from tpu_nb._worker.frameworks.base import current

        lookout = Lookout(self._sources().main_thread_place)
        with contextlib.suppress(OSError):
            while True:
                question = wire.read_frame(connection.recv_into)[0]
                answer = None
                with contextlib.suppress(Exception):  # as when the code has just shut JAX down
                    answer = {**lookout.look(), "devices": current().devices()}
                self._send({"type": "answer", "question": question["question"], "answer": answer})
