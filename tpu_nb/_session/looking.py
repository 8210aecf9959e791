"""Reading a job that another notebook is working with, which goes on undisturbed."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable

from tpu_nb._monitor.route import HubRoute
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._session.call import Call
from tpu_nb._transport.link import Mailbox
from tpu_nb._transport.stream import Stream
from tpu_nb.errors import TpuError

_HELLO: messages.ObserverHello = {"type": "hello", "role": "observer"}
_SECOND_LOOK = wire.HEARTBEAT
_ASKER = secrets.token_hex(6)


def state_if_attended(route: HubRoute, *, surely: bool = False) -> facts.HubState | None:
    """A kernel that has just died can still seem to be there, so `surely` looks again after a heartbeat."""
    with contextlib.suppress(OSError, TpuError), contextlib.closing(route.greet(_HELLO)[0]) as stream:
        deadline = time.monotonic() + (_SECOND_LOOK if surely else 0)
        while (state := _state(stream)).get("attended") and state["phase"] == "ready":
            if time.monotonic() >= deadline:
                return state
            time.sleep(0.1)
    return None


def state_of(route: HubRoute) -> facts.HubState:
    try:
        with contextlib.closing(route.greet(_HELLO)[0]) as stream:
            return _state(stream)
    except OSError as error:
        raise TpuError(f"The job could not be reached ({error}). Try again.") from None


def pull(route: HubRoute, request: messages.Pull, call: Call, enough: Callable[[Mailbox], bool]) -> Mailbox:
    mailbox, reason = Mailbox(), f"Pulling {', '.join(request['names'])}"
    try:
        with contextlib.closing(route.greet(_HELLO)[0]) as stream:
            stream.sendall(wire.encode({**request, "id": f"{_ASKER}{id(route)}-{secrets.token_hex(4)}"}))
            generation = None
            while not enough(mailbox):
                head, size = wire.read_head(stream.recv_into)
                if head["type"] == "state":
                    if (generation := generation or (head["state"]["generation"],)) != (head["state"]["generation"],):
                        raise TpuError(f"{reason} did not work, because the hosts' Python was restarted meanwhile.")
                    call.waiting(reason)
                    continue
                if head["type"] == "value":
                    mailbox.parts[head["part"]] = wire.Message(head)
                mailbox.parts[head["part"]].read(stream.recv_into, size)
    except OSError as error:
        raise TpuError(f"{reason} did not work, because the connection was lost ({error}). Try again.") from None
    return mailbox


def _state(stream: Stream) -> facts.HubState:
    stream.sendall(wire.encode(messages.AskState(type="state")))
    reply: messages.ViewReply = wire.read_frame(stream.recv_into)[0]
    return reply["state"]
