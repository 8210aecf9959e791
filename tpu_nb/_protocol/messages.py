"""Every message on the wire. `wire.py` has the framing, and `facts.py` the records inside them.

    notebook, or view  ⇄  hub  ⇄  supervisor  ⇄  executor

The unions at the end say who sends what to whom. A job's worker is all of one release, but a notebook may be of
another. So between those two, messages and fields are only ever added, and each side skips what it does not know.
"""

from typing import Any, Literal, NotRequired, TypedDict, get_args

from tpu_nb._protocol import facts

# The first message on a connection, after the handshake, says who is calling.


class NotebookHello(TypedDict):
    type: Literal["hello"]
    role: Literal["notebook"]
    client: str  # the same after a cut
    received: int  # the last event that it has


class ObserverHello(TypedDict):
    """A view. It takes no notebook's place, and does not keep an idle job alive."""

    type: Literal["hello"]
    role: Literal["observer"]


class CancelHello(TypedDict):
    type: Literal["hello"]
    role: Literal["cancel"]
    delay: float
    grace: float  # for idle executors to exit by themselves
    trial: NotRequired[str]  # the key of the only one of a lane's that is meant


class HostHello(TypedDict):
    type: Literal["hello"]
    role: Literal["host"]
    host: int  # as everywhere between the hub and a supervisor, the number of its executor; see `members.py`
    address: NotRequired[str]  # its host's own
    port: NotRequired[int]  # at which it passes bulk data on


# Bulk data. A message that has `sizes` is followed by that many bytes, in its own payload and in `more` frames.


class Cell(facts.Work):
    """It starts when its last byte has come, and is answered by an `end` event."""

    type: Literal["cell"]
    id: str
    generation: NotRequired[int]  # the Python that it is meant for; a detached job has only one
    sizes: NotRequired[list[int]]


class Pulled(TypedDict, total=False):
    leads: bool  # it holds the values themselves, and not only this host's shards
    problem: str  # in place of the rest
    values: facts.Values
    arrays: list[facts.Array]
    moving: bool  # a cell ran meanwhile, and its hosts could not be paused together
    files: list[tuple[str, int]]  # in an outcome's part for them: the name and mode of each buffer
    changed: dict[str, int]  # in answer to `read`: files that are not as they were listed, each with its size now
    left_out: dict[str, str]  # globals that exist only on the hosts, each with a function that names it


class Value(Pulled):
    """One host's answer to `pull`. In answer to `recall` it holds a setup cell's `Work` instead."""

    type: Literal["value"]
    id: str
    part: NotRequired[int]  # the hub adds the host, or the setup cell's number
    sizes: NotRequired[list[int]]


class More(TypedDict):
    type: Literal["more"]
    id: str
    part: NotRequired[int]


# A notebook's requests. They do no harm if repeated, as they are after a cut. The link adds the `id`.


class _Request(TypedDict):
    id: NotRequired[str]


class Pull(_Request):
    """A later one of the same asker ends the answers to an earlier one."""

    type: Literal["pull"]
    names: list[str]
    each: bool
    limit: NotRequired[int]  # bytes; for a detached job the hub sets it
    advice: str  # for when it is past the limit
    leader: NotRequired[int]  # the host that gives the values, in place of JAX's process 0
    # The hub adds these.
    asker: NotRequired[str]
    held: NotRequired[bool]  # False if a cell runs and could not be paused; True if it goes on after the first frame


class Typed(_Request):
    """The user's answer to a `prompt`."""

    type: Literal["typed"]
    key: str
    text: str
    refused: bool  # nobody can type, and the text says why


class Debug(_Request):
    """A line for the debuggers of these hosts. With no hosts, it moves all that are stopped."""

    type: Literal["debug"]
    hosts: facts.Ranges
    line: str
    post_mortem: bool
    refused: NotRequired[bool]  # as in `Typed`
    question: NotRequired[int]


class ListFiles(_Request):
    type: Literal["list"]
    host: int
    path: str
    question: NotRequired[int]


class ReadFiles(_Request):
    """It is answered by a `value` with a buffer for each piece."""

    type: Literal["read"]
    host: int
    path: str  # as it was listed
    pieces: list[tuple[str, int, int, int]]  # name, time of the last change, offset and size


class WriteFile(TypedDict):
    """One piece of an upload, in the payload. A host takes only the one that it needs next."""

    type: Literal["write"]
    upload: str
    number: int
    name: str
    mode: NotRequired[int]  # in a file's last piece
    goes_on: NotRequired[bool]  # the hub has cut it, and the next frame has more of it


