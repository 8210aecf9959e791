"""What the worker needs of a framework. Each is a folder here, which `framework=` names, with three modules:

startup   a `Startup`, for the supervisor, which has only the standard library
joining   `install()`, which every Python on a host calls as it starts, and so imports next to nothing
runtime   `Runtime`, a `Framework`, for the executor
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from tpu_nb._protocol.environ import FRAMEWORK_VARIABLE

if TYPE_CHECKING:
    from tpu_nb._protocol import facts, wire
    from tpu_nb._protocol.contract import WorkerConfig
    from tpu_nb._worker.frameworks.keeping import Kept
    from tpu_nb._worker.frameworks.pulling import ShardPacker


class Unfit(Exception):
    """The framework cannot run on this host. The message has the cure."""


class Seat(NamedTuple):
    """Where one executor sits in its job."""

    host: int
    local_rank: int
    coordinator: str  # HOST:PORT, which is free on host 0
    addresses: list[str]  # each host's own; empty until all are known


class Startup(Protocol):
    TITLE: str
    SIGTERM_GOES_TO_ALL: bool  # of an executor's processes; otherwise to it alone, which passes it on to a command

    def requirements(self, config: WorkerConfig, chosen: set[str], present: Callable[[str], str | None]) -> list[str]:
        """What to install, given the names in the user's `pip=`, and the versions that the host has."""

    def variables(self, config: WorkerConfig, seat: Seat) -> dict[str, str]:
        """Defaults, which the user's `env=` overrides."""

    def overrides(self, config: WorkerConfig, seat: Seat) -> dict[str, str]:
        """Variables that win over the host's own."""

    def preloads(self, config: WorkerConfig) -> list[str]:
        """The modules that may be imported before an executor is forked."""


class Arrays(Protocol):
    """The framework's arrays, as the side thread sees them. Nothing here runs a collective."""

    def is_array(self, value: Any) -> bool: ...

    def local_bytes(self, array: Any) -> int | None:
        """On this executor's devices. None if it has no data."""

    def is_ready(self, array: Any) -> bool: ...

    def is_spread(self, value: Any) -> bool:
        """Whether it is an array of which this executor has only a part."""

    def local_part(self, array: Any, name: str, notes: dict[str, None]) -> Any:
        """For the debugger. `notes` gets a line that says which part it is."""

    def map_spread(self, function: Callable[[Any, str], Any], tree: Any, name: str) -> Any:
        """Lists, tuples and dicts, with the function's value for each spread array and its path."""

    def brief(self, array: Any) -> str: ...

    def packer(self, values: Mapping[str, Any], each: bool) -> ShardPacker: ...

    def kept(self, file: Path, namespace: dict[str, Any], notice: Callable[[str], None]) -> Kept: ...

    def layout(self, name: str, namespace: Mapping[str, Any]) -> wire.Header:
        """Where an array or a mesh lies. A row is a process, an index, a position and a shard."""


class Framework(Protocol):
    arrays: Arrays
    broken: bool  # a collective has failed, and later ones would too
    after_join: list[Callable[[], object]]
    how_to_join: str  # for a command that never did

    def join(self) -> int:
        """Returns this executor's entry in the hub's `processes`."""

    def join_on_import(self) -> None: ...

    def process_index(self) -> int | None:
        """None until it has joined, and opened its devices."""

    def adapt(self, shell: Any) -> None:
        """So that showing an array runs no collective."""

    def settle(self, elapsed: float) -> Exception | None:
        """Waits for all the work that a cell has queued, and returns the error of any that failed unseen."""

    def passes_within(self, timeout: float | None) -> bool:
        """Whether the work that is queued now ends in that time. For other threads."""

    def pending_work(self) -> contextlib.AbstractContextManager[facts.Look]:
        """Fills in its result at the end, if some work has been pending all the while."""

    def note_failure(self, error: BaseException) -> None: ...

    def devices(self) -> list[wire.Header]:
        """Their memory and use, for health."""

    def traced(self, namespace: dict[str, Any], scratch: Path) -> contextlib.AbstractContextManager[None]:
        """Leaves the trace's files, by their endings, in a variable for the notebook to pull."""

    def forget_compiled(self) -> None:
        """After an edit, a compiled function would go on running what it traced."""

    def mesh(self, ici: Mapping[str, int] | None, dcn: Mapping[str, int] | None, num_slices: int) -> Any: ...

    def should_stop(self, step: int) -> bool: ...

    def number(self, value: Any) -> float:
        """For `host.report`."""


def startup(name: str) -> Startup:
    return cast(Startup, importlib.import_module(f"{__package__}.{name}.startup"))


@functools.cache
def current() -> Framework:
    """This job's."""
    runtime = importlib.import_module(f"{__package__}.{os.environ.get(FRAMEWORK_VARIABLE, 'jax')}.runtime")
    return cast(Framework, runtime.Runtime())
