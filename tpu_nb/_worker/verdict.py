"""The one account of a job: what is wrong, which hosts caused it, and which wait for them. Pure.

Errors, health, the job view, the history and First error all show it. It lies here because the hub needs it too, to end
a hang with no notebook there.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tpu_nb._protocol import facts, wire
from tpu_nb._protocol.contract import has_failed
from tpu_nb._protocol.members import hosts_of, members_of, only_indices, only_ranks, ranks_per_host
from tpu_nb._protocol.tracebacks import headline
from tpu_nb._protocol.wording import hosts_are, hosts_phrase, sentence
from tpu_nb._worker.frameworks.signs import blames_a_peer
from tpu_nb._worker.units import duration_text

MOST_GROUPS = 4
_LONGEST_HEADLINE = 400


class Kind(enum.Enum):
    """The worst first."""

    LOST = enum.auto()
    RAISED = enum.auto()
    FAILED = enum.auto()  # with no host to blame
    SILENT = enum.auto()
    HUNG = enum.auto()  # hosts wait for one that will never come
    WAITING = enum.auto()  # for hosts that still run
    UNSURE = enum.auto()
    FINE = enum.auto()


@dataclass(frozen=True)
class Evidence:
    """What the hosts and the cluster have reported.

    Attributes:
        processes: Each host's JAX process index, if known. If they are PyTorch's ranks, `cell` counts ranks.
        cell: The running cell or the last, as the hub has it.
        taken: The hosts that the cluster has lost, each with how.
        silent: Those that should answer, and do not, counted as in `cell`.
        ending: How the job ended, if it has.
    """

    processes: Sequence[int] = ()
    cell: facts.CellEnd = field(default_factory=facts.CellEnd)
    taken: Mapping[int, str] = field(default_factory=dict)
    silent: Collection[int] = ()
    ending: facts.Ending = field(default_factory=facts.Ending)


@dataclass(frozen=True)
class Verdict:
    """
    Attributes:
        headline: The first cause, on one line. It may be empty if all is fine.
        culprits: The hosts that caused it, each with what it did.
        waiting: The hosts that are held up by them.
        logged: The line with which a culprit's log, or else host 0's, tells of it.
        errors: Those that are no mere consequence, the first first. Only these count PyTorch's ranks.
        tail: The last output of the first Python that died.
    """

    kind: Kind = Kind.FINE
    headline: str = ""
    culprits: Mapping[int, str] = field(default_factory=dict)
    waiting: tuple[int, ...] = ()
    logged: str = ""
    errors: Sequence[tuple[list[int], facts.Error]] = ()
    tail: Sequence[str] = ()


def judge(evidence: Evidence) -> Verdict:
    ending = evidence.ending
    if "end" in ending:
        evidence = dataclasses.replace(evidence, cell=ending["end"])
    verdict = _lost(evidence) or _raised(evidence) or _silent(evidence) or _who_waits(evidence)
    if (per_host := ranks_per_host(evidence.processes)) > 1:
        culprits = {rank // per_host: what for rank, what in reversed(list(verdict.culprits.items()))}
        verdict = dataclasses.replace(
            verdict, culprits=culprits, waiting=tuple(hosts_of(verdict.waiting, evidence.processes))
        )
    if why := _why_it_ended(ending):
        kind = Kind.FAILED if has_failed(ending) else Kind.FINE
        return dataclasses.replace(verdict, kind=kind, headline=f"{why} {verdict.headline}".strip(), logged=why)
    return verdict


def hosts_in(places: facts.Positions) -> list[int]:
    return [host for ranges, _ in places for host in wire.from_ranges(ranges)]


def standing(
    cell: facts.Whereabouts, processes: Sequence[int], raised: Collection[int] = (), leave_out: Collection[int] = ()
) -> list[str]:
    """Where the hosts are that are still in the cell, but for those that `raised`."""
    lines, known = [], {*raised, *leave_out}
    places = [(rest, it) for ranges, it in cell.get("places", ()) if (rest := {*wire.from_ranges(ranges)} - known)]
    for hosts, position in places[: 2 * MOST_GROUPS]:
        who = hosts_are(hosts, processes)
        if position is None:
            lines.append(f"{who} too busy to say where, in a call that holds Python's lock.")
        elif place := position["place"]:
            lines += [f"{who} {doing(position, raised)} at {place[0]}.", *([f"    {place[1]}"] if place[1] else [])]
        else:
            lines.append(f"{who} {doing(position, raised)}{' that the cell queued' if position['waiting'] else ''}.")
        if position and "thread_error" in position:
            lines.append(f"    {thread_words(position)}")
    if len(places) > 2 * MOST_GROUPS:
        lines.append(f"Other hosts are in {len(places) - 2 * MOST_GROUPS} more places.")
    return lines


def thread_words(position: facts.Position) -> str:
    return f"Another of its threads has died of {position['thread_error']}"


def account(cell: facts.CellEnd, processes: Sequence[int]) -> list[str]:
    """For a cell that goes on: who waits for whom, and where each host stands."""
    lines = [*filter(None, [judge(Evidence(processes, cell)).headline]), *standing(cell, processes)]
    if finished := wire.from_ranges(cell.get("finished", [])):
        lines.append(f"{sentence(hosts_phrase(finished, processes))} already finished.")
    return lines


def doing(position: facts.Position, raised: Collection[int] = ()) -> str:
    if position.get("frozen"):
        return "frozen, as by SIGSTOP"
    if asking := position.get("asking"):
        return "waiting for your input" if asking == "input" else "stopped in the debugger"
    if not _waits(position):
        return "running device work alone" if position["waiting"] else "still running"
    if raised and not set(raised).isdisjoint(wire.from_ranges(position.get("spans", []))):
        return f"waiting for {'it' if len(raised) == 1 else 'them'} in a collective"
    return "waiting for a collective or other device work"


def lost_lines(causes: Mapping[int, str], processes: Sequence[int] = ()) -> list[str]:
    return [
        f"{hosts_are(hosts, only_indices(processes), 'was', 'were')} lost: {how.rstrip('.')}."
        for how, hosts in _by_cause(causes)
    ]


def _lost(evidence: Evidence) -> Verdict | None:
    loss, processes, causes = evidence.cell.get("lost"), evidence.processes, evidence.taken
    errors = [it for it in _errors(evidence.cell) if not _is_consequence(it[1])]
    if loss and loss["kind"] == "executor":
        deaths = [loss, *loss.get("others", ())]
        deaths = [it for it in deaths if not blames_a_peer(it["tail"])] or deaths
        # JAX aborts the others when its coordinator dies, and their words on that may be lost.
        deaths = [it for it in deaths if it is deaths[0] or "SIGABRT" not in it["how"]]
        causes = {it["host"]: it["how"] for it in deaths}
        words = " ".join(f"Python on {hosts_phrase(hosts, processes)} {how}." for how, hosts in _by_cause(causes))
        culprits = {host: f"Python {how}" for host, how in causes.items()}
        logged = f"Python {deaths[0]['how']}."
        return Verdict(Kind.LOST, words, culprits, logged=logged, errors=errors, tail=deaths[0]["tail"])
    if loss and loss["kind"] == "pod" and (loss["certain"] or not causes):
        causes = {loss["host"]: loss["how"]}
    # A job whose code has failed ends host 0 with an error, which the cluster takes for a crash.
    if not causes or "reason" in evidence.ending:
        return None
    culprits = {members_of([host], processes)[0]: how for host, how in causes.items()}
    return Verdict(Kind.LOST, " ".join(lost_lines(causes, processes)), culprits, errors=errors)


def _raised(evidence: Evidence) -> Verdict | None:
    if not (every := _errors(evidence.cell)):
        return None
    errors = [it for it in every if not _is_consequence(it[1])] or every
    culprits = {host: _one_line(what_it_did(error)) for hosts, error in errors for host in hosts}
    others = {*hosts_in(evidence.cell.get("places", [])), *(host for hosts, _ in every for host in hosts)}
    hosts, first = errors[0]
    words = _one_line(sentence(accusation(hosts, first, evidence.processes)))
    logged = headline(first).partition("\n")[0]
    return Verdict(Kind.RAISED, words, culprits, tuple(sorted(others - culprits.keys())), logged, errors)


def what_it_did(error: facts.Error) -> str:
    return error.get("killed") or f"raised {headline(error)}"


def accusation(hosts: Iterable[int], error: facts.Error, processes: Sequence[int]) -> str:
    return f"{'the command on ' if 'killed' in error else ''}{hosts_phrase(hosts, processes)} {what_it_did(error)}"


def _silent(evidence: Evidence) -> Verdict | None:
    positions = _positions(evidence.cell)
    frozen = [host for host, it in positions.items() if it and it.get("frozen")]
    causes = dict.fromkeys(evidence.silent, "it does not answer") | dict.fromkeys(frozen, "its Python is frozen")
    if not causes:
        return None
    waiting = tuple(host for host, it in positions.items() if _waits(it) and host not in causes)
    words = f"{hosts_are(causes, evidence.processes)} silent."
    if waiting:
        words += f" {hosts_are(waiting, evidence.processes)} waiting for device work."
    return Verdict(Kind.SILENT, words, causes, waiting)


def _who_waits(evidence: Evidence) -> Verdict:
    """A host that waits for its devices is never blamed, since it may be in a collective."""
    processes, positions = evidence.processes, _positions(evidence.cell)
    finished = wire.from_ranges(evidence.cell.get("finished", []))
    waiters = {host: it for host, it in positions.items() if it and _waits(it)}
    if not waiters:
        finished = [it for it in finished if "only" not in evidence.cell or _reaches(evidence.cell["only"], [it])]
        if not finished or not positions:
            return Verdict()
        words = f"{hosts_are(finished, processes, 'has finished, and is', 'have finished, and are')} waiting for"
        late = dict.fromkeys(positions, "")
        return Verdict(Kind.WAITING, f"{words} {hosts_phrase(late, processes)}.", late, tuple(finished))

    running = [host for host, it in positions.items() if it and host not in waiters]
    unheard = [host for host, it in positions.items() if not it]
    blocked = [host for host, it in waiters.items() if it.get("blocked")]
    spans = {tuple(map(tuple, waiters[host]["spans"])) for host in blocked}
    needed = {host for ranges in spans for first, last in ranges for host in range(first, last + 1)}
    # A collective may span only some of the hosts, so one that has finished need not be missing from it.
    for kind, candidates in ((Kind.WAITING, running), (Kind.HUNG, finished)):
        if awaited := [host for host in candidates if host in needed]:
            held = [it for it in blocked if _reaches(waiters[it]["spans"], awaited)]
            words = f"{hosts_are(held, processes)} waiting for {hosts_phrase(awaited, processes)} in a collective"
            only = wire.from_ranges(evidence.cell.get("only", []))
            if kind is Kind.HUNG and only and set(awaited) - set(only):
                words += f", but --hosts (hosts=) ran this cell only on {hosts_phrase(only, processes)}"
            elif kind is Kind.HUNG:
                verb = "has" if len(awaited) == 1 else "have"
                words += f" that {hosts_phrase(awaited, only_ranks(processes))} {verb} left"
            what = "it has left a collective open" if kind is Kind.HUNG else ""
            return Verdict(kind, f"{words}.", dict.fromkeys(awaited, what), tuple(held), f"{words}.")
    words = f"{hosts_are(waiters, processes)} waiting for device work"
    if not (suspects := [*finished, *running] or unheard):
        return Verdict(Kind.FINE, f"{words}.", waiting=tuple(waiters))
    words += f", and nothing shows whether that needs {hosts_phrase(suspects, processes)}."
    return Verdict(Kind.UNSURE, words, waiting=tuple(waiters))


def _why_it_ended(ending: facts.Ending) -> str:
    after = duration_text(ending.get("after", 0))
    stall = " ".join(ending.get("stall", "").split("\n")[:2])
    match ending.get("reason"):
        case "idle":
            return f"The job ended itself after {after} with no cell running (idle_timeout)."
        case "orphaned":
            cut = f", in the middle of {ending['end']['label']}" if "end" in ending else ""
            return f"The job ended itself after {after} with no notebook (orphan_timeout){cut}."
        case "time_limit":
            return f"The job ended itself after running for {after} (time_limit). {stall}".rstrip()
    return _one_line(ending.get("note", ""))


def _errors(cell: facts.CellEnd) -> list[tuple[list[int], facts.Error]]:
    return [(wire.from_ranges(ranges), error) for ranges, error in cell.get("errors", ())]


def _is_consequence(error: facts.Error) -> bool:
    return blames_a_peer([*(it["message"] for it in (error, *error.get("causes", ()))), *error.get("tail", ())])


def _positions(cell: facts.Whereabouts) -> dict[int, facts.Position | None]:
    found = {host: it for ranges, it in cell.get("places", ()) for host in wire.from_ranges(ranges)}
    return dict(sorted(found.items()))


def _waits(position: facts.Position | None) -> bool:
    return bool(position and position["waiting"] and position.get("spans") != [])


def _reaches(ranges: facts.Ranges, hosts: Sequence[int]) -> bool:
    return any(first <= host <= last for first, last in ranges for host in hosts)


def _by_cause(causes: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    groups: dict[str, list[int]] = {}
    for host, cause in sorted(causes.items()):
        groups.setdefault(cause, []).append(host)
    return list(groups.items())[:MOST_GROUPS]


def _one_line(text: str) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= _LONGEST_HEADLINE else f"{line[: _LONGEST_HEADLINE - 1]}…"
