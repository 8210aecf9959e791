"""IPython's debugger on a host. The notebook has the prompt, and sends it one line at a time."""

from __future__ import annotations

import ast
import bdb
import builtins
import contextlib
import functools
import io
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from IPython.core.debugger import Pdb

from tpu_nb._protocol import messages
from tpu_nb._worker.executor import arrays
from tpu_nb._worker.executor.errors import Sources

_LOCAL = "_tpu_nb_local"
_LONGEST_ANSWER = 200_000

_Line = tuple[messages.Debug, queue.SimpleQueue[str]]  # and where its answer goes


class Debugging:
    """Breakpoints stop the main thread. A post-mortem runs beside it, since that may be waiting for other hosts."""

    def __init__(self, sources: Sources, send: Callable[[messages.AtBreak], None]) -> None:
        self._sources = sources
        self._send = send
        self._pid = os.getpid()
        self._stepper: _Debugger | None = None
        self._lines: queue.SimpleQueue[_Line] | None = None  # while the main thread is stopped
        self._failure: TracebackType | None = None
        self._post_mortem: _Debugger | None = None
        self._turn = threading.Lock()
        sys.breakpointhook = self._break
        vars(sys.modules["pdb"])["set_trace"] = self._break

    def keep(self, failure: BaseException) -> None:
        self._failure = failure.__traceback__

    def forget_failure(self) -> bool:
        """Whether there was one. Its frames may hold device memory."""
        had, self._failure, self._post_mortem = self._failure is not None, None, None
        return had

    def end_cell(self) -> None:
        if self._stepper:
            sys.settrace(None)
            self._stepper.clear_all_breaks()
            self._stepper = None

    def answer(self, request: messages.Debug) -> str | None:
        """What the line prints. None if this host is not in the debugger."""
        if request["post_mortem"]:
            with self._turn:
                if self._failure and not self._post_mortem:
                    self._post_mortem = _Debugger(self._sources, lambda: None)
                    self._post_mortem.reset()
                    self._post_mortem.open(None, self._failure)
                return self._post_mortem.obey(request["line"])[0] if self._post_mortem else None
        if not (lines := self._lines):
            return None
        lines.put((request, answers := queue.SimpleQueue[str]()))
        return answers.get()

    def _break(self, *arguments: object, **options: object) -> None:
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            raise RuntimeError("breakpoint() works only in a cell's own thread, and not in a child process.")
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._stepper = self._stepper or _Debugger(self._sources, self._serve)
            self._stepper.stop_after(sys._getframe(1))

    def _serve(self) -> None:
        assert self._stepper
        lines = self._lines = queue.SimpleQueue()
        try:
            self._send({"type": "at_break"})
            while True:
                request, answers = lines.get()
                if request.get("refused"):
                    answers.put("")
                    raise EOFError(request["line"])
                text, moves = self._stepper.obey(request["line"])
                self._lines = None if moves else lines
                answers.put(text)
                if moves:
                    return
                if not request["hosts"]:  # the hub takes it to have moved
                    self._send({"type": "at_break"})
        finally:
            self._lines = None


