"""The arguments of a detached job, checked and made into its task; and what its user should hear before it runs."""

from __future__ import annotations

import contextlib
import numbers
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from tpu_nb._api.options import patterns
from tpu_nb._backends.base import Backend, find_again
from tpu_nb._model.records import JobInfo
from tpu_nb._monitor.watch import Watch
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._session.step import check_names
from tpu_nb._session.task import Program, is_notebook
from tpu_nb._worker.units import listed
from tpu_nb.errors import TpuError

Word = str | float | os.PathLike[str]
Code = str | os.PathLike[str] | Sequence[Word]


class SubmitOptions(TypedDict, total=False):
    inputs: Mapping[str, Any] | None
    retries: int
    files: Sequence[str]
    args: Sequence[Word]


def checked_inputs(inputs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if inputs and not isinstance(inputs, Mapping):
        raise TpuError(f'inputs must be a dict, such as {{"rate": 0.1}}, not {a_or_an(type(inputs).__name__)}.')
    return inputs or {}


def checked_retries(retries: object) -> int:
    if isinstance(retries, bool) or not isinstance(retries, int) or not 0 <= retries <= 10_000:
        raise TpuError(f"retries must be a whole number from 0 to 10,000, not {retries!r}.")
    return retries


def program_of(code: Code, outputs: Iterable[str], options: SubmitOptions) -> Program:
    kept = patterns("files", options.get("files"))
    for pattern in (it for it in kept if os.path.isabs(it) or ".." in Path(it).parts):
        raise TpuError(
            f"files={pattern!r} lies outside the working folder. Have the code write it inside, or to storage."
        )
    inputs, args, what = checked_inputs(options.get("inputs")), checked_words("args", options.get("args") or ()), code
    if isinstance(code, list | tuple):
        if not (words := checked_words("A command", code)):
            raise TpuError('A command must be a list of strings, such as ["python", "-m", "train", "steps=100"].')
        what, args = (Path(words[0]), words[1:] + args) if _is_a_script(words[0]) else (words + args, [])
    if args and (is_notebook(what) or not isinstance(what, os.PathLike)):
        is_a_name = isinstance(what, str) and what.strip().endswith(".py")
        cure = f"To run that file, give Path({what!r})" if is_a_name else "Give this code its values with inputs="
        raise TpuError(f"args are for a script or a command. {cure}.")
    return Program(what, args, inputs, check_names(outputs), kept)


def resume_advice(backend: Backend, live: JobInfo | None, job: JobInfo, sources: Iterable[str]) -> str:
    """Empty unless the live job has stored something that this job would not find."""
    if not live or not live.storage or live.storage == job.storage or any("storage_of" in it for it in sources):
        return ""
    with contextlib.suppress(TpuError), contextlib.closing(Watch(backend, lambda: None)) as watch:
        if (now := find_again(backend, live)) and (names := watch.stored(now)):
            return (
                f"Live job {live.name!r} has written {listed(names)} to its host.storage, and this job has a folder of "
                f"its own. To resume from there, have the code read host.storage_of({live.name!r})."
            )
    return ""


def _is_a_script(word: str) -> bool:
    """One that can be run as a program, by its path, stays a command."""
    if not word.lower().endswith((".py", ".ipynb")) or not os.path.isfile(path := os.path.expanduser(word)):
        return False
    with open(path, "rb") as file:
        return not ("/" in word and os.access(path, os.X_OK) and file.read(2) == b"#!")


def checked_words(what: str, given: Any) -> list[str]:
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            raise TpuError(f"{what} must be a list with a word in each place: {shlex.split(given)}")
    words = list(given) if isinstance(given, list | tuple) else [None]
    if not all(isinstance(it, str | os.PathLike | numbers.Number) and "\0" not in str(it) for it in words):
        raise TpuError(f'{what} must be a list of strings, numbers and paths, such as ["--rate", 0.1].')
    return [os.fsdecode(it) if isinstance(it, os.PathLike) else str(it) for it in words]
