"""The executor's process, from its start to the end of everything that it started."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable

from tpu_nb._protocol import messages, wire
from tpu_nb._protocol.environ import EXECUTOR_VARIABLE
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.processes import describe_exit, kill_group, kill_marked
from tpu_nb._worker.supervisor.forks import Forks, new_mark
from tpu_nb._worker.supervisor.output import Output

_KILL_PATIENCE = 20.0  # a process that is stuck in the TPU driver ignores even SIGKILL


class Child:
    def __init__(
        self, output: Output, on_frame: Callable[[messages.FromExecutor, wire.Buffer], None], sigterm_goes_to_all: bool
    ) -> None:
        self.channel = Channel()
        self.channel.on_frame = on_frame
        self._output = output
        self._send_signal = os.killpg if sigterm_goes_to_all else os.kill
        self._mark = new_mark()
        self._dismissed = False

    async def start(self, forks: Forks, variables: dict[str, str], begin: messages.Begin) -> None:
        ours, theirs = socket.socketpair()
        files = [theirs.detach(), *self._output.open_pipes()]
        try:
            self._process = await forks.fork({**variables, EXECUTOR_VARIABLE: self._mark}, files)
        finally:
            for file in files:
                os.close(file)
        await asyncio.get_running_loop().create_connection(lambda: self.channel, sock=ours)
        self.channel.send(begin)

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wind_down(self) -> None:
        """Tells the code that its time is running out, and waits until it has ended and Python has exited."""
        if not self._dismissed:
            self.terminate()
            self.channel.send(messages.Quit(type="quit"))
        await self._process.wait()

    async def death(self) -> str | None:
        """Waits for the process to end, and says how it did, unless we asked it to."""
        code = await self._process.wait()
        self._output.flush()
        if self._dismissed:
            return None
        return describe_exit(code) + (", which usually means that memory ran out" if code == -signal.SIGKILL else "")

    def terminate(self) -> None:
        self._dismissed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            self._send_signal(self._process.pid, signal.SIGTERM)

    def kill(self, daemons: bool = True) -> bool:
        self._dismissed = True
        kill_group(self._process.pid)
        return daemons and kill_marked(EXECUTOR_VARIABLE, self._mark)

    async def stop(self, grace: float, daemons: bool) -> bool:
        """Allows `grace` seconds for a normal exit, which flushes files. Returns whether all processes are gone."""
        self._dismissed = True
        if grace:
            self.channel.send(messages.Quit(type="quit"))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), grace)
        self.channel.close()
        try:
            async with asyncio.timeout(_KILL_PATIENCE):
                self.kill(daemons=False)
                await self._process.wait()
                while self.kill(daemons):
                    await asyncio.sleep(0.01)
        except TimeoutError:
            self.kill(daemons)
            return False
        self._output.close_pipes()
        return True
