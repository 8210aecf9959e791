"""A stand-in for a cluster and its hosts, with no processes. The hub between them and the notebook is the real one.

Each message that a scripted host sends or gets is checked against `_protocol.messages`. The back end has only the
protocols that every back end must have.
"""

import asyncio
import copy
import dataclasses
import socket
import threading
import uuid
from datetime import UTC, datetime
from typing import get_args

from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._protocol import messages, wire
from tpu_nb._worker.frameworks import pulling, variables
from tpu_nb._worker.frameworks.jax import private
from tpu_nb._worker.frameworks.jax.runtime import JaxArrays
from tpu_nb._worker.hub.hub import Hub
from tpu_nb._worker.hub.shortcut import Shortcut
from tpu_nb._worker.values import TravelError, unpack


def check(message, union):
    """That it has the keys of one of the union's messages."""
    for kind in get_args(union):
        if message["type"] in get_args(kind.__annotations__["type"]):
            assert kind.__required_keys__ <= message.keys() <= kind.__annotations__.keys(), (kind, message)
            return
    raise AssertionError(f"{message} is none of {union}")


class Hang(BaseException):
    """A cell's `hang()`: it goes on until it is interrupted."""


class ScriptedHost:
    """Cells are Python, with `files` for the working folder, `host` for its number, and `hang()`."""

    def __init__(self, number, channel):
        self.number = number
        self.files, self.kept, self.namespace = {}, None, None
        self.hanging = False
        self._arriving = None
        self._channel = channel
        channel.on_frame = self._hear
        channel.send({"type": "hello", "role": "host", "host": number})
        self._say("installed")

    def die(self):
        self.namespace, self.hanging = None, False
        self._say("died", how="was killed by SIGKILL", tail=[])

    def _say(self, kind, payload=b"", **fields):
        check(message := {"type": kind, **fields}, messages.HostToHub)
        self._channel.send(message, payload)

    def _hear(self, message, payload):
        check(message, messages.HubToHost)
        match message["type"]:
            case "start":
                self.namespace = {"files": self.files, "hang": self._hang, "print": self._print, "host": self.number}
                self._say("ready", process=self.number, python=[3, 11])
            case "stop":
                self.namespace, self.hanging = None, False
                self._say("stopped", gone=True, log=[])
            case "exit":
                self._channel.close()
            case "beat":
                self._say("beat")
            case _ if self.namespace is not None:
                self._execute(message, payload)

    def _execute(self, message, payload):
        match message["type"]:
            case "cell" | "more":
                if message["type"] == "cell":
                    self._arriving = wire.Message(message)
                self._arriving.add(payload)
                if self._arriving.complete:
                    self._run(self._arriving.header, self._arriving.buffers)
            case "halt" if self.hanging:
                self._say("paused", lapped=True)
            case "raise" if self.hanging:
                self.hanging = False
                self._say("done", broken=False, installs=[], altered=[])
            case "where":
                self._answer(message, {"place": None, "waiting": False, "keepable": []})
            case "arrays":
                self._answer(message, False)
            case "keep":
                missing = [name for name in message["names"] if name not in self.namespace]
                if message["write"]:
                    self.kept = copy.deepcopy({name: self.namespace[name] for name in message["names"]})
                self._answer(message, {"problem": f"`{missing[0]}` is not defined" if missing else None})
            case "pull":
                leads = message["each"] or self.number == 0
                try:
                    values = variables.look_up(message["names"], self.namespace, JaxArrays().is_array)
                    packer = JaxArrays().packer(values, message["each"])
                    pulled, buffers = pulling.answer(message, values, packer, leads, 1)
                except TravelError as error:
                    pulled, buffers = {"problem": str(error)}, []
                for head, piece in wire.cut_message({**pulled, "id": message["id"], "leads": leads}, buffers):
                    self._say(head.pop("type", "value"), piece, **head)

    def _run(self, cell, buffers):
        for name in cell.get("deleted", ()):
            self.files.pop(name, None)
        files = cell.get("files", ())
        self.files.update({name: bytes(data).decode() for (name, _, _), data in zip(files, buffers, strict=False)})
        if cell.get("restore"):
            self.namespace.update(copy.deepcopy(self.kept))
        if "values" in cell:
            self.namespace.update(unpack(cell["values"], buffers[len(files) :], "the host", private))
        try:
            exec(cell.get("code", ""), self.namespace)
        except Hang:
            self.hanging = True
            return
        except Exception as error:
            self._say("raised", error={"type": type(error).__name__, "message": str(error), "frames": []}, details={})
        self._say("done", broken=False, installs=[], altered=[])

    def _answer(self, question, answer):
        self._say("answer", question=question["question"], answer=answer)

    def _print(self, text):
        self._say("output", f"{text}\n".encode(), stream="stdout")

    def _hang(self):
        raise Hang