class EndTransfer(_Request):
    """Asks how far an upload has got, and removes its unfinished file if it is `over`."""

    type: Literal["transferred"]
    upload: str
    over: bool
    fetched: list[str]  # by a download
    question: NotRequired[int]


class Interrupt(_Request):
    type: Literal["interrupt"]
    reason: str
    wait: float  # for the hosts to stop, before the `StatusReply`


class Status(_Request):
    type: Literal["status"]


class Keep(_Request):
    """Saves variables on each host's disk or, without `write`, only checks that it could."""

    type: Literal["keep"]
    names: list[str]
    write: bool
    timeout: float
    question: NotRequired[int]


class Restart(_Request):
    type: Literal["restart"]
    generation: int  # the Python to end


class Recall(_Request):
    """Asks for the setup cells and the files that earlier notebooks sent."""

    type: Literal["recall"]


class Ack(TypedDict):
    type: Literal["ack"]
    shown: int  # the last event that has reached the screen
    waiting: bool  # a call waits for the job, so it is not idle


# A view's questions. Those with a `question` number go on to the hosts.


class AskJournal(TypedDict):
    type: Literal["journal"]


class AskStorage(TypedDict):
    type: Literal["storage"]


class AskState(TypedDict):
    type: Literal["state"]


class Follow(TypedDict):
    """After a `FollowReply`, these hosts' `Records` come for as long as the connection lasts."""

    type: Literal["follow"]
    hosts: facts.Ranges


class _Question(TypedDict):
    question: NotRequired[int]


class AskVitals(_Question):
    type: Literal["vitals"]


class AskLayout(_Question):
    type: Literal["layout"]
    name: str


class AskDocument(TypedDict):
    type: Literal["displays"]
    known: int  # the version that the asker has


class AskNames(_Question):
    type: Literal["names"]
    text: str


# The hub's answers.


class Welcome(TypedDict):
    type: Literal["welcome"]
    state: facts.HubState
    last_cell: str | None  # the last one of this client that came whole
    shown: int  # the last event that any notebook has acknowledged
    sent: int  # the last that any was sent
    events: int  # the last that there is


class Reply(TypedDict):
    type: Literal["reply"]
    id: NotRequired[str]
    failure: NotRequired[str]  # in place of the answer


class StatusReply(Reply, facts.Whereabouts):
    """To `status`, `interrupt` and `restart`."""


class KeepReply(Reply):
    answers: list[tuple[facts.Ranges, dict[str, str | None] | None]]  # each with a `problem`, or None for silence


class AnswersReply(Reply):
    """To `debug`, `list` and `transferred`."""

    answers: list[tuple[facts.Ranges, Any]]
    stopped: NotRequired[facts.Ranges]  # the hosts that are in the debugger now


class FollowReply(Reply):
    follows: bool  # a hub that cannot gives a reply without it


class RecallReply(Reply):
    files: dict[str, str]  # digests by path


class ViewReply(Reply, facts.Journal, total=False):
    state: facts.HubState
    hosts: list[tuple[int, Any, Any]]  # each with its answers to `usage` and `vitals`
    busy: facts.Ranges
    stuck: bool  # the busy hosts' cell has failed or was interrupted
    cell: facts.CellEnd  # the running cell or the last, as it stands now
    layout: Any
    names: list[str] | None
    stored: list[str]  # some of the names in the job's own folder of the storage
    displays: tuple[int, list[dict[str, Any]]]  # with their version


class StateChanged(TypedDict):
    type: Literal["state"]
    state: facts.HubState


class Replaced(TypedDict):
    """Another notebook has connected."""

    type: Literal["replaced"]


class Beat(TypedDict):
    type: Literal["beat"]


# Events. The hub numbers them, and keeps each until a notebook has acknowledged it.


class _Event(TypedDict):
    id: str | None  # of the cell; None between cells
    n: NotRequired[int]


class OutputEvent(_Event):
    type: Literal["output"]
    items: list[tuple[facts.Ranges, str, int]]  # whose each part of the text is, its stream and its length
    text: NotRequired[str]  # if it does not fit in the payload
    generation: NotRequired[int]  # of the Python that printed it, if that was between cells


class StallEvent(_Event, facts.Whereabouts):
    type: Literal["stall"]
    after: float


class NoticeEvent(_Event):
    type: Literal["notice"]
    text: str


class PromptEvent(_Event):
    type: Literal["prompt"]
    key: str
    text: str
    secret: bool


