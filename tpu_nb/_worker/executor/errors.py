"""Frames and errors in the user's terms: cells by their labels, files by their paths in the working folder."""

from __future__ import annotations

import enum
import itertools
import linecache
import numbers
import os
import re
import reprlib
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from tpu_nb._protocol.facts import Error
from tpu_nb._worker.executor import arrays
from tpu_nb._worker.frameworks.jax import errors as jax_errors
from tpu_nb._worker.frameworks.signs import OWN_FRAMES
from tpu_nb._worker.values import TravelError

_MOST_FRAMES = 30
_MOST_CAUSES = 4
_LONGEST_MESSAGE = 20_000
_MOST_MESSAGE_LINES = 60
_MACHINERY = re.compile(
    rf"[/\\](tpu_nb[/\\](_worker|_protocol)|IPython|{OWN_FRAMES}|asyncio|subprocess\.py)|/importlib/__init__|^<(frozen|decorator)"
)
_LIBRARY_ROOT = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3\.\d+)/")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CELL_FRAME = re.compile(r'File "(<[^"]+ #\d+>)", line (\d+), in (\S+)')


class Sources:
    def __init__(self, workdir: Path) -> None:
        self._workdir = f"{workdir}/"
        self._cells: dict[str, tuple[str, list[str]]] = {}  # file name: label, lines as typed
        self._numbers = itertools.count(1)
        self._functions: dict[str, list[weakref.ref[CodeType]]] = {}  # by file name
        self._maybe_unused: list[str] = []  # file names that may have no live function

    def add_cell(self, code: str, label: str) -> str:
        """Returns the file name to compile it under."""
        filename = f"<{label} #{next(self._numbers)}>"
        self._cells[filename] = (label, code.split("\n"))
        self._maybe_unused.append(filename)
        return filename

    def add_code(self, code: CodeType) -> None:
        """Notes the functions in a cell's compiled code."""
        filename = code.co_filename
        for inner in code.co_consts if filename in self._cells else ():
            if isinstance(inner, CodeType):
                reference = weakref.ref(inner, lambda _: self._maybe_unused.append(filename))
                self._functions.setdefault(filename, []).append(reference)
                self.add_code(inner)

    def cell_ended(self) -> None:
        """A cell's source is needed later only if a function that it defined can still raise."""
        while self._maybe_unused:
            filename = self._maybe_unused.pop()
            if not any(function() for function in self._functions.get(filename, ())):
                for table in (self._cells, self._functions, linecache.cache):
                    table.pop(filename, None)

    def is_users(self, frame: FrameType) -> bool:
        filename = frame.f_code.co_filename
        return filename in self._cells or filename.startswith(self._workdir)

    def is_machinery(self, frame: FrameType) -> bool:
        return bool(_MACHINERY.search(frame.f_code.co_filename))

    def is_called_by_users(self, frame: FrameType) -> bool:
        return any(self.is_users(caller) for caller, _ in traceback.walk_stack(frame))

    def variables(self, error: BaseException) -> list[str]:
        """Those that the user's lines in its traceback name."""
        lines = []
        for frame, line in traceback.walk_tb(error.__traceback__):
            if self.is_users(frame):
                place, _, source = self._entry(frame.f_code.co_filename, line, "")
                known = {**frame.f_globals, **frame.f_locals}
                values = {name: known[name] for name in re.findall(r"(?<![.\w])[^\W\d]\w*", source) if name in known}
                shown = [f"{name} = {_Brief().repr(it)}" for name, it in values.items() if not _is_code(it)]
                lines += [f"{place}: {', '.join(shown)}"] if shown else []
        return lines[-_MOST_FRAMES:]

    def main_thread_place(self) -> list[str] | None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return self.first_place(traceback.walk_stack(frame)) if frame else None

    def innermost(self, error: BaseException) -> list[str] | None:
        return self.first_place(reversed(list(traceback.walk_tb(error.__traceback__))))

    def describe(self, error: BaseException) -> Error:
        record = self._describe_one(error)
        record["causes"] = [{**self._describe_one(cause), "relation": relation} for relation, cause in _causes(error)]
        if isinstance(error, NameError):
            record["undefined"] = error.name
        return record

    def _describe_one(self, error: BaseException) -> Error:
        if isinstance(error, TravelError):
            return {"type": "TravelError", "message": str(error), "frames": []}
        frames = [
            self._entry(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if self.is_users(frame) or not self.is_machinery(frame)
        ]
        if len(frames) > _MOST_FRAMES:
            half = _MOST_FRAMES // 2
            frames[half:-half] = [[f"({len(frames) - _MOST_FRAMES:,} more frames)", "", ""]]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            frames.append(self._entry(error.filename, error.lineno, ""))
        notes = [note for note in getattr(error, "__notes__", ()) if not jax_errors.is_own_note(note)]
        message = "\n".join([_message(error), *map(str, notes)]).replace(self._workdir, "")
        if type(error).__module__.startswith("ray."):  # its message has a worker's traceback, in colours
            message = _CELL_FRAME.sub(self._with_source, _COLOUR.sub("", message))
        return {"type": type(error).__name__, "message": _shortened(message), "frames": frames}

    def _with_source(self, frame: re.Match[str]) -> str:
        place, function, source = self._entry(frame[1], int(frame[2]), frame[3])
        return f"{place}, in {function}     {source}".rstrip()

    def first_place(self, frames: Iterable[tuple[FrameType, int]]) -> list[str] | None:
        for frame, line in frames:
            if self.is_users(frame):
                place, _, source = self._entry(frame.f_code.co_filename, line, "")
                return [place, source]
        return None

    def _entry(self, filename: str, line: int | None, function: str) -> list[str]:
        line = line or 1
        if filename in self._cells:
            name, lines = self._cells[filename]
            source = lines[line - 1] if line <= len(lines) else ""
        else:
            name = _LIBRARY_ROOT.sub("", filename.removeprefix(self._workdir))
            source = linecache.getline(filename, line)
        # Old IPython versions name a cell's top level after its line.
        function = "<module>" if function.startswith("<cell line") else function
        return [f"{name}, line {line}", function, source.strip()[:200]]


class _Brief(reprlib.Repr):
    """It reads no array, which may be waiting for another host, and so calls no `__repr__` that might."""

    def repr_instance(self, value: Any, level: int) -> str:
        if value is None or isinstance(value, numbers.Number | enum.Enum | os.PathLike):
            return repr(value)
        return arrays.brief(value) or f"<{type(value).__name__}>"


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def _message(error: BaseException) -> str:
    try:
        return str(error.msg if isinstance(error, SyntaxError) else error)
    except Exception:
        return "(its message cannot be shown)"


def _shortened(message: str) -> str:
    """A message that holds a whole array would push the frames off the screen."""
    lines = message.split("\n")
    if len(lines) > _MOST_MESSAGE_LINES:
        half = _MOST_MESSAGE_LINES // 2
        lines[half:-half] = [f"({len(lines) - _MOST_MESSAGE_LINES:,} more lines)"]
    return "\n".join(lines)[:_LONGEST_MESSAGE]


def _causes(error: BaseException) -> list[tuple[str, BaseException]]:
    if isinstance(error, BaseExceptionGroup):
        return [("It holds", member) for member in error.exceptions[:_MOST_CAUSES]]
    causes: list[tuple[str, BaseException]] = []
    for _ in range(_MOST_CAUSES):
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        if cause is None:
            break
        if not jax_errors.is_copy(cause):
            causes.append(("Caused by" if error.__cause__ else "While handling", cause))
        error = cause
    return causes