class ScriptedJob:
    """A hub and its hosts, on an event loop of their own."""

    def __init__(self, spec):
        now = datetime.now(UTC)
        self.info = JobInfo(
            spec.name, str(uuid.uuid4()), spec.workload, spec.shape, 1, None, "me", now, JobStatus.RUNNING
        )
        self.token = spec.token
        self.errors = []  # of the hub and the hosts
        self._config = spec.worker_config(hub_address="", scratch="", own_machine=False)
        self._config = dataclasses.replace(self._config, timeouts=self._config.timeouts._replace(deaths=0))
        self._open()

    def within(self, work):
        """Runs it between two of the hub's steps."""

        async def run():
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def replace_pods(self):
        self.close()
        self.info = dataclasses.replace(self.info, restarts=self.info.restarts + 1)
        self._open()

    def close(self):
        def end():
            self.hub._server.close()
            for channel in self._callers:
                channel.transport.abort()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()

        self.within(end)
        self.within(lambda: None)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        # The closing starts more tasks, and one that is left would keep its hub in memory for good.
        while tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()

    def _open(self):
        async def serve():
            self.hub = Hub(self._config, self.info.restarts, None)
            admit = self.hub.admit
            self.hub.admit = lambda channel: (isinstance(channel, Shortcut) or callers.append(channel), admit(channel))
            self.hosts = [ScriptedHost(0, await self.hub.listen(listener, self.token))]
            for number in range(1, self._config.hosts):
                admit(channel := Shortcut())
                self.hosts.append(ScriptedHost(number, channel.other))

        listener, callers = socket.create_server(("127.0.0.1", 0)), []
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # as the worker does
        self._callers, self._loop = callers, asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda loop, context: self.errors.append(context))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(serve(), self._loop).result()
        self.address = listener.getsockname()


class ScriptedCluster:
    target = "scripted"
    simulated = True

    def __init__(self, wrap=lambda stream: stream):
        """`wrap` gets each connection to a hub."""
        self.by_name, self.errors = {}, []
        self._wrap = wrap

    def user(self):
        return "me"

    def start(self, spec):
        self.by_name[spec.name] = job = ScriptedJob(spec)
        return job.info

    def find(self, name, uid=None):
        return job.info if (job := self.by_name.get(name)) and uid in (None, job.info.uid) else None

    def jobs(self):
        return [job.info for job in self.by_name.values()]

    def token(self, job):
        return self.by_name[job.name].token

    def dial(self, job, port=None):
        if not (found := self.by_name.get(job.name)):
            raise ConnectionRefusedError
        stream = socket.create_connection(found.address)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._wrap(stream)

    def why_lost(self, job, attempt, *, certain=False):
        return {0: "its pod was evicted"} if attempt < self.by_name[job.name].info.restarts else {}

    def outcome(self, job):
        return None

    def cancel(self, job, patience=0):
        self.delete(job)

    def delete(self, job):
        if ended := self.by_name.pop(job.name, None):
            ended.close()
            self.errors += ended.errors
