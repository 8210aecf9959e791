"""What went wrong, in words: the first cause first, and last the command that recovers."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import cast

from tpu_nb._hardware import slices_label
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._protocol import facts, messages, wire
from tpu_nb._protocol.members import hosts_of
from tpu_nb._protocol.tracebacks import frame_lines
from tpu_nb._protocol.wording import counted, hosts_phrase, sentence
from tpu_nb._worker.units import duration_text, listed, size_text
from tpu_nb._worker.verdict import (
    MOST_GROUPS,
    Evidence,
    Kind,
    Verdict,
    account,
    accusation,
    hosts_in,
    judge,
    lost_lines,
    standing,
)
from tpu_nb.errors import HostLost, RemoteError, TpuError, WaitTimeout

Hints = Callable[[facts.Error], list[str]]  # what the notebook can add to an error

_FRESH_START = "The next cell gets a fresh Python, and setup cells replay first."
_GONE = f"The variables on all hosts are gone. {_FRESH_START}"


class JobEnded(HostLost):
    """Unlike after other losses, the job does not come back."""


def cell_failure(
    end: facts.CellEnd,
    processes: Sequence[int],
    timeout: float | None,
    notebook_names: Mapping[str, object],
    hints: Hints,
) -> TpuError | None:
    """For a live cell that the hosts took."""
    if "lost" in end:
        restarted = end["lost"]["kind"] == "restart"
        return (
            RemoteError(f"{end['label']} was ended by a restart.") if restarted else _python_or_pod_lost(end, processes)
        )
    if "errors" in end:
        return cell_error(end, processes, hints, notebook_names=notebook_names)
    if end.get("hung"):
        lines = [*_who_and_where(end, processes), *recovery(end, interrupted=True)]
        return RemoteError("\n".join(lines), waiting=hosts_of(hosts_in(end["places"]), processes))
    if "stopped" not in end:
        return None
    after = "\n".join(stopped_lines(end, processes))
    if end["stopped"] == "timeout":
        limit = f" of {timeout:g} s" if timeout is not None else ""
        return WaitTimeout(f"{end['label']} ran past its timeout{limit}, and was interrupted.\n{after}")
    waiting = hosts_in(end.get("places", []))
    halted = set(range(len(processes))) - set(waiting)
    return RemoteError(
        f"{end['label']} was interrupted (KeyboardInterrupt).\n{after}",
        hosts_of(halted, processes),
        hosts_of(waiting, processes),
    )


def replay_failed(error: RemoteError, setup: str | None, skipped: Sequence[str]) -> RemoteError:
    what = "Restoring the kept variables" if setup is None else f"Setup {setup!r}"
    lines = [str(error), f"{what} failed in the fresh Python, so nothing after it was run."]
    if skipped:
        lines.append(f"Not replayed: {', '.join(map(repr, skipped))}.")
    if setup is not None:
        lines.append("Mend the cause, and run tpu.restart() to replay them all.")
    return RemoteError("\n".join(lines), error.hosts, error.waiting)


def unfetched(label: str, names: Sequence[str]) -> str:
    return (
        f"The outputs of the missed {label} were not fetched: {', '.join(names)}. "
        f'What the hosts have under such a name is in tpu.pull("{names[0]}").'
    )


def cell_error(
    end: facts.CellEnd,
    processes: Sequence[int],
    hints: Hints,
    *,
    live: bool = True,
    notebook_names: Mapping[str, object] = {},
) -> RemoteError:
    lines: list[str] = []
    verdict = judge(Evidence(processes, end))
    groups, raised = verdict.errors, {host for hosts, _ in verdict.errors for host in hosts}
    for hosts, error in groups[:MOST_GROUPS]:
        words = accusation(hosts, error, processes)
        lines += [sentence(words) if lines else words, *frame_lines(error), *_extras(error)]
    if others := [host for hosts, _ in groups[MOST_GROUPS:] for host in hosts]:
        lines.append(f"{sentence(hosts_phrase(others, processes))} raised other errors, which their logs have.")
    followers = {host for ranges, _ in end["errors"] for host in wire.from_ranges(ranges)} - raised
    if followers:
        whom = "it" if len(raised) == 1 else "them"
        lines.append(f"{sentence(hosts_phrase(followers, processes))} then failed for want of {whom}.")
    name = groups[0][1].get("undefined")
    if name and _is_ours(notebook_names.get(name)):
        lines.append(
            f"`{name}` is the notebook's way to the hosts. Use it in an ordinary cell: "
            "under `%tpu on`, begin that cell with `%%kernel`."
        )
    elif name and name in notebook_names:
        cure = f"`%%tpu -i {name}` or tpu.push({name}={name})" if live else f"inputs={{{name!r}: {name}}}"
        lines.append(f"`{name}` exists only in the notebook. Send it with {cure}.")
    lines += hints(groups[0][1])
    lines += standing(end, processes, raised, leave_out=followers)
    if live:
        lines += recovery(end, interrupted="stopped" in end)
    return RemoteError("\n".join(lines), verdict.culprits, verdict.waiting)


def _is_ours(value: object) -> bool:
    return (value.__name__ if isinstance(value, ModuleType) else type(value).__module__).startswith("tpu_nb")


def without_frames(end: facts.CellEnd) -> facts.CellEnd:
    """For `%xmode Minimal`."""
    if "errors" not in end:
        return end
    return {**end, "errors": [(hosts, {**error, "frames": [], "causes": []}) for hosts, error in end["errors"]]}


def unfetched_files(job: JobInfo, names: Sequence[str]) -> str:
    cure = "Call tpu.download before the end." if job.workload.takes_cells else "submit(files=[...]) keeps them."
    return f"Job {job.name!r} wrote files that nobody fetched, and they are gone: {listed(names)}. {cure}"


def _extras(error: facts.ErrorDetails) -> list[str]:
    lines = [f"  {line}" for line in error.get("variables", ())]
    if "largest" in error:
        lines.append("The largest variables on this host's devices:")
        lines += [f"  {size_text(size):>10}  {name}" for name, size in error["largest"]]
        lines.append("Free what you do not need with `del`, or shard it over more devices.")
    if tail := error.get("tail"):
        lines += ["Its last output:", *(f"  {line}" for line in tail)]
    return lines


def recovery(status: facts.Whereabouts, interrupted: bool) -> list[str]:
    if pending := status.get("pending") if status.get("places") and not status.get("halting") else None:
        names = ", ".join(f"`{name}`" for name in pending)
        lost = f"{names} cannot be kept or pulled: still being computed there, or donated."
        return [lost, *recovery({**status, "pending": []}, interrupted)]
    keep = f"keep={json.dumps(status['keepable'], ensure_ascii=False)}" if status.get("keepable") else ""
    places = status.get("places")
    if status.get("broken"):
        return [f"A collective has failed, and later ones would too. Run tpu.restart({keep}) to reconnect the hosts."]
    if not places:
        return []
    if status.get("halting"):
        return [f"They stop by themselves if that ends, with their variables. If it does not, run tpu.restart({keep})."]
    if all(answer and not answer["waiting"] for _, answer in places) and not interrupted:
        return [f"Let them finish, or stop them with tpu.interrupt() or tpu.restart({keep})."]
    return [f"Run tpu.restart({keep}) to free them."]


def stopped_lines(status: facts.Whereabouts, processes: Sequence[int]) -> list[str]:
    """After an interrupt or a timeout."""
    if not status.get("places") and not status.get("broken"):
        return [
            "All hosts have stopped, and variables are kept.",
            *filter(None, [cast(facts.CellEnd, status).get("uneven")]),
        ]
    return [*_who_and_where(status, processes), *recovery(status, interrupted=True)]


def _who_and_where(status: facts.Whereabouts, processes: Sequence[int]) -> list[str]:
    verdict = judge(
        Evidence(processes, cast(facts.CellEnd, {key: it for key, it in status.items() if key != "errors"}))
    )
    return [*([verdict.headline] if verdict.kind is Kind.HUNG else []), *standing(status, processes)]


def still_busy(status: facts.Whereabouts, processes: Sequence[int]) -> RemoteError:
    lines = [
        f"Nothing was run, because the hosts are stuck or out of step since {status['label']}.",
        *standing(status, processes),
        *recovery(status, interrupted=False),
    ]
    return RemoteError("\n".join(lines), waiting=hosts_of(hosts_in(status["places"]), processes))


def started(job: JobInfo, simulated: bool) -> str:
    return f"Started a live job on {counted(job.hosts, 'host')}{', simulated on CPUs' if simulated else ''}."


def other_live_jobs(new: JobInfo, jobs: Sequence[JobInfo]) -> str:
    """Empty unless its owner has others."""
    others = [it for it in jobs if it.workload.takes_cells and it.owner == new.owner and not it.ended]
    return "\n".join(
        f"You have another live job, {it.name!r}, which keeps its variables and holds a "
        f"{slices_label(it.shape, it.num_slices)}. To end it: cluster.job({it.name!r}).cancel()"
        for it in [it for it in others if it.uid != new.uid][-MOST_GROUPS:]
    )


def stall(event: messages.StallEvent, processes: Sequence[int]) -> str:
    cell = wire.with_fields(facts.CellEnd(), event)
    return "\n".join([f"No output for {duration_text(event['after'])}. The cell goes on.", *account(cell, processes)])


def variables_lost(loss: facts.Loss, processes: Sequence[int]) -> HostLost:
    if loss["kind"] == "restart":
        return HostLost(f"Python was restarted on all hosts, so the variables are gone. {_FRESH_START}")
    return _python_or_pod_lost({"lost": loss}, processes)


def _python_or_pod_lost(end: facts.CellEnd, processes: Sequence[int]) -> HostLost:
    verdict = judge(Evidence(processes, end))
    return HostLost("\n".join([*_loss_lines(verdict, processes), _GONE]), verdict.culprits)


def _loss_lines(verdict: Verdict, processes: Sequence[int]) -> list[str]:
    lines = [verdict.headline, *_extras({"tail": list(verdict.tail)})]
    for hosts, error in verdict.errors[:MOST_GROUPS]:
        lines += [f"Besides, {accusation(hosts, error, processes)}", *frame_lines(error)]
    return lines


def last_loss(hub: facts.HubState) -> HostLost:
    return variables_lost(hub["loss"] or {"kind": "restart"}, hub["processes"])


def pods_lost(job: JobInfo, causes: Mapping[int, str], processes: Sequence[int]) -> HostLost:
    lines = lost_lines(causes, processes) or ["The cluster replaced the job's pods, and has no record of why."]
    lines.append(f"The variables on all hosts are gone. Job {job.name!r} is starting again. {_FRESH_START}")
    return HostLost("\n".join(lines), causes or range(job.hosts))


def stopped(job: JobInfo) -> JobEnded:
    return ended(job, {"reason": "cancelled"})


def ended(job: JobInfo, outcome: facts.Ending, causes: Mapping[int, str] | None = None) -> JobEnded:
    """For a live job."""
    causes = {} if "reason" in outcome else causes
    match outcome.get("reason"):
        case "idle":
            how = f"ended itself after {duration_text(outcome['after'])} with no cell running (idle_timeout)"
        case "orphaned":
            how = f"ended itself after {duration_text(outcome['after'])} with no notebook (orphan_timeout)"
        case "time_limit":
            how = f"ended itself after running for {duration_text(outcome['after'])} (time_limit)"
        case "cancelled":
            how = "was stopped"
        case _:
            how = {JobStatus.FAILED: "failed", JobStatus.CANCELLED: "was stopped"}.get(job.status, "ended itself")
    lines = [
        *lost_lines(causes or {} if job.status is JobStatus.FAILED else {}),
        f"Job {job.name!r} {how}, and its variables are gone. The next cell starts a new job, and setup cells replay.",
    ]
    return JobEnded("\n".join(lines), causes or range(job.hosts))


def job_failure(job: JobInfo, outcome: facts.Outcome, verdict: Verdict, hints: Hints) -> TpuError:
    """For whoever waits for the job."""
    end, processes = outcome.get("end", {}), outcome.get("processes", ())
    match verdict.kind:
        case Kind.RAISED:
            return cell_error(end, processes, hints, live=False)
        case Kind.LOST:
            intro = [] if "lost" in end else [f"Job {job.name!r} failed."]
            return HostLost("\n".join([*intro, *_loss_lines(verdict, processes)]), verdict.culprits)
        case Kind.HUNG:
            advice = (
                "The job would have hung for ever, so it was ended. Have every host run the same collectives. "
                "If this was no hang, give the slice end_hangs=False."
            )
            return RemoteError("\n".join([verdict.headline, *standing(end, processes), advice]), (), verdict.waiting)
        case Kind.FAILED:
            advice = (
                " Give the slice a longer one."
                if outcome["reason"] == "time_limit" and not outcome.get("stall")
                else ""
            )
            return TpuError(f"Job {job.name!r} failed. {outcome.get('note', verdict.headline)}{advice}")
    return TpuError(f"Job {job.name!r} failed, and its hosts left no reason. Look at job.logs() or job.logs_url().")
