"""The executor's entry point and its main loop."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.contract import TRACE_NAME
from tpu_nb._protocol.environ import FRAMEWORK_VARIABLE, HOST_VARIABLE, MEMBER_VARIABLE
from tpu_nb._worker.executor import children, errors, timing
from tpu_nb._worker.executor.arrays import largest_variables
from tpu_nb._worker.executor.command import Command
from tpu_nb._worker.executor.debugger import Debugging
from tpu_nb._worker.executor.inbox import Inbox, Order
from tpu_nb._worker.executor.interrupt import Interrupter
from tpu_nb._worker.executor.position import ProcessIndex
from tpu_nb._worker.executor.printing import print_whole_lines
from tpu_nb._worker.executor.project.project import Project
from tpu_nb._worker.executor.questions import Questions
from tpu_nb._worker.executor.shell import make_shell
from tpu_nb._worker.executor.typing_in import Keyboard
from tpu_nb._worker.executor.widgets import Widgets
from tpu_nb._worker.frameworks import base, signs
from tpu_nb._worker.frameworks.jax import private
from tpu_nb._worker.frameworks.jax.settings import LateSettings
from tpu_nb._worker.processes import describe_exit
from tpu_nb._worker.values import unpack

_SUPERVISOR_GONE = contextlib.suppress(BrokenPipeError)


def serve(control: int, workdir: Path) -> None:
    connection = socket.socket(fileno=control)
    connection.set_inheritable(False)
    sys.argv = [""]  # as in a Python prompt, so that flag parsers find nothing of ours
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Executor(connection, workdir).serve()


class Executor:
    def __init__(self, connection: socket.socket, workdir: Path) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._pid = os.getpid()
        self._host = int(os.environ[HOST_VARIABLE])
        self._displayed = threading.Semaphore(0)
        self._decided: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._root = workdir
        self._owes_join = False
        self._sources = errors.Sources(workdir)
        self._shell = make_shell(self._display, self._sources, workdir)
        self._framework, member = base.current(), int(os.environ[MEMBER_VARIABLE])
        self._framework.adapt(self._shell)
        self._kept = self._framework.arrays.kept(workdir.parent / f"kept-{member}", self._shell.user_ns, self._notice)
        self._interrupter = Interrupter(self._sources, self._send)
        self._keyboard = Keyboard(self._send)
        self._debugging = Debugging(self._sources, self._send)
        self._widgets = Widgets(self._sources, self._send)
        self._questions = Questions(self._shell, self._sources, self._kept, self._debugging, member, self._send)
        self._inbox = Inbox(connection, self._interrupter.expect_cell, self._handle)

    def serve(self) -> None:
        children.send_cell_functions_by_value()
        print_whole_lines()
        timing.agree_on_loops(self._agree)
        while True:
            message = self._inbox.next_request()
            request = message.header
            match request["type"]:
                case "begin":
                    self._begin(request)
                case "cell":
                    self._run(request, message.buffers)
                case "quit":
                    return
                case _:
                    assert_never(request)
            del message  # it may hold gigabytes

    def _begin(self, begin: messages.Begin) -> None:
        try:
            process = self._framework.join() if begin["joins"] else self._host
        except Exception as error:
            self._send(
                {
                    "type": "failed",
                    "text": signs.join_failure(base.startup(os.environ[FRAMEWORK_VARIABLE]).TITLE, error),
                }
            )
            return
        self._start = Path(os.path.normpath(self._root / begin["folder"]))
        self._project = Project(self._root, self._start, self._shell, self._notice, begin["has_siblings"])
        self._project.enter(begin["declared"])
        self._shell.on_installs, self._shell.start_folder = self._project.note_installs, os.getcwd()
        self._settings = LateSettings(self._notice)
        self._index = ProcessIndex(self._send)
        self._send({"type": "ready", "process": process, "python": list(sys.version_info[:2])})

    def _run(self, request: messages.Cell, buffers: list[wire.Buffer]) -> None:
        started, questions = time.monotonic(), self._questions
        questions.in_cell, questions.ended_at = True, None
        questions.lookout.thread_error = ""
        self._proposals = itertools.count()
        self._shell.installs = []
        self._shell.user_ns.pop(TRACE_NAME, None)
        if "widget" not in request and self._debugging.forget_failure():
            gc.collect()
            self._sources.cell_ended()
        self._keyboard.begin_cell()
        self._widgets.begin_cell(request["id"])
        failure: BaseException | None = None
        try:
            self._project.update(request, buffers, request["id"])
            with self._interrupter, self._settings:
                self._execute(request, buffers[len(request.get("files", ())) :])
        except BaseException as error:
            failure = None if isinstance(error, SystemExit) and error.code in (0, None) else error
        self._debugging.end_cell()
        self._keyboard.end_cell()
        if os.getpid() != self._pid:  # a fork of the cell has run off its end
            os._exit(1 if failure else 0)
        questions.ended_at = (failure and self._sources.innermost(failure)) or [f"the end of {request['label']}", ""]
        self._index.tell_if_known()
        failed = failure is not None
        if failure and not (isinstance(failure, KeyboardInterrupt) and self._interrupter.stopped):
            self._debugging.keep(failure)
            self._tell_raised(failure, request)
        elif failed:
            failure = None
            gc.collect()  # the frames may hold device memory
        if not failure:  # or the debugger needs its source
            self._sources.cell_ended()
        failure = None
        if (late := self._framework.settle(time.monotonic() - started)) and not failed:
            self._tell_raised(late, {})
        altered = self._project.after_cell()
        questions.in_cell = False
        self._send(
            {"type": "done", "broken": self._framework.broken, "installs": self._shell.installs, "altered": altered}
        )

    def _execute(self, request: facts.Work, buffers: list[wire.Buffer]) -> None:
        if request.get("driver") and self._host:
            return
        if "ray" in request:
            from tpu_nb._worker.ray.node import start_node

            start_node(request["ray"], self._root, self._start)
        if "hosts" in request and not any(first <= self._host <= last for first, last in request["hosts"]):
            with contextlib.suppress(Exception):  # as the others do, since an import may run a collective
                self._project.reload()
            return
        if request.get("join") == "on import":
            self._owes_join = True
            self._framework.join_on_import()
        elif request.get("join"):
            self._framework.join()
        if "code" in request:
            self._project.reload()
        elif "values" in request:
            with contextlib.suppress(Exception):  # the next cell says what is wrong
                self._project.reload()
        if request.get("restore"):
            self._kept.restore(self._questions.processes)
        else:
            self._kept.discard_if_restored()
        if "values" in request:
            self._shell.user_ns.update(unpack(request["values"], buffers, "the host", private))
        if "widget" in request:
            self._shell.call(lambda: self._widgets.receive(request["widget"]))
        elif "argv" in request:
            self._questions.command = Command(self._root, self._send)
            self._questions.command.run(request["argv"], request.get("should_join", False))
        elif "script" in request:
            self._run_script(request["script"], request.get("args", []))
        elif "code" in request:
            self._project.note_cell(request["code"])
            if not request.get("profile"):
                self._shell.execute(request["code"], request["label"])
                return
            with self._framework.traced(self._shell.user_ns, self._root.parent):
                self._shell.execute(request["code"], request["label"])
                self._framework.passes_within(None)

    def _run_script(self, name: str, args: list[str]) -> None:
        try:
            self._project.run_script(name, args)
        except SystemExit as exit:
            if exit.code not in (0, None):
                raise
        if self._owes_join and self._framework.process_index() is None:  # the other hosts may be waiting for that
            self._framework.join()

    def _notice(self, text: str) -> None:
        if os.getpid() == self._pid:
            self._send({"type": "notice", "text": text})

    def _tell_raised(self, failure: BaseException, work: facts.Work) -> None:
        self._framework.note_failure(failure)
        error = self._sources.describe(failure)
        details: facts.ErrorDetails = {"variables": self._sources.variables(failure)} if work.get("verbose") else {}
        if isinstance(failure, MemoryError) or signs.is_out_of_memory(error["message"]):
            details["largest"] = largest_variables(self._shell)
        elif isinstance(failure, SystemExit) and isinstance(failure.code, int) and "script" in work:
            details["tail"] = []  # which has the reason, as with argparse
        elif isinstance(failure, subprocess.CalledProcessError):
            details["tail"] = []  # for the supervisor to fill, which has the command's last words
            if failure.returncode < 0 and self._questions.command:
                details["killed"] = describe_exit(failure.returncode)
        self._send({"type": "raised", "error": error, "details": details})

    def _agree(self, value: float) -> float:
        """What the first host to get here has proposed. No host waits for another, since some may never come."""
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return value
        self._decided = queue.SimpleQueue()  # an interrupt may have left an answer in the last
        self._send({"type": "proposed", "number": next(self._proposals), "value": value})
        return self._decided.get()

    def _display(self, display: dict[str, Any]) -> None:
        if self._widgets.capture(display):
            return
        # A forked child shares the socket, but not the side thread. A signal handler may have stopped the reader.
        if os.getpid() == self._pid and self._inbox.reader != threading.get_ident():
            self._send({"type": "display", "display": display})
            self._displayed.acquire()  # so that what is printed next cannot overtake it

    def _send(self, header: messages.FromExecutor, payload: wire.Buffer = b"") -> None:
        with self._sending, _SUPERVISOR_GONE:
            self._interrupter.send_whole(self._connection.sendall, wire.encode_head(header, len(payload)))
            if payload:  # only from a pull's thread, which no interrupt reaches
                self._connection.sendall(payload)

    def _handle(self, order: Order) -> None:
        match order["type"]:
            case "displayed":
                self._displayed.release()
            case "peers":
                self._questions.processes = order["processes"]
            case "halt" | "hold" | "step" | "raise" | "resume":
                self._interrupter.order(order["type"], order.get("laps", 0), order.get("loop"))
            case "decided":
                self._decided.put(order["value"])
            case "typed":
                self._keyboard.typed(order)
            case "pull":
                self._questions.pull(order)
            case "where" | "keep" | "vitals" | "layout" | "names" | "arrays" | "debug":
                self._questions.answer(order)
            case _:
                assert_never(order)
