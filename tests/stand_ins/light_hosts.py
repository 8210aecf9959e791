"""A stand-in for thousands of hosts: one process that speaks the real wire for all, to a real hub in another.

They run no Python of their own. A cell is `pass`, or `emit(...)`, which prints through the real batching and log feed.
"""

import asyncio
import contextlib
import functools
import json
import resource
import socket
import subprocess
import sys
import time

import psutil

from tests.places import ROOT
from tests.stand_ins.scripted_cluster import check
from tpu_nb._protocol import logformat, messages, wire
from tpu_nb._protocol.contract import WorkerConfig
from tpu_nb._worker.channel import Channel
from tpu_nb._worker.hub.hub import Hub
from tpu_nb._worker.supervisor.batches import Batches
from tpu_nb._worker.supervisor.log_feed import LogFeed
from tpu_nb._worker.tasks import spawn

TICK = 0.1


@functools.cache
def _steps(start, stop):
    return "".join(f"step {step}\n" for step in range(start, stop))


class LightHost:
    def __init__(self, number, count, channel):
        self._number, self._channel = number, channel
        self._batches = Batches(lambda text: self._say("output", text.encode(), stream="stdout"), count)
        self._feed, self._logged = LogFeed(0, count), 0
        channel.on_frame = self._hear
        channel.send({"type": "hello", "role": "host", "host": number})
        self._say("installed")

    def _say(self, kind, payload=b"", **fields):
        if self._number == 1:
            check({"type": kind, **fields}, messages.HostToHub)
        self._channel.send({"type": kind, **fields}, payload)

    def _hear(self, message, payload):
        match message["type"]:
            case "start":
                self._say("ready", process=self._number, python=list(sys.version_info[:2]))
            case "beat":
                self._say("beat")
            case "follow":
                self._feed.follow(self._channel.send if message["on"] else None)
            case "usage":
                self._say("answer", question=message["question"], answer={"cpu": 0.5, "ram": 1 << 30})
            case "vitals":
                self._say("answer", question=message["question"], answer={"place": None, "devices": []})
            case "cell" if message.get("code", "pass") == "pass":
                self._done()
            case "cell":
                spawn(eval(message["code"], {"emit": self._emit}))

    def _done(self):
        self._batches.flush()
        self._say("done", broken=False, installs=[], altered=[])

    async def _emit(self, lines, seconds=0, first_prints_more=False, hosts=None, logged=False):
        """The hosts begin up to 0.4 s apart, so that their batches end at different lines."""
        await asyncio.sleep(self._number * 37 % 100 / 250 if seconds else 0)
        ticks = max(1, round(seconds / TICK))
        for tick in range(ticks) if hosts is None or self._number in hosts else ():
            text = _steps(lines * tick // ticks, lines * (tick + 1) // ticks)
            self._batches.add(text + "saved\n" * (first_prints_more and not self._number))
            if logged and (new := text.splitlines()):
                fields = {"stream": "stdout", "host": self._number, "attempt": 0, "time": time.time()}
                self._feed.add(len(new), logformat.encode_lines(new, self._logged, **fields))
                self._logged += len(new)
            await asyncio.sleep(TICK if seconds else 0)
        self._done()


@contextlib.contextmanager
def running(config, token):
    """Gives the hub's port and its process."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        port, children = listener.getsockname()[1], []
        try:
            for role in ("hub", "hosts"):
                command = [sys.executable, "-m", __name__, role, str(listener.fileno())]
                children.append(
                    subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
                )
                children[-1].stdin.write(json.dumps([config.to_json(), token]).encode())
                children[-1].stdin.close()
            yield port, psutil.Process(children[0].pid)
        finally:
            for child in children:
                child.kill()
                child.wait()


async def _serve(role, descriptor):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    text, token = json.load(sys.stdin)
    config, listener = WorkerConfig.from_json(text), socket.socket(fileno=int(descriptor))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if role == "hub":
        hub = Hub(config, 0, None)
        LightHost(0, config.hosts, await hub.listen(listener, token))
    for number in range(1, config.hosts) if role == "hosts" else ():
        wire.prove(sock := socket.create_connection(listener.getsockname()), token)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        LightHost(number, config.hosts, (await asyncio.get_running_loop().create_connection(Channel, sock=sock))[1])
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
