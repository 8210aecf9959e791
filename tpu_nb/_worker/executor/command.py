"""Runs a command job's process, and listens to what its Pythons tell. `witness.py` is their half."""

from __future__ import annotations

import contextlib
import os
import queue
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import assert_never, cast

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.environ import FRAMEWORK_VARIABLE, HOSTS_VARIABLE, WITNESS_VARIABLE
from tpu_nb._worker.frameworks.base import current, startup
from tpu_nb._worker.processes import is_frozen

_POLL = 0.05
_ANSWER_PATIENCE = 5.0
_EXIT_PATIENCE = 5.0  # a script around the Python that failed may go on, if that Python gets to exit
_NEVER_JOINED = (
    "The command never joined the other hosts, so {} separate copies of it ran. For one training, have it call {} "
    'first, or submit the script itself: submit(Path("train.py"), args=[...]). '
    "If separate copies are meant, give the slice init_jax=False."
)


class Command:
    def __init__(self, workdir: Path, send: Callable[[messages.FromExecutor], None]) -> None:
        self._workdir = workdir
        self._send = send
        self._pid = 0
        self._selector = selectors.DefaultSelector()
        self._member: tuple[socket.socket, int] | None = None  # the process that has joined JAX
        self._failure: tuple[messages.Raised, float] | None = None  # its error, and when to tell it
        self._has_told = False
        self._has_joined = False
        self._asking = threading.Lock()
        self._asked = 0
        self._answers: queue.SimpleQueue[messages.Answer] = queue.SimpleQueue()

    def run(self, argv: list[str], should_join: bool) -> None:
        """It raises `CalledProcessError` only if no Python has told of the failure."""
        signal.signal(signal.SIGTERM, self._pass_on)  # the command decides when to end
        listener = socket.socket(socket.AF_UNIX)
        # A socket's path has at most 107 bytes.
        address = f"/proc/{os.getpid()}/fd/{os.open(self._workdir.parent, os.O_RDONLY)}/witness"
        with contextlib.suppress(OSError):  # with no /proc, only its exit tells
            listener.bind(address)
            listener.listen()
            self._selector.register(listener, selectors.EVENT_READ)
        process = subprocess.Popen(argv, env={**os.environ, WITNESS_VARIABLE: f"{self._workdir}{os.pathsep}{address}"})
        self._pid = process.pid
        while process.poll() is None:
            self._listen(listener, _POLL)
            if self._member and self._failure and time.monotonic() > self._failure[1]:
                self._tell(self._failure[0])
        while self._listen(listener, 0):
            pass
        if process.returncode and self._failure:
            self._tell(self._failure[0])
        if process.returncode and not self._has_told:
            raise subprocess.CalledProcessError(process.returncode, argv)
        if should_join and not self._has_joined and not process.returncode and self._selector.get_map():
            copies = os.environ.get("WORLD_SIZE") or os.environ[HOSTS_VARIABLE]
            self._send({"type": "notice", "text": _NEVER_JOINED.format(copies, current().how_to_join)})

    def look(self) -> facts.Look | None:
        with self._asking:
            if not (member := self._member):
                return {"place": None, "waiting": False, "frozen": is_frozen(self._pid)}
            if is_frozen(member[1]):
                return {"place": None, "waiting": False, "frozen": True}
            self._asked += 1
            with contextlib.suppress(OSError, queue.Empty):
                member[0].sendall(wire.encode(messages.AskVitals(type="vitals", question=self._asked)))
                while (answer := self._answers.get(timeout=_ANSWER_PATIENCE))["question"] != self._asked:
                    pass
                look: facts.Look | None = answer["answer"]
                return look
            return None

    def _pass_on(self, number: int, frame: object) -> None:
        if not startup(os.environ[FRAMEWORK_VARIABLE]).SIGTERM_GOES_TO_ALL and self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._member[1] if self._member else self._pid, number)

    def _listen(self, listener: socket.socket, timeout: float) -> bool:
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if key.fileobj is listener:
                self._selector.register(listener.accept()[0], selectors.EVENT_READ, {})
                continue
            connection = cast(socket.socket, key.fileobj)
            try:
                self._hear(connection, key.data, wire.read_frame(connection.recv_into)[0])
            except OSError:
                self._selector.unregister(connection)
                connection.close()
                if self._member and self._member[0] is connection:
                    self._member = None
        return bool(ready)

    def _hear(self, connection: socket.socket, hello: messages.WitnessHello, message: messages.FromWitness) -> None:
        match message["type"]:
            case "hello":
                hello.update(message)
                if message["joined"]:
                    self._member, self._failure = (connection, message["pid"]), None
                    self._has_joined = True
            case "raised":
                if hello["pid"] == self._pid:
                    self._tell(message)
                elif hello["joined"]:
                    self._failure = message, time.monotonic() + _EXIT_PATIENCE
            case "joined" | "left":
                self._send(message)
            case "answer":
                self._answers.put(message)
            case _:
                assert_never(message)

    def _tell(self, failure: messages.Raised) -> None:
        if not self._has_told:
            self._has_told = True
            self._send(failure)
