"""The supervisor's end of the fork server."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
import signal
import socket
import subprocess
from pathlib import Path

from tpu_nb._protocol import wire
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._protocol.environ import EXECUTOR_VARIABLE
from tpu_nb._worker.frameworks.base import startup
from tpu_nb._worker.supervisor.environment import Environment
from tpu_nb._worker.tasks import spawn

_SOCKET = "forks.socket"
_PATIENCE = 50  # tries, while another host is between binding the shared socket and listening on it


def new_mark() -> str:
    """All are of one length, since an executor writes its own over the server's."""
    return secrets.token_hex(8)


class Forked:
    """An executor's process."""

    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.pid = pid
        self._ended = spawn(self._await_end(reader, writer))

    async def wait(self) -> int:
        return await asyncio.shield(self._ended)

    async def _await_end(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int:
        with contextlib.closing(writer):
            return int(await reader.readline() or -signal.SIGKILL)  # with no word, its parent was killed


class Forks:
    """Hosts that share a machine share a server, unless they have installed packages of their own."""

    def __init__(self, config: WorkerConfig, environment: Environment) -> None:
        self._config = config
        self._environment = environment
        self._servers: dict[Path, tuple[subprocess.Popen[bytes], object]] = {}  # ours, each with its packages

    def start_server(self, variables: dict[str, str]) -> None:
        """Ahead of the first fork, so that it imports while the other hosts arrive."""
        packages = self._environment.packages()
        self._start(self._shared_folder(packages) or self._environment.folder, variables, packages)

    async def fork(self, variables: dict[str, str], files: list[int]) -> Forked:
        """`files` are the executor's socket, standard output and standard error."""
        environment = self._environment
        request = {"type": "fork", "variables": variables, "workdir": str(environment.workdir)}
        request |= {
            "folder": str(environment.folder),
            "prefix": str(environment.venv),
            "python": str(environment.python),
        }
        with await self._connect(variables) as sock:
            socket.send_fds(sock, [b"."], files)
            reader, writer = await asyncio.open_unix_connection(sock=sock.dup())
        writer.write(wire.encode(request))
        if not (pid := await reader.readline()):
            raise ConnectionResetError
        return Forked(int(pid), reader, writer)

    async def _connect(self, variables: dict[str, str]) -> socket.socket:
        packages = self._environment.packages()
        if folder := self._shared_folder(packages):
            self._start(folder, variables, packages)
            for _ in range(_PATIENCE):
                with contextlib.suppress(ConnectionRefusedError):
                    return _dial(folder)
                await asyncio.sleep(0.01)
        folder = self._environment.folder
        server, known = self._servers.get(folder, (None, None))
        if server and (known != packages or server.poll() is not None):  # it may hold modules that have been replaced
            server.kill()
            server.communicate()
            (folder / _SOCKET).unlink()
        self._start(folder, variables, packages)
        return _dial(folder)

    def _shared_folder(self, packages: object) -> Path | None:
        return None if packages or self._config.own_machine else self._environment.folder.parent

    def _start(self, folder: Path, variables: dict[str, str], packages: object) -> None:
        """Unless the folder has a server already."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                with contextlib.chdir(folder):  # a socket's path can have about 100 bytes
                    listener.bind(_SOCKET)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return
            listener.listen(4096)
            config, paths = self._config, variables.get("PYTHONPATH", "").split(os.pathsep)
            others = [path for path in paths if not path.startswith(str(self._environment.workdir))]
            command = [str(self._environment.python), "-c", "from tpu_nb._worker.executor.forks import main; main()"]
            server = subprocess.Popen(
                [
                    *command,
                    str(listener.fileno()),
                    *(startup(config.framework).preloads(config) if config.joins and config.preloads else []),
                ],
                cwd=self._environment.folder,  # so that none of the user's modules can stand in for one that we import
                env={**variables, "PYTHONPATH": os.pathsep.join(others), EXECUTOR_VARIABLE: new_mark()},
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._servers[folder] = server, packages


def _dial(folder: Path) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        with contextlib.chdir(folder):
            sock.connect(_SOCKET)
    except OSError:
        sock.close()
        raise
    return sock
