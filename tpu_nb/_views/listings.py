"""The terminal's tables of jobs, and of what they have used."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC

from tpu_nb._hardware import slices_label
from tpu_nb._model.records import JobInfo, Usage
from tpu_nb._protocol.wording import counted
from tpu_nb._views.comparison import tally
from tpu_nb._views.table import MISSING, Table, printable
from tpu_nb._views.usage import cost_text, goodput_text, hours_text, lost_text


def jobs_table(target: str, jobs: Sequence[JobInfo]) -> Table:
    rows = [
        (
            printable(job.name),
            str(job.status),
            "trial" if job.trial else job.workload.name,
            slices_label(job.shape, job.num_slices),
            job.owner,
            f"{job.created.astimezone(UTC):%Y-%m-%d %H:%M}",
            str(job.restarts or MISSING),
        )
        for job in jobs
    ]
    title = f"{target}: {tally([job.status for job in jobs]) or 'no jobs'}"
    return Table(title, ("Job", "Status", "Kind", "Shape", "Owner", "Submitted (UTC)", "Restarts"), rows)


def usage_table(jobs: Sequence[tuple[JobInfo, Usage | None]], simulated: bool) -> Table:
    rows = [
        (
            printable(job.name),
            str(job.status),
            hours_text(it.chip_hours),
            cost_text(it.cost),
            goodput_text(it.goodput),
            lost_text(it),
        )
        if it
        else (printable(job.name), str(job.status), MISSING, MISSING, MISSING, "its record is gone")
        for job, it in jobs
    ]
    known = [usage for _, usage in jobs if usage]
    title = f"{counted(len(jobs), 'job')}: {hours_text(sum(it.chip_hours for it in known))} chip-hours"
    if costs := [it.cost for it in known if it.cost is not None]:
        some = f" for the {len(costs):,} whose price is known" if len(costs) < len(jobs) else ""
        title += f", {cost_text(sum(costs))}{some}"
    notes = [*dict.fromkeys(it.note for it in known), *(["Simulated on CPUs."] if simulated else [])]
    return Table(title, ("Job", "Status", "Chip-hours", "Cost", "Goodput", "Lost"), rows, notes)
