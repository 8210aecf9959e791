"""The records that travel inside messages, and that a job leaves behind."""

from typing import Any, Literal, NotRequired, TypedDict

Ranges = list[list[int]]  # host numbers as [first, last] pairs
Place = list[str]  # such as "Cell 3, line 2", and the text of that line
SentFile = tuple[str, int, str]  # its path from the working folder, its mode and its digest


class Values(TypedDict):
    """Describes pickled variables. The pickle, and then its large buffers, follow as bulk data."""

    names: list[str]
    python: list[int]  # the sender's major and minor version
    with_code: list[str]  # those that hold bytecode, which only that version can run


# A JAX array in a pulled value. `path` is how the user would write it, `key` the implementation if it holds PRNG keys,
# `global` whether it spans hosts, and `shards` the bounds of each shard that this host sends.
_Array = TypedDict(
    "_Array", {"path": str, "shape": list[int], "dtype": str, "key": str | None, "global": bool, "shards": list[Any]}
)


class Array(_Array):
    checksums: NotRequired[dict[str, int]]  # by their bounds, of this host's shards of an array that has replicas
    tensor: NotRequired[Literal["plain", "parameter", "frozen"]]  # it is PyTorch's
    among: NotRequired[Ranges]  # the ranks of a DTensor's mesh
    reduce: NotRequired[str]  # such as "sum", over the first axis, which holds the terms of a partial DTensor


class RayNode(TypedDict):
    pod_type: str
    topology: str
    chips: int
    import_from: list[str]


class Work(TypedDict, total=False):
    """What a cell asks of each host, which does it in this order."""

    label: str  # what tracebacks call it
    deleted: list[str]
    files: list[SentFile]  # their contents are the first buffers
    import_from: list[str]  # the folders to put on sys.path
    uploaded: bool  # files have come another way, and may be modules
    driver: bool  # only host 0 goes on from here
    ray: RayNode  # become a node of the job's Ray cluster
    hosts: Ranges  # only these go on from here
    join: bool | Literal["on import"]  # the framework
    restore: bool  # bring back the variables that `keep` saved
    values: Values
    argv: list[str]
    should_join: bool  # the command is meant to join JAX by itself
    script: str
    args: list[str]  # the script's
    code: str
    profile: bool
    verbose: bool  # an error lists the variables on its lines
    widget: dict[str, Any]  # a front end's message, with its `comm`, `data` and `buffers`
    # The rest is for the hub.
    setup: str  # record it under this name
    outputs: list[str]  # the variables that the notebook means to pull afterwards
    stall_after: float
    timeout: float
    document: "Document"  # of the detached job that this begins
    keep_files: list[str]  # patterns, of what host 0 leaves at its end
    inputs: dict[str, str]  # its inputs, as views show them
    for_trial: bool  # a lane's hub adds the `values` of the trial


class Document(TypedDict):
    """A detached job as a notebook. A cell that runs has the id of its `step`, and gets its `outputs` from the hub."""

    cells: list[dict[str, Any]]
    metadata: dict[str, Any]


class ErrorDetails(TypedDict, total=False):
    """What may differ between hosts that raised the same error."""

    largest: list[tuple[str, int]]  # variables, and their bytes on the devices
    tail: list[str]  # the last lines of output
    variables: list[str]  # on its lines, each as "name = value"
    killed: str  # how a signal ended the command


class Error(ErrorDetails):
    type: str
    message: str
    frames: list[list[str]]  # place, function and source, innermost last
    causes: NotRequired[list["Error"]]  # nearest first
    relation: NotRequired[str]  # of a cause, such as "While handling"
    undefined: NotRequired[str | None]  # the name in a NameError


class Restarted(TypedDict):
    kind: Literal["restart"]


class PythonDied(TypedDict):
    kind: Literal["executor"]
    host: int
    how: str
    tail: list[str]
    others: NotRequired[list["PythonDied"]]  # at the same moment


class PodLost(TypedDict):
    kind: Literal["pod"]
    host: int  # never a rank
    how: str
    certain: bool  # otherwise the cluster may know the cause better


Loss = Restarted | PythonDied | PodLost  # how the variables went


class Position(TypedDict):
    place: Place | None
    waiting: bool  # for device work
    spans: NotRequired[Ranges]  # the hosts that share this work, if that is known; none if it is this host's own
    blocked: NotRequired[bool]  # the work spans them, is the next in its queue, and shows no sign of moving
    thread_error: NotRequired[str]  # that has ended one of its other threads during the cell
    frozen: NotRequired[bool]  # as by SIGSTOP
    asking: NotRequired[Literal["input", "debugger"]]  # it waits for the user


