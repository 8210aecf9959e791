"""Answers that do not wait for a cell. Each has a thread, since it may block, and is given whatever goes wrong."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from typing import Any, assert_never

from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.members import ranks_per_host
from tpu_nb._worker.executor import names
from tpu_nb._worker.executor.arrays import largest_variables, worth_keeping
from tpu_nb._worker.executor.command import Command
from tpu_nb._worker.executor.debugger import Debugging
from tpu_nb._worker.executor.errors import Sources
from tpu_nb._worker.executor.position import Lookout
from tpu_nb._worker.frameworks import pulling, variables
from tpu_nb._worker.frameworks.base import current
from tpu_nb._worker.frameworks.keeping import Kept
from tpu_nb._worker.values import TravelError

Send = Callable[[messages.FromExecutor, wire.Buffer], None]


class Questions:
    def __init__(
        self,
        shell: Any,
        sources: Sources,
        kept: Kept,
        debugging: Debugging,
        member: int,
        send: Send,
    ) -> None:
        self.processes: list[int] = []  # each host's index
        self.in_cell = False
        self.ended_at: facts.Place | None = None  # while the cell only waits for its device work
        self.command: Command | None = None
        self.lookout = Lookout(lambda: self.ended_at or sources.main_thread_place())
        self._shell, self._namespace = shell, shell.user_ns
        self._arrays = current().arrays
        self._kept = kept
        self._debugging = debugging
        self._member = member
        self._send = send
        self._latest_pulls: dict[str, str] = {}  # by asker

    def pull(self, request: messages.Pull) -> None:
        self._latest_pulls[request.get("asker", "")] = request["id"]
        threading.Thread(target=self._pull, args=(request,), daemon=True).start()

    def answer(self, question: messages.ExecutorQuestion) -> None:
        threading.Thread(target=self._answer, args=(question,), daemon=True).start()

    def _pull(self, request: messages.Pull) -> None:
        head: messages.Value = {"type": "value", "id": request["id"], "leads": True}
        try:
            leader = (
                request["leader"] * ranks_per_host(self.processes) if "leader" in request else self.processes.index(0)
            )
            head["leads"] = request["each"] or self._member == leader
            values = variables.look_up(request["names"], self._namespace, self._arrays.is_array)
            packer = self._arrays.packer(values, request["each"])
            pulled, buffers = pulling.answer(request, values, packer, head["leads"], len(self.processes))
            for frame in wire.cut_message({**head, **pulled}, buffers):
                if self._latest_pulls[request.get("asker", "")] != request["id"]:
                    return
                self._send(*frame)
        except BaseException as error:  # a value's own code may even call sys.exit
            head.update({"problem": _failure("Reading it", error), "sizes": []})
            self._send(head, b"")

    def _answer(self, question: messages.ExecutorQuestion) -> None:
        reply: messages.Answer = {"type": "answer", "question": question["question"], "answer": None}
        try:
            self._send({**reply, "answer": self._find(question)}, b"")
        except BaseException as error:
            if question["type"] in ("keep", "layout"):
                reply["answer"] = {"problem": _failure("That", error)}
            else:  # their askers have no way to show it
                traceback.print_exception(error)
            self._send(reply, b"")

    def _find(self, question: messages.ExecutorQuestion) -> object:
        match question["type"]:
            case "keep":
                return {"problem": self._kept.save(question["names"], self.processes, write=question["write"])}
            case "vitals":
                return self._look({"devices": current().devices()})
            case "layout":
                return self._arrays.layout(question["name"], self._namespace)
            case "arrays":
                return variables.holds_arrays(question["names"], self._namespace, self._arrays.is_array)
            case "debug":
                return self._debugging.answer(question)
            case "names":
                return names.matches(question["text"], self._namespace)
            case "where":
                keepable = worth_keeping(self._shell)
                pending = [name for name, _ in largest_variables(self._shell) if name not in keepable]  # or donated
                return self._look({"keepable": keepable, "pending": pending})
            case _:
                assert_never(question)

    def _look(self, more: facts.Look) -> facts.Look | None:
        if self.command and self.in_cell:
            return self.command.look()
        return {**self.lookout.look(), **more} if self.in_cell else {"place": None, "waiting": False, **more}


def _failure(what: str, error: BaseException) -> str:
    if isinstance(error, TravelError):
        return str(error)
    return f"{what} failed with {traceback.format_exception_only(error)[0].strip()[:1000]}"
