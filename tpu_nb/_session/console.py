"""The notebook's own prompt, serving `input`, `getpass` and the debugger on the hosts."""

from __future__ import annotations

import builtins
import getpass
import re
from collections.abc import Sequence

from tpu_nb._protocol import messages, wire
from tpu_nb._protocol.members import members_of, only_ranks, ranks_per_host
from tpu_nb._protocol.wording import hosts_are, hosts_phrase
from tpu_nb._session.call import Call, notice
from tpu_nb._session.requests import ask
from tpu_nb._transport.link import Link
from tpu_nb._views.ipython import in_notebook
from tpu_nb._views.live.board import on_main_thread
from tpu_nb._views.outlet import outlet
from tpu_nb.errors import TpuError

_MOVE = re.compile(r"(c|cont|continue|n|next|s|step|r|return|unt|until|q|quit|exit)(\s+\d+)?")
_FOR_ALL = re.compile(r"(b|break|tbreak|cl|clear|disable|enable|condition|ignore|j|jump)(\s+\w.*)?")
_ASSIGNMENT = re.compile(r"!?\s*[\w.]+(\[.*\])?\s*[-+*/]?=[^=]")
_SWITCH = re.compile(r"(?P<kind>host|rank)s?\s+(?P<number>\d+)|hosts|ranks")


class NobodyThere(TpuError):
    pass


class Console:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._host: int | None = None
        self._last_line = ""

    def answer(self, prompt: messages.PromptEvent) -> None:
        typed: messages.Typed = {"type": "typed", "key": prompt["key"], "text": "", "refused": False}
        try:
            typed["text"] = _read(prompt["text"], prompt["secret"])
        except NobodyThere as error:
            typed.update({"text": f"{error} Send the value with `%%tpu -i NAME` instead.", "refused": True})
        with Call() as call:
            ask(self._link, typed, call, "Sending your answer")

    def serve_breakpoint(self, hosts: list[int]) -> None:
        """Until a command moves the hosts on."""
        try:
            self._serve(hosts, post_mortem=False)
        except NobodyThere as error:
            self._ask(
                {
                    "type": "debug",
                    "hosts": [],
                    "line": f"{error} Remove the breakpoint.",
                    "post_mortem": False,
                    "refused": True,
                }
            )

    def serve_post_mortem(self, hosts: list[int], first: int) -> None:
        self._host = first
        self._serve(hosts, post_mortem=True)

    def _serve(self, hosts: list[int], post_mortem: bool) -> None:
        def send(chosen: Sequence[int], line: str) -> bool:
            """Whether any of them is still in the debugger."""
            reply = self._ask(
                {"type": "debug", "hosts": wire.to_ranges(chosen), "line": line, "post_mortem": post_mortem}
            )
            if not post_mortem:
                hosts[:] = wire.from_ranges(reply["stopped"])
            for ranges, text in reply["answers"]:
                label = f"[{hosts_phrase(wire.from_ranges(ranges), processes, ', ')}] " if chosen[1:] else ""
                outlet().write("stdout", f"{label}{text}" if text else "")
            return any(text is not None for _, text in reply["answers"])

        processes, is_first = self._link.state["processes"], post_mortem or self._host is None
        kind = "rank" if ranks_per_host(processes) > 1 else "host"
        help = f"`{kind} N` switches to another, and `all LINE` asks each."
        if not send([self._host or 0] if post_mortem else hosts[:], ""):
            if post_mortem:
                raise TpuError("The failed frames are gone: the hosts keep them only until the next cell.")
            return
        if is_first and hosts[1:]:
            notice(f"{hosts_are(hosts, processes)} in the debugger. {help}")
        while hosts:
            self._host = host = self._host if self._host in hosts else hosts[0]
            self._last_line = line = (
                _read(f"ipdb on {hosts_phrase([host], only_ranks(processes))}> ", False).strip() or self._last_line
            )
            if _MOVE.fullmatch(line):
                if not post_mortem:
                    send([], line)
                return
            if switch := _SWITCH.fullmatch(line):
                named = [int(switch["number"])] if switch["number"] else []
                if there := [
                    it for it in hosts if it in (named if switch["kind"] == kind else members_of(named, processes))
                ]:
                    self._host = there[0]
                    send([self._host], "")
                else:
                    if named:
                        notice(f"{switch['kind'].capitalize()} {named[0]} is not in the debugger.")
                    notice(f"{hosts_are(hosts, processes)} in the debugger. {help}")
            elif line.startswith("all ") or _FOR_ALL.fullmatch(line):
                send(hosts[:], line.removeprefix("all ").strip())
            elif not send([host], line):
                return
            elif hosts[1:] and not post_mortem and _ASSIGNMENT.match(line):
                notice(f"That was for {kind} {host} only. `all {line}` is for each.")

    def _ask(self, request: messages.Debug) -> messages.AnswersReply:
        with Call() as call:
            reply: messages.AnswersReply = ask(self._link, request, call, "Waiting for the debugger").reply
        return reply


def _read(prompt: str, secret: bool) -> str:
    if (in_notebook() and not on_main_thread()) or outlet().in_background:
        raise NobodyThere("Nobody can type: the cell runs in the background.")
    try:
        return getpass.getpass(prompt) if secret else builtins.input(prompt)
    except (EOFError, NotImplementedError, OSError):
        raise NobodyThere("Nobody can type: the notebook takes no input, as under papermill.") from None