class Look(TypedDict, total=False):
    """A host's own word on where it is. The hub makes a `Position` of it."""

    place: Place | None
    waiting: bool
    processes: Ranges  # as `spans`, by JAX's numbers
    blocked_for: float  # seconds, as far as it has been looked at
    frozen: bool
    keepable: list[str]
    pending: list[str]
    thread_error: str
    devices: list[Any]


Positions = list[tuple[Ranges, Position | None]]  # None for hosts that did not answer


class Whereabouts(TypedDict, total=False):
    """The hosts that are still in a cell."""

    label: str
    places: Positions
    finished: Ranges  # those whose code has ended
    only: Ranges  # those that were to run it, if not all
    halting: bool  # they were interrupted, and can still stop in step
    keepable: list[str]  # the largest variables that a restart could keep
    pending: list[str]  # the largest that it could not
    broken: bool  # a collective failed, and later ones would too


class CellEnd(Whereabouts, total=False):
    """With none of these, and no `places`, the cell succeeded."""

    refused: Literal["busy", "stale"]  # hosts are stuck, or it was meant for another generation
    errors: list[tuple[Ranges, Error]]  # the first cause first
    stopped: str  # "interrupt" or "timeout"
    hung: bool  # it ran on some hosts only, which wait for the others
    uneven: str  # where each host stopped, if they did not stop alike
    lost: Loss
    installs: list[str]  # lines that repeat what it installed
    outputs: list[str]  # as in its `Work`
    altered: list[str]  # sent files that it changed or deleted


class Ending(TypedDict, total=False):
    """How a job ended."""

    reason: Literal["succeeded", "failed", "cancelled", "idle", "orphaned", "time_limit"]
    after: float  # the timeout that ran out
    end: CellEnd  # of the cell that failed, or that was cut short
    note: str  # why it failed, if no cell did
    stall: str  # where its hosts stood, if they had long been silent when its time ran out


Phase = Literal["starting", "ready", "failed", "lost", "ending"]  # "failed": to start. "lost": a pod is gone.


class HubState(TypedDict):
    incarnation: str  # of the hub; new pods have a new one
    attempt: int
    generation: int  # counts the fresh Pythons on these pods
    phase: Phase
    note: str  # what a start waits for, or why it failed
    loss: Loss | None  # what ended the generation before
    processes: list[int]  # each host's JAX process index; `members.py` has how PyTorch's ranks appear
    framework: NotRequired[str]
    python: list[int]
    used: bool  # whether this generation has had a cell
    running: str | None  # the cell whose end has not been announced
    outcome: Ending | None
    folder: NotRequired[str]  # where cells start, below the top of what can be sent
    pip: int  # a checksum of `pip=`
    joined: NotRequired[bool]  # until then `processes` are the hosts' own numbers
    interactive: NotRequired[bool]  # the worker has `hosts`, paths, prompts, widgets, files and pulls for observers
    attended: NotRequired[bool]  # a notebook is connected, and answers
    stall: NotRequired[str]  # where a detached job's hosts stand, while they print nothing
    trial: NotRequired[str]  # the key of the one that has a lane's hosts now


class Series(TypedDict):
    points: list[list[Any]]  # time, step and value
    stride: int  # one in so many is kept
    seen: int
    bounds: NotRequired[list[float]]  # the lowest and the highest of all that were finite, if any was


class Curves(TypedDict, total=False):
    """What `host.report` was given, by name."""

    reports: dict[str, Series]
    runs: dict[str, dict[str, Series]]  # by the label of their run


Activity = Literal["starting", "installing", "restarting", "working", "idle"]


class Journal(Curves, total=False):
    """What has happened to a job, over all its attempts."""

    phases: list[list[Any]]  # time, name, attempt and cause
    ran: float  # seconds
    spent: dict[Activity, float]  # the seconds for which it has had its hosts
    doing: Activity
    until: float  # when this was written
    inputs: dict[str, str]  # as views show them


class Outcome(Ending, total=False):
    """The first frame of a ledger. A job's outputs follow it, as the frames of a pull."""

    type: Literal["outcome"]
    format: int
    attempt: int
    processes: list[int]
    journal: Journal
    log: list[list[Any]]  # its last lines: host, time, stream and text
    parts: int  # how many hosts' outputs follow
    notices: list[str]  # those of a job that had no notebook to show them
    unfetched: list[str]  # files that its code wrote, and that nobody downloaded
    extras: int  # how many parts follow that are no host's: its document, and the files that it kept
    extras_left_out: bool
    outputs_left_out: bool
    stored: list[str]  # some of the names in a live job's own folder of the storage
    trials: dict[str, Any]  # a lane's, each a `sweeps.Summary` under its key
