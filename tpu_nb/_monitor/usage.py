"""What a job has cost, and where its time went, from its own journal."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from tpu_nb._backends.base import Backend, Exporting, Located
from tpu_nb._hardware.prices import Price, dollars_text, list_price
from tpu_nb._model.records import ENDED, JobInfo, JobStatus, Usage
from tpu_nb._protocol import facts

Points = list[tuple[float, float]]

_OF_PHASE: dict[str, facts.Activity] = {"starting": "starting", "running": "working", "restarting": "restarting"}
_ON_REQUEST = "Python was restarted on request"


class _Stretch(NamedTuple):
    """Of running, with no restart in it."""

    start: float
    end: float | None  # if it was recorded
    is_cut_short: bool  # by a loss or a failure


def price_of(backend: Backend, job: JobInfo) -> Price | None:
    if job.price is not None:
        return Price(job.price, "your price")
    if backend.simulated:
        return None
    return list_price(job.shape, job.capacity, location_of(backend))


def location_of(backend: Backend) -> str | None:
    if isinstance(backend, Located):
        return backend.zone
    return backend.log_scope.location if isinstance(backend, Exporting) else None


def hourly(job: JobInfo, price: Price) -> str:
    return f"{dollars_text(price.dollars * chip_hours(job, 3600))} an hour at {price.source}"


def chip_hours(job: JobInfo, seconds: float) -> float:
    return job.shape.chips * job.num_slices * seconds / 3600


def usage(job: JobInfo, journal: facts.Journal, price: Price | None, now: float) -> Usage | None:
    """None if it has run and its journal is gone."""
    if "phases" not in journal and job.status in (JobStatus.SUCCEEDED, JobStatus.FAILED):
        return None
    phases, created = journal.get("phases", []), job.created.timestamp()
    last = journal.get("until", phases[-1][0] if phases else created)
    has_last_word = bool(phases) and phases[-1][1] in ENDED and phases[-1][2] >= job.restarts
    end = max(last, last if has_last_word else job.finished.timestamp() if job.finished else last if job.ended else now)
    spent = defaultdict(float, journal["spent"] if "spent" in journal else _spent_by_phase(phases))
    still_holds = job.status is JobStatus.RUNNING or (job.status is JobStatus.CANCELLED and not has_last_word)
    if phases and phases[-1][1] in ("starting", "running") and phases[-1][2] >= job.restarts and still_holds:
        spent[journal.get("doing", _OF_PHASE[phases[-1][1]])] += end - last
    held, began = sum(spent.values()), phases[0][0] if phases else end
    stretches = _stretches(phases)
    resuming, redone = _lost_work(journal, stretches, job.workload.takes_cells)
    redone = min(redone, spent["working"])
    resuming = min(resuming, spent["working"] - redone)
    seconds = {
        "productive": spent["working"] - redone - resuming,
        "queued": max(0, began - created),
        "starting": spent["starting"],
        "installing": spent["installing"],
        "restarting": spent["restarting"] + resuming + (max(0, end - began - held) if job.restarts else 0),
        "redone": redone,
        "idle": spent["idle"],
    }
    notes = [
        f"The cost is at {price.source}."
        if price
        else "Its price is not known. You can give that of a chip-hour as `price`."
    ]
    is_blind = bool(job.sweep or ("spent" not in journal and phases and job.workload.takes_cells))
    if is_blind:
        notes.append("A sweep's trials have the goodput." if job.sweep else "An earlier release kept no idle time.")
    elif any(it.is_cut_short for it in stretches[:-1]) and not _steps(journal):
        notes.append("With no host.report(step=...), work that was done twice counts as productive.")
    hours, total = chip_hours(job, held), sum(seconds.values())
    return Usage(
        hours,
        hours * price.dollars if price else None,
        seconds["productive"] / total if total and not is_blind else None,
        {cause: round(float(amount), 3) for cause, amount in seconds.items()},
        " ".join(notes),
    )


def _spent_by_phase(phases: list[list[Any]]) -> dict[facts.Activity, float]:
    """For a journal that has only those. The wait for new pods is not time on the chips."""
    spent: dict[facts.Activity, float] = defaultdict(float)
    for (start, name, attempt, _), (end, _, next_attempt, _) in itertools.pairwise(phases):
        if name in _OF_PHASE and (attempt == next_attempt or name == "running"):
            is_again = name == "starting" and start != phases[0][0]
            spent["restarting" if is_again else _OF_PHASE[name]] += end - start
    return spent


def _stretches(phases: list[list[Any]]) -> list[_Stretch]:
    stretches, start = [], None
    for moment, name, _, cause in phases:
        if name == "running":
            start = moment if start is None else start
        elif start is not None:  # a start that follows at once means that the pods went with no word
            end = None if name == "starting" else moment
            stretches.append(_Stretch(start, end, not cause.startswith(_ON_REQUEST)))
            start = None
    return stretches if start is None else [*stretches, _Stretch(start, None, False)]


def _steps(journal: facts.Journal) -> list[Points]:
    """The times and steps of each series that has any, the longest first."""
    found = []
    for by_name in (journal.get("reports", {}), *journal.get("runs", {}).values()):
        for name, series in by_name.items():
            points = [(at, value if name == "step" else step) for at, step, value in series["points"]]
            found.append([point for point in points if point[1] is not None])
    return sorted(filter(None, found), key=len, reverse=True)


def _lost_work(journal: facts.Journal, stretches: list[_Stretch], is_live: bool) -> tuple[float, float]:
    """The seconds of getting back to the first step after each loss, and of the steps that were then done again."""
    borders = list(itertools.pairwise([*(it.start for it in stretches), math.inf]))
    series = [_split(points, borders) for points in _steps(journal)]
    resuming = redone = 0.0
    for number, stretch in enumerate(stretches):
        later = list(itertools.takewhile(lambda at: stretches[at - 1].is_cut_short, range(number + 1, len(stretches))))
        loops = _loops(series, number)
        for parts in loops:
            own = parts[number]
            gaps = [after[0] - before[0] for before, after in itertools.pairwise(own)]
            began = max(stretch.start, own[0][0] - (statistics.median(gaps) if gaps else 0))
            resumed_at = min((parts[at][0][1] for at in later if parts[at]), default=math.inf)
            kept = [at for at, step in own if step < resumed_at]
            if own[-1][1] >= resumed_at:  # a live job may have lain idle after its last step
                was_running = parts is loops[-1] and not is_live and stretch.end
                redone += max(0, (was_running or own[-1][0]) - (kept[-1] if kept else began))
            if parts is loops[0] and not is_live and (number or not kept):
                resuming += began - stretch.start
    return resuming, redone


def _split(points: Points, borders: list[tuple[float, float]]) -> list[Points]:
    places = [[bisect.bisect_left(points, (moment, -math.inf)) for moment in pair] for pair in borders]
    return [points[start:end] for start, end in places]


def _loops(series: list[list[Points]], stretch: int) -> list[list[Points]]:
    """A series for each loop that ran in this stretch, in order. Of those that overlap, the longest stands for all."""
    loops: list[list[Points]] = []
    for parts in (it for it in series if it[stretch]):
        first, last = parts[stretch][0][0], parts[stretch][-1][0]
        if not any(first <= it[stretch][-1][0] and it[stretch][0][0] <= last for it in loops):
            loops.append(parts)
    return sorted(loops, key=lambda parts: parts[stretch][0][0])
