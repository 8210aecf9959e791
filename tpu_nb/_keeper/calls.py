"""Calls to a machine's agent over one stream, several at a time.

Both ends are of one release, since the notebook sends the agent with each connection.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import struct
import sys
import threading
from typing import IO, Any

from tpu_nb import errors
from tpu_nb._keeper.agent import Agent

GREETING = b"tpu_nb agent\n"  # a login script may print before it
_LENGTH = struct.Struct("!Q")
_MARSHAL_VERSION = 4  # which all Pythons that we meet can read


def encode(message: Any) -> bytes:
    data = marshal.dumps(message, _MARSHAL_VERSION)
    return _LENGTH.pack(len(data)) + data


def read(stream: IO[bytes]) -> Any:
    """None at the end of the stream."""
    if len(head := stream.read(_LENGTH.size)) < _LENGTH.size:
        return None
    [size] = _LENGTH.unpack(head)
    return marshal.loads(data) if len(data := stream.read(size)) == size else None


def serve() -> None:
    """A call is its number, the method's name and its arguments. An answer is that number, a failure and a value."""
    # With SSH_CLIENT, every `bash -c` would run ~/.bashrc. The agent's socket goes with this connection.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SSH_", "SSH2_"))}
    agent, sending = Agent(inherited), threading.Lock()
    questions, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that no child reads or writes on the stream
    os.dup2(2, 1)

    def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            data = encode((number, None, getattr(agent, method)(*arguments)))
        except errors.TpuError as error:
            data = encode((number, type(error).__name__, str(error)))
        except OSError as error:
            data = encode((number, "OSError", (error.errno, error.strerror or str(error))))
        except Exception as error:
            data = encode((number, "TpuError", f"tpu_nb's agent failed with {error!r}."))
        with sending, contextlib.suppress(OSError):
            answers.write(data)
            answers.flush()

    answers.write(b"\n" + GREETING)
    answers.flush()
    while call := read(questions):
        threading.Thread(target=answer, args=call).start()
    agent.close()
    sys.stderr.close()  # sshd waits for it, while calls that have begun go on to their end