class BreakEvent(_Event):
    type: Literal["break"]
    hosts: facts.Ranges


class CommEvent(_Event):
    type: Literal["comm"]
    message: "Comm"


class EndEvent(_Event, facts.CellEnd):
    type: Literal["end"]


# The hub's orders to a supervisor.


class TrialStart(TypedDict):
    key: str
    folder: str  # its own in the storage


class Start(TypedDict):
    type: Literal["start"]
    port: int  # of the framework's coordinator on host 0
    addresses: NotRequired[list[str]]  # of all hosts, where each has several executors
    trial: NotRequired[TrialStart]


class Stop(TypedDict):
    type: Literal["stop"]
    grace: float
    last: bool  # no `start` will follow


class Exit(TypedDict):
    type: Literal["exit"]
    code: int


class PeerLost(TypedDict):
    type: Literal["peer_lost"]
    still_there: bool  # it has only been told to go, so all hosts can still checkpoint together


class WriteLog(TypedDict):
    type: Literal["log"]
    lines: list[str]
    failure: bool


class AskUsage(_Question):
    type: Literal["usage"]


class FeedLog(TypedDict):
    type: Literal["follow"]
    on: bool


# For passing bulk data from host to host; see `tree.py`.


class LinkTo(TypedDict):
    """Where its parent listens."""

    type: Literal["link"]
    address: str
    port: int


class Linked(TypedDict):
    type: Literal["linked"]
    is_linked: bool


class UseTree(TypedDict):
    type: Literal["use_tree"]


class Piece(TypedDict):
    """From the hub to host 0, and from each parent to its children."""

    type: Literal["piece"]
    order: NotRequired[dict[str, Any]]  # a `Cell`, `More` or `WriteFile`, whose payload this frame has


class CutOff(TypedDict):
    """Its link has broken while it was waiting for data."""

    type: Literal["cut_off"]


class DropTree(TypedDict):
    type: Literal["drop_tree"]


# The hub's orders to an executor.


class Peers(TypedDict):
    type: Literal["peers"]
    processes: list[int]


class AskArrays(_Question):
    """Whether these variables hold any."""

    type: Literal["arrays"]
    names: list[str]


class AskWhere(_Question):
    type: Literal["where"]


class HaltOrder(TypedDict):
    """An interrupt is one `halt`, any number of `step`, and one `raise`. A `hold` ends in `resume` instead."""

    type: Literal["halt", "hold", "step", "raise", "resume"]
    laps: NotRequired[int]
    loop: NotRequired[str]  # the only one whose top counts


class Decided(TypedDict):
    """The first `Proposed` of that number, from any host."""

    type: Literal["decided"]
    value: float


# Between a supervisor and its executor.


class Begin(TypedDict):
    type: Literal["begin"]
    joins: bool
    has_siblings: bool  # other executors share its working folder
    folder: str  # where cells start
    declared: list[str] | None  # on the local cluster, what a real one would have installed


class Quit(TypedDict):
    type: Literal["quit"]


class Display(TypedDict):
    type: Literal["display"]
    display: dict[str, Any]  # as Jupyter has it


class Displayed(TypedDict):
    type: Literal["displayed"]


# From a host to the hub.


class Note(TypedDict):
    type: Literal["note"]
    text: str


class Installed(TypedDict):
    type: Literal["installed"]


class Ready(TypedDict):
    type: Literal["ready"]
    process: int
    python: list[int]


class Joined(TypedDict):
    """Its code has joined JAX, after the start."""

    type: Literal["joined"]
    process: int


class Left(TypedDict):
    """A command's code has ended, and its process waits for the other hosts'."""

    type: Literal["left"]


class Asking(TypedDict):
    """Its code has called `input` or `getpass`. Hosts that ask the same have the same key."""

    type: Literal["asking"]
    key: str
    text: str
    secret: bool


class AtBreak(TypedDict):
    type: Literal["at_break"]


class Comm(TypedDict):
    """A widget's message for the front end."""

    type: Literal["comm"]
    comm: str
    kind: Literal["open", "message", "close"]
    data: dict[str, Any]
    buffers: list[str]  # in Base64


class Proposed(TypedDict):
    type: Literal["proposed"]
    number: int  # within the cell
    value: float


class Failed(TypedDict):
    """It cannot start."""

    type: Literal["failed"]
    text: str


class Died(TypedDict):
    """Its executor did."""

    type: Literal["died"]
    how: str
    tail: list[str]


