"""A machine over SSH. Its agent runs from memory for as long as one connection lasts, and leaves nothing behind."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

from tpu_nb import errors
from tpu_nb._backends.machines.machine import keeper_zip
from tpu_nb._backends.machines.ssh import Login, SshStream
from tpu_nb._keeper import calls
from tpu_nb._keeper.agent import Agent
from tpu_nb._transport.stream import Stream, Unreachable
from tpu_nb.errors import SliceUnavailable, TpuError

# One line with no quote, backslash or "!" of its own, so that it means the same to every login shell.
_START = (
    'import sys, tempfile; sys.version_info >= (3, 10) or sys.exit("tpu_nb needs Python 3.10 or later"); '
    "file = tempfile.TemporaryFile(); file.write(sys.stdin.buffer.read({size})); file.flush(); "
    'sys.path.insert(0, "/proc/self/fd/" + str(file.fileno())); from tpu_nb._keeper.calls import serve; serve()'
)
_START_PATIENCE = 60.0
_IDLE = 30.0  # seconds with no call, after which the connection is closed
_NOT_REPEATED = ("lead", "follow", "give_pip")


class _Cut(Exception):
    pass


class _Session:
    def __init__(self, login: Login, name: str) -> None:
        code = keeper_zip()
        self.login, self.used = login, time.monotonic()
        self._ssh = ssh = login.start(["python3 -I -S -c", shlex.quote(_START.format(size=len(code)))])
        assert ssh.process.stdin and ssh.process.stdout
        self._questions, self._answers = ssh.process.stdin, ssh.process.stdout
        self._numbers, self._sending = itertools.count(), threading.Lock()
        self._waiting: dict[int, queue.SimpleQueue[Any]] = {}
        self._over = threading.Event()
        greeted = self._waiting[-1] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(code,), name=f"tpu_nb ssh {name}", daemon=True).start()
        try:
            if greeted.get(timeout=_START_PATIENCE) is None:
                raise login.failure(name, self.last_words)
        except BaseException as error:
            self.close()
            if isinstance(error, queue.Empty):
                raise login.failure(name, f"no answer in {_START_PATIENCE:g} s, as when a login script waits") from None
            raise
        del self._waiting[-1]
        threading.Thread(target=self._close_when_idle, name=f"tpu_nb ssh {name}", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._over.is_set()

    def call(self, method: str, arguments: tuple[Any, ...]) -> tuple[str | None, Any]:
        data = calls.encode((number := next(self._numbers), method, arguments))
        answer = self._waiting[number] = queue.SimpleQueue()
        try:
            with self._sending:
                try:
                    self._questions.write(data)
                    self._questions.flush()
                except BaseException as error:
                    self.close()  # part of it may have gone
                    raise _Cut if isinstance(error, OSError | ValueError) else error from None
            if not self.is_open or (found := answer.get()) is None:
                raise _Cut
            return cast(tuple[str | None, Any], found)
        finally:
            self.used = time.monotonic()
            del self._waiting[number]

    def close(self) -> None:
        self._over.set()
        self._ssh.end()

    def _read(self, code: bytes) -> None:
        self.last_words = ""
        with contextlib.suppress(OSError, ValueError, EOFError):
            self._questions.write(code)
            self._questions.flush()
            if calls.GREETING in self._answers:
                self._waiting[-1].put(True)
                while answer := calls.read(self._answers):
                    self._waiting.get(answer[0], queue.SimpleQueue()).put(answer[1:])
        self.last_words = self._ssh.last_words()
        self.close()
        for waiting in self._waiting.copy().values():
            waiting.put(None)
        for stream in (self._answers, self._questions):
            with contextlib.suppress(OSError):
                stream.close()

    def _close_when_idle(self) -> None:
        while not self._over.wait(_IDLE / 3):
            if not self._waiting and time.monotonic() - self.used > _IDLE:
                self.close()


class RemoteMachine:
    def __init__(self, name: str, logins: Callable[[], Sequence[Login]]) -> None:
        """`logins` gives the ways there, the best first. It is asked at each connection, since addresses change."""
        self.name = name
        self.agent = cast(Agent, _Calls(self._call))
        self._logins = logins
        self._session: _Session | None = None
        self._connecting = threading.Lock()

    def dial(self, port: int) -> Stream:
        return cast(Stream, SshStream(self._connect().login, self.name, port))

    def hang_up(self) -> None:
        if session := self._session:
            session.close()

    def _connect(self) -> _Session:
        with self._connecting:
            if self._session and self._session.is_open:
                self._session.used = time.monotonic()
                return self._session
            worked, failures = self._session and self._session.login, list[TpuError]()
            for login in sorted(self._logins(), key=lambda it: it != worked):
                try:
                    self._session = _Session(login, self.name)
                except Unreachable as error:
                    failures.append(error)
                else:
                    return self._session
            without_hints = [str(it).rpartition("\n")[0] for it in failures[:-1]]
            raise Unreachable("\n".join([*without_hints, str(failures[-1])]))

    def _call(self, method: str, *arguments: Any) -> Any:
        for last in (method in _NOT_REPEATED, True):  # a connection that lay idle may have been cut unnoticed
            session = self._connect()
            try:
                failure, value = session.call(method, arguments)
                break
            except _Cut:
                if last:
                    raise session.login.failure(self.name, session.last_words) from None
        if failure == "OSError":
            raise MachineError(f"On {self.name}: {value[1]}.", *value)
        if failure:
            raise getattr(errors, failure)(f"On {self.name}: {value}")
        return value


class MachineError(SliceUnavailable):
    """An `OSError` there, which must not pass for a cut connection here."""

    def __init__(self, message: str, number: int | None = None, words: str = "") -> None:
        super().__init__(message)
        self.errno, self.strerror = number, words


class _Calls:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(self._call, method)
