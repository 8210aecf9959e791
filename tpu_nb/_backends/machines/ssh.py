"""The system's OpenSSH: how it is started, what its failures mean, and a stream through it."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from tpu_nb._transport.stream import NoWayIn, Unreachable
from tpu_nb.errors import TpuError

# Host-key checks are left as the user has them. The rest would spoil a stream, or ask at a prompt that nobody sees.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ForwardX11=no",
    "PermitLocalCommand=no",
)
_CURES = {
    "HOST IDENTIFICATION HAS CHANGED": "If the machine has been replaced, remove its old key as ssh says.",
    "Host key verification failed": "Run `{ssh}` once in a terminal, to check and accept the host's key.",
    "Permission denied|Too many authentication failures": (
        "tpu_nb cannot type a password or a passphrase. Load your key with ssh-add, or name it and the user in "
        "~/.ssh/config, until `{ssh}` asks for nothing."
    ),
    "Bad configuration|Bad owner|bad configuration": "Correct ~/.ssh/config.",
    "python3.*not found|Unknown command": "It needs a python3 on its PATH, 3.10 or later.",
    "needs Python 3": "Install a newer one, and put it first on its PATH.",
}
_MOST_LINES = 15


@dataclass(frozen=True)
class Login:
    """`hint` is the cure when there is no route."""

    destination: str
    flags: tuple[str, ...] = ()
    hint: str = "Check its name and that it is up: `{ssh}` must work from here."

    def start(self, command: Sequence[str], flags: Sequence[str] = (), *, stream: int = subprocess.PIPE) -> Ssh:
        if not (program := shutil.which("ssh")):
            raise TpuError("There is no `ssh` on this machine's PATH. Install OpenSSH's client.")
        ours = [f"-o{option}" for option in _OPTIONS]
        return Ssh([program, *ours, *self.flags, *flags, "--", self.destination, *command], stream)

    def failure(self, name: str, said: str) -> TpuError:
        """What may pass by itself is `Unreachable`."""
        cure = next((cure for sign, cure in _CURES.items() if re.search(sign, said)), None)
        by_hand = " ".join(["ssh", *(self.flags if self.flags[:1] == ("-p",) else ()), self.destination])
        lines = said.splitlines() or ["the connection was closed"]
        words = f"Cannot reach {name}: {lines[-1]}"
        words += "".join(f"\n  {line}" for line in lines) if lines[1:] else ""
        return (TpuError if cure else Unreachable)(f"{words}\n{(cure or self.hint).replace('{ssh}', by_hand)}")


class Ssh:
    """One process. It is ended when nothing refers to it any more."""

    def __init__(self, command: Sequence[str], stream: int) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # With no terminal and no askpass, not even a jump host's ssh can ask a question.
        self.process = subprocess.Popen(
            command,
            stdin=stream,
            stdout=stream,
            stderr=self._errors,
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
        )
        self.end = weakref.finalize(self, _end, self.process, self._errors, os.getpid())

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        with contextlib.suppress(OSError, ValueError):  # another thread has ended it
            size = os.fstat(self._errors.fileno()).st_size
            text = os.pread(self._errors.fileno(), 4000, max(size - 4000, 0)).decode(errors="replace")
            return "\n".join([line.strip() for line in text.splitlines() if line.strip("@ ")][-_MOST_LINES:])
        return ""


class SshStream(socket.socket):
    """To a port on a machine's loopback. It opens no port here."""

    def __init__(self, login: Login, name: str, port: int) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(fileno=ours.detach())
        with theirs:
            self._ssh = login.start((), ["-W", f"127.0.0.1:{port}"], stream=theirs.fileno())
        self._machine, self._is_open = name, False

    def recv_into(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        count = super().recv_into(buffer)
        if not count and not self._is_open and (said := self._ssh.last_words()):
            if "administratively prohibited" in said:
                refusal = NoWayIn(f"{self._machine}: {said.splitlines()[0]}")
                refusal.advice = "Its sshd must allow forwarding to its own loopback: AllowTcpForwarding yes"
                raise refusal
            raise ConnectionRefusedError(f"{self._machine}: {said.splitlines()[-1]}")
        self._is_open = True
        return count

    def close(self) -> None:
        super().close()
        self._ssh.end()


def _end(process: subprocess.Popen[bytes], errors: IO[bytes], owner: int) -> None:
    if os.getpid() == owner and process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # with any ProxyCommand
        process.wait()
    errors.close()