class Stopped(TypedDict):
    type: Literal["stopped"]
    gone: bool  # whether all the executor's processes are
    log: list[tuple[float, str, str]]
    unfetched: NotRequired[list[str]]


class Terminating(TypedDict):
    type: Literal["terminating"]


class Crashed(TypedDict):
    """Its supervisor, or the hub, met an error that it did not expect."""

    type: Literal["crashed"]
    how: str


class Output(TypedDict):
    type: Literal["output"]
    stream: str  # "stdout", "stderr", "result" or "display"
    text: NotRequired[str]  # if it does not fit in the payload


class Records(TypedDict):
    """The end of its log, which has `count` records. The payload has those from number `first` on."""

    type: Literal["records"]
    attempt: int
    first: int
    count: int
    host: NotRequired[int]  # which the hub adds


class Notice(TypedDict):
    """Our own words for the user, which the hub passes on once however many hosts say them."""

    type: Literal["notice"]
    text: str


class Raised(TypedDict):
    type: Literal["raised"]
    error: facts.Error
    details: facts.ErrorDetails


class Done(TypedDict):
    """The cell's code and its device work have ended."""

    type: Literal["done"]
    broken: bool
    installs: list[str]
    altered: list[str]


class Paused(TypedDict):
    type: Literal["paused"]
    lapped: bool  # it has completed an iteration since the last `step`
    place: NotRequired[facts.Place | None]
    loops: NotRequired[list[str]]  # those that it is in, the outermost first
    at_top: NotRequired[bool]  # of the innermost
    in_generator: NotRequired[bool]  # which an interrupt would close. Its loops do not count
    counters: NotRequired[dict[str, int]]  # what those loops count with, the innermost's first


Report = tuple[float, dict[str, Any]]  # the time and the keywords of a `host.report`: numbers, and the text of `run`


class Reported(TypedDict):
    type: Literal["reports"]
    reports: list[Report]


class Answer(TypedDict):
    type: Literal["answer"]
    question: int
    answer: Any


# Between an executor and the Pythons of its command, which also send `joined`, `raised`, `left` and `answer`.


class WitnessHello(TypedDict):
    type: Literal["hello"]
    pid: int
    joined: bool


# Between a RayJob's host pods and its head pod. A host also ends with `exit`.


class RayHello(TypedDict):
    type: Literal["hello"]
    host: int
    address: str


class RayStart(TypedDict):
    type: Literal["start"]
    attempt: int
    hub: str


class RayStop(TypedDict):
    type: Literal["stop"]


Hello = NotebookHello | ObserverHello | CancelHello | HostHello
Request = Pull | Interrupt | Status | Keep | Restart | Recall | Typed | Debug | ListFiles | ReadFiles | EndTransfer
Event = OutputEvent | StallEvent | NoticeEvent | PromptEvent | BreakEvent | CommEvent | EndEvent
ExecutorQuestion = AskWhere | AskVitals | AskLayout | AskNames | AskArrays | Keep | Debug
SupervisorQuestion = AskUsage | ListFiles | EndTransfer
Lifecycle = Note | Installed | Ready | Failed | Died | Stopped

NotebookToHub = Request | Cell | More | WriteFile | Ack
HubToNotebook = Event | Reply | Value | More | StateChanged | Replaced | Beat  # after one `Welcome`
ViewToHub = AskState | AskJournal | AskStorage | AskVitals | AskLayout | AskNames | AskDocument
HubToExecutor = Cell | More | Pull | Peers | HaltOrder | Decided | Typed | ExecutorQuestion
Orders = Start | Stop | Exit | PeerLost | WriteLog | FeedLog | ReadFiles | WriteFile
HubToSupervisor = Orders | SupervisorQuestion | Beat | HubToExecutor
HubToHost = HubToSupervisor | LinkTo | UseTree | Piece | DropTree
ToExecutor = HubToExecutor | Begin | Quit | Displayed
OfTheCell = Raised | Done | Paused | Left | Proposed | Asking | AtBreak
ExecutorToHub = Ready | Joined | Failed | Notice | Comm | OfTheCell | Value | More | Answer
FromExecutor = ExecutorToHub | Display
HostToHub = ExecutorToHub | Lifecycle | Terminating | Crashed | Output | Reported | Records | Linked | CutOff | Beat
FromWitness = WitnessHello | Joined | Raised | Left | Answer


def types_of(union: Any) -> frozenset[str]:
    return frozenset(name for message in get_args(union) for name in get_args(message.__annotations__["type"]))