class _Debugger(Pdb):
    def __init__(self, sources: Sources, serve: Callable[[], None]) -> None:
        self._text = io.StringIO()
        super().__init__(stdout=self._text, nosigint=True, readrc=False)
        self._sources = sources
        self._serve = serve
        self._notes: dict[str, None] = {}
        self._has_stopped = False

    def stop_after(self, frame: FrameType) -> None:
        self._has_stopped = False
        self.set_trace(frame)

    def open(self, frame: FrameType | None, trace: TracebackType | None) -> None:
        """At the innermost frame that is not ours or JAX's, and with none of those in sight."""
        self.setup(frame, trace)
        self.stack = [it for it in self.stack if self._is_worth_seeing(it[0])] or self.stack
        self.curindex = len(self.stack) - 1
        self.curframe = self.stack[-1][0]
        if "curframe_locals" in vars(self):
            self.curframe_locals = self.curframe.f_locals

    def obey(self, line: str) -> tuple[str, bool]:
        """What it prints, and whether the code goes on. An empty line shows the place."""
        self._text.seek(0)
        self._text.truncate()
        self._notes, moves = {}, False
        vars(builtins)[_LOCAL] = functools.partial(arrays.with_local_parts, notes=self._notes)
        with contextlib.redirect_stdout(self._text):
            try:
                if line:
                    moves = bool(self.onecmd(self._on_local_parts(self.precmd(line))))
                else:
                    self.print_stack_entry(self.stack[self.curindex])
            except Exception as error:
                print(f"*** {traceback.format_exception_only(error)[-1].strip()}")
        del vars(builtins)[_LOCAL]
        return (self._text.getvalue()[:_LONGEST_ANSWER] + "".join(f"({it})\n" for it in self._notes)), moves

    def interaction(self, frame: FrameType | None, trace: Any) -> None:
        self._has_stopped = True
        self.open(frame, trace if isinstance(trace, TracebackType) else None)
        try:
            self._serve()
        finally:
            self.forget()
        if self.quitting:
            raise bdb.BdbQuit("you have quit the debugger")

    def stop_here(self, frame: FrameType) -> bool:
        return self._is_worth_seeing(frame) and bool(super().stop_here(frame))

    def user_call(self, frame: FrameType, arguments: Any) -> None:
        if frame.f_code.co_name != "<module>":  # IPython runs each of a cell's statements as a module of its own
            super().user_call(frame, arguments)

    def user_return(self, frame: FrameType, value: Any) -> None:
        if frame.f_code.co_name != "<module>":
            super().user_return(frame, value)
        elif not self._has_stopped:  # `breakpoint()` was a statement of its own
            self.interaction(frame, None)

    def do_interact(self, arguments: str) -> None:
        self.error("A host has no console. Type your Python at this prompt.")

    def do_commands(self, arguments: str) -> None:
        self.do_interact(arguments)

    def do_debug(self, arguments: str) -> None:
        self.do_interact(arguments)

    def do_clear(self, arguments: str) -> None:
        """With no number it would ask, and the notebook is waiting for this very answer."""
        super().do_clear(arguments) if arguments else self.clear_all_breaks()

    def do_cl(self, arguments: str) -> None:
        self.do_clear(arguments)

    def _is_worth_seeing(self, frame: FrameType) -> bool:
        if self._sources.is_users(frame):
            return True
        return not self._sources.is_machinery(frame) and self._sources.is_called_by_users(frame)

    def _on_local_parts(self, line: str) -> str:
        """A computation on a global array would wait for ever for the other hosts."""
        command, rest, _ = self.parseline(line)
        if command in ("p", "pp"):
            start, source = f"{command} ", rest or ""
        elif (
            line.startswith("!") or not hasattr(self, f"do_{command}") or (rest or "").startswith(("=", ".", "[", "("))
        ):
            start, source = "!", line.removeprefix("!").strip()
        else:
            return line
        with contextlib.suppress(SyntaxError):
            self._guard_global_arrays(tree := ast.parse(source))
            return start + ast.unparse(_LocalParts().visit(tree))
        return line

    def _guard_global_arrays(self, tree: ast.AST) -> None:
        assert self.curframe
        for statement in (it for it in ast.walk(tree) if isinstance(it, ast.Assign | ast.AugAssign | ast.AnnAssign)):
            for node in (it for it in ast.walk(statement) if isinstance(getattr(it, "ctx", None), ast.Store)):
                try:
                    old = eval(name := ast.unparse(node), self.curframe.f_globals, self.curframe_locals)
                except Exception:  # it is new
                    continue
                if arrays.holds_spread(old):
                    raise ValueError(
                        f"`{name}` spans the hosts, and here it would become one host's part. "
                        "Assign to a new name, or change it in a cell."
                    )


class _LocalParts(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._wrapped(node, node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        is_about_whole = node.attr in arrays.ABOUT_THE_WHOLE or not isinstance(node.ctx, ast.Load)
        owner = self._unwrapped(node.value) if is_about_whole else self._owner(node.value)
        return self._wrapped(ast.Attribute(owner, node.attr, node.ctx), node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        owner = self._owner(node.value) if isinstance(node.ctx, ast.Load) else self._unwrapped(node.value)
        return self._wrapped(ast.Subscript(owner, self.visit(node.slice), node.ctx), node)

    def _owner(self, node: ast.expr) -> ast.expr:
        """A container is left as it is, since only what is taken out of it matters."""
        visited: ast.expr = self.visit(node)
        if isinstance(visited, ast.Call) and ast.unparse(visited.func) == _LOCAL:
            visited.keywords = [ast.keyword("inside", ast.Constant(False))]
        return visited

    def _unwrapped(self, node: ast.expr) -> ast.expr:
        visited: ast.expr = self.visit(node)
        return visited.args[0] if isinstance(visited, ast.Call) and ast.unparse(visited.func) == _LOCAL else visited

    def _wrapped(self, new: ast.Name | ast.Attribute | ast.Subscript, old: ast.expr) -> ast.expr:
        if not isinstance(new.ctx, ast.Load):
            return new
        return ast.Call(ast.Name(_LOCAL, ast.Load()), [new, ast.Constant(ast.unparse(old))], [])
