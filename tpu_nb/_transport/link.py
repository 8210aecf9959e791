"""A connection to a live job's hub that mends itself, for as long as it is the same hub."""

from __future__ import annotations

import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar, assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._transport.stream import Stream, Unreachable, cut
from tpu_nb.errors import TpuError

logger = logging.getLogger(__name__)

_KNOWN = messages.types_of(messages.HubToNotebook)

T = TypeVar("T")


class Route(Protocol):
    """The way to a job's hub, and to what its cluster knows."""

    name: str

    def greet(self, hello: messages.NotebookHello) -> tuple[Stream, messages.Welcome]:
        """An `OSError` or `Unreachable` is worth another try."""

    def known_loss(self, state: facts.HubState) -> TpuError | None:
        """Why there is no use in trying to reach the hub that was last in this state."""

    def explain_loss(self, state: facts.HubState) -> TpuError:
        """Why that hub is gone, or has said that it is going."""


class TakenOver(TpuError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"Another notebook has attached to job {name!r}, and gets its output now. Any call takes it back."
        )


class Mailbox:
    """What comes back for one request: values by their part number, and at last a reply."""

    def __init__(self) -> None:
        self.parts: dict[int, wire.Message[Any]] = {}
        self.reply: Any = None


class Link:
    """A thread reads the hub's frames. One caller at a time takes the events, so that output lands in its cell.

    Attributes:
        state: The hub's latest word on the executors.
        epoch: Counts connections. A request made in an earlier one may not have arrived.
        last_cell: The last of our cells that had reached the hub when this connection began.
        trouble: Why there is no connection at the moment.
        failure: Set once the hub is gone for good, or talks to another notebook.
        taken: The last event that a caller has taken.
        shown: The last event that has reached the screen. The hub keeps later ones, for us or for our successor.
        sent_to_others: The last event that went to an earlier notebook, which may have shown it and not said so.
        backlog: The last event that was there before we were.
        inherited_cell: The cell that was running then.
    """

    def __init__(self, route: Route) -> None:
        """Tries once to connect. It raises an `OSError` if there is no hub to stay with."""
        self.epoch = 0
        self.trouble: str | None = None
        self.failure: TpuError | None = None
        self._route = route
        self._client = secrets.token_hex(6)
        self._numbers = itertools.count(1)
        self._received = 0
        self._waited = 0.0
        self._events: queue.SimpleQueue[messages.Event | TpuError | None] = queue.SimpleQueue()  # None only wakes
        self._mailboxes: dict[str, Mailbox] = {}
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self._stream: Stream | None = None
        stream, welcome = self._greet()
        if welcome["state"]["phase"] in ("lost", "ending"):
            stream.close()
            raise ConnectionRefusedError("the hub is ending")
        self.taken = self.shown = self._received = welcome["shown"]
        self.sent_to_others, self.backlog = welcome["sent"], welcome["events"]
        self.inherited_cell = welcome["state"]["running"]
        self._adopt(stream, welcome)
        threading.Thread(target=self._read, name=f"tpu_nb {route.name}", daemon=True).start()

    def close(self, reason: TpuError) -> None:
        self._closed.set()
        self._fail(reason)
        self.cut()

    def cut(self) -> None:
        """Drops the connection, and with it any half-sent message. Unless the link is closed, a new one follows."""
        if stream := self._stream:
            cut(stream)

    def new_id(self) -> str:
        return f"{self._client}-{next(self._numbers)}"

    def send(self, frames: Iterable[bytes], epoch: int | None = None) -> None:
        """A failure is not raised. It leads to a new `epoch` or to a `failure`.

        With an `epoch`, the frames go on that connection or not at all, so the caller can safely send them again.
        """
        for frame in frames:
            with self._sending:
                if epoch not in (None, self.epoch) or not self._write(frame):
                    return

    def wait(self, ready: Callable[[], T], timeout: float) -> T:
        self._waited = time.monotonic()
        with self._changed:
            return self._changed.wait_for(ready, timeout)

    def next_event(self, timeout: float) -> messages.Event | None:
        """It gives up early at a new `epoch`. Once all events have been taken, it raises any `failure`."""
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            event = self.failure if self._events.empty() else None
        if isinstance(event, TpuError):
            raise event
        if event:
            self.taken = event["n"]
        return event

    def acknowledge(self) -> None:
        """Tells the hub that every event that was taken has been shown."""
        self.shown = self.taken
        self.send([self._acknowledgement()])

    def ask(self, request: messages.Request) -> tuple[str, Mailbox]:
        """The caller must `forget` the id afterwards."""
        request_id, mailbox = self.new_id(), Mailbox()
        self._mailboxes[request_id] = mailbox
        self.send([wire.encode({**request, "id": request_id})])
        return request_id, mailbox

    def forget(self, request_id: str) -> None:
        self._mailboxes.pop(request_id, None)

    def _acknowledgement(self) -> bytes:
        waiting = time.monotonic() - self._waited < 0.5  # a job that somebody waits for is not idle
        return wire.encode(messages.Ack(type="ack", shown=self.shown, waiting=waiting))

    def _answer_beat(self) -> None:
        # Whoever holds the lock is sending, which shows just as well that we are alive.
        if self._sending.acquire(blocking=False):
            try:
                self._write(self._acknowledgement())
            finally:
                self._sending.release()

    def _write(self, frame: bytes) -> bool:
        if not (stream := self._stream):
            return False
        try:
            stream.sendall(frame)
        except BaseException as error:
            self.cut()  # part of the frame may have gone
            if not isinstance(error, OSError):
                raise
            return False
        return True

    def _greet(self) -> tuple[Stream, messages.Welcome]:
        return self._route.greet(
            {"type": "hello", "role": "notebook", "client": self._client, "received": self._received}
        )

    def _adopt(self, stream: Stream, welcome: messages.Welcome) -> None:
        with self._sending, self._changed:
            self._stream, self.state, self.last_cell = stream, welcome["state"], welcome["last_cell"]
            self.trouble = None
            if self.epoch:  # the cut may have taken the last one, and another notebook would show that again
                self._write(self._acknowledgement())
            self.epoch += 1
            self._changed.notify_all()
        self._events.put(None)

    def _read(self) -> None:
        try:
            while not self._closed.is_set():
                self._read_connection()
                self._reconnect()
        except TpuError as error:
            self._fail(error)
        except Exception as error:
            problem = f"The connection to job {self._route.name!r} failed: {error!r}."
            self._fail(TpuError(f"{problem} The next call connects again."))
        finally:
            self._drop_stream()

    def _fail(self, failure: TpuError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            self._changed.notify_all()
        self._events.put(self.failure)

    def _read_connection(self) -> None:
        """Returns when it is cut."""
        assert self._stream
        read_into = self._stream.recv_into
        try:
            while self.state["phase"] not in ("lost", "ending"):
                message, size = wire.read_head(read_into)
                if message["type"] in _KNOWN:
                    self._receive(message, read_into, size)
                else:
                    wire.read_exactly(read_into, size)
        except OSError as error:
            logger.debug("Lost the connection to %s: %r", self._route.name, error)
            self.trouble = "it went silent" if isinstance(error, TimeoutError) else "it was cut"
            self._drop_stream()
            return
        raise self._route.explain_loss(self.state)

    def _receive(self, message: messages.HubToNotebook, read_into: wire.Reader, size: int) -> None:
        match message["type"]:
            case "output" | "stall" | "notice" | "prompt" | "break" | "comm" | "end":
                if message["type"] == "output":
                    message["text"] = wire.text_of(message, wire.read_exactly(read_into, size))
                self._received = message["n"]
                self._events.put(message)
            case "value" | "more":
                self._receive_part(message, read_into, size)
            case "reply":
                with self._changed:
                    self._mailboxes.get(message["id"], Mailbox()).reply = message
                    self._changed.notify_all()
            case "state":
                with self._changed:
                    self.state = message["state"]
                    self._changed.notify_all()
            case "beat":
                self._answer_beat()
            case "replaced":
                raise TakenOver(self._route.name)
            case _:
                assert_never(message)

    def _receive_part(self, head: messages.Value | messages.More, read_into: wire.Reader, size: int) -> None:
        if not (mailbox := self._mailboxes.get(head["id"])):
            wire.read_exactly(read_into, size)
            return
        part = wire.Message(head) if head["type"] == "value" else mailbox.parts[head["part"]]
        part.read(read_into, size)
        with self._changed:
            mailbox.parts[head["part"]] = part
            if part.complete:
                self._changed.notify_all()

    def _drop_stream(self) -> None:
        self.cut()
        with self._sending:
            if self._stream:
                self._stream.close()
            self._stream = None

    def _reconnect(self) -> None:
        """Returns once connected again, or closed."""
        for tries in itertools.count():
            if self._closed.wait(min(0.05 * 2 ** min(tries, 10), 2 * wire.HEARTBEAT) if tries else 0):
                return
            try:
                if loss := self._route.known_loss(self.state):
                    raise loss
                stream, welcome = self._greet()
            except (OSError, Unreachable) as error:
                self.trouble = str(error).partition("\n")[0] or self.trouble
                continue
            if welcome["state"]["incarnation"] != self.state["incarnation"]:
                stream.close()
                raise self._route.explain_loss(self.state)
            self._adopt(stream, welcome)
            return
