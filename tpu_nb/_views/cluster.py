"""The Cluster's display: its slices, who holds each, and what they have used."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from tpu_nb._hardware.prices import DATED
from tpu_nb._model.records import JobInfo, JobStatus, SliceInfo
from tpu_nb._model.snapshots import Cube, Spending
from tpu_nb._protocol.wording import counted
from tpu_nb._views.table import Cell, Marked, Shown, Table
from tpu_nb._views.usage import cost_text, goodput_text
from tpu_nb._worker.units import duration_text

_LONG_HELD = 12 * 3600
_MOST_ROWS = 40
_NONE_YET = "cluster.provision(shape) adds one, and cluster.check() says what else the cluster lacks."


def cluster_bundle(
    target: str,
    simulated: bool,
    slices: Sequence[SliceInfo],
    jobs: Sequence[JobInfo],
    cubes: Sequence[Cube],
    now: datetime,
    spending: Mapping[str, Spending],
) -> dict[str, str]:
    table = cluster_table(target, simulated, slices, jobs, now, spending)
    if not cubes:
        return {"text/plain": table.text(), "text/html": table.html()}
    from tpu_nb._views.cubes import cubes_html, cubes_text

    table = dataclasses.replace(table, notes=[note for note in table.notes if note != _NONE_YET])
    return {"text/plain": f"{table.text()}\n{cubes_text(cubes)}", "text/html": table.html(below=cubes_html(cubes))}


def cluster_table(
    target: str,
    simulated: bool,
    slices: Sequence[SliceInfo],
    jobs: Sequence[JobInfo],
    now: datetime,
    spending: Mapping[str, Spending] = {},
) -> Table:
    """The slices that have used most come first, so that a forgotten job stands out."""
    ordered = sorted(slices, key=lambda it: (not it.job, -(it.chip_hours or 0), not it.ready))
    live = {job.name for job in jobs if job.workload.takes_cells}
    rows = [
        (
            it.name,
            str(it.shape),
            it.capacity or "–",
            _state(it, it.job in live, now),
            it.owner or "–",
            "–" if it.chip_hours is None else f"{it.chip_hours:,.1f}",
            *_money(it, spending.get(it.name, Spending())),
        )
        for it in ordered[:_MOST_ROWS]
    ]
    notes = [f"And {len(slices) - _MOST_ROWS:,} more, in cluster.slices()."] if len(slices) > _MOST_ROWS else []
    holders = {it.job for it in slices}
    waiting = [job for job in jobs if job.status in (JobStatus.QUEUED, JobStatus.PENDING) and job.name not in holders]
    if waiting:
        notes.append(f"Waiting: {', '.join(f'{job.name} ({job.shape})' for job in waiting[:_MOST_ROWS])}.")
    if simulated and target != "local":
        notes.append("Simulated on CPUs, since these machines have no TPU chips.")
    elif simulated:
        notes.append("Simulated on CPUs: any shape that fits in memory can be had, and nothing is billed.")
    elif not slices:
        notes.append(_NONE_YET)
    elif any(it.chip_hours for it in slices):
        notes.append("Chip-hours count from when the job got its nodes or, with no job, from when they came up.")
    if any(it.price is not None for it in spending.values()):
        notes.append(f"Costs are at list prices of {DATED}, or at a job's own price.")
    held = sum(bool(it.job) for it in slices)
    title = f"{target}: {counted(len(slices), 'slice')}, {held} held" if slices else f"{target}: no slices"
    head = "Slice", "Shape", "Capacity", "State", "Owner", "Chip-hours", "Cost", "An hour", "Goodput"
    return Table(title, head, rows, notes)


class Slices(Shown, list[SliceInfo]):
    """What `cluster.slices` returns: a list that displays as a table."""

    def __init__(self, slices: Iterable[SliceInfo], target: str, simulated: bool) -> None:
        super().__init__(slices)
        self._target, self._simulated = target, simulated

    def _table(self) -> Table:
        return cluster_table(self._target, self._simulated, self, (), datetime.now(UTC))


def _money(it: SliceInfo, spending: Spending) -> tuple[str, str, str]:
    hourly = spending.price * it.shape.chips if spending.price is not None and it.nodes else None
    return cost_text(spending.cost), cost_text(hourly), goodput_text(spending.goodput)


def _state(it: SliceInfo, live: bool, now: datetime) -> Cell:
    if it.state == "left behind":
        return Marked("warn", "left behind by its job; the next job to start reclaims it")
    if it.state and not (it.ready and it.job):
        return Marked("warn", f"{it.state}, for {it.job}" if it.job else it.state)
    if it.job and it.since:
        seconds = max(1, (now - it.since).total_seconds())
        tone = "warn" if live and seconds > _LONG_HELD else "good"
        return Marked(tone, f"held by {'live job ' if live else ''}{it.job} for {duration_text(seconds)}")
    if not it.nodes:
        return Marked("quiet", "scaled to zero")
    if not it.ready:
        return Marked("bad", f"not ready, with {it.nodes} of {it.shape.hosts} nodes")
    return Marked("warn", "free, with its nodes up")
