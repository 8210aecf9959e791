"""How every back end says that a slice or a name is taken."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from tpu_nb._model.records import JobInfo, SliceInfo
from tpu_nb.errors import SliceBusy, TpuError


def slice_busy(what: str, holders: Iterable[JobInfo], others: Iterable[str] = ()) -> SliceBusy:
    """`what` is the opening sentence; `others` describes holders that are not tpu_nb jobs of this namespace."""
    lines = [what]
    for job in holders:
        kind = job.workload.word.capitalize()
        lines.append(f"{kind} job {job.name!r} of {job.owner} has held it since {job.created:%Y-%m-%d %H:%M} UTC.")
        if not job.workload.takes_cells:
            lines.append(f"  Wait for it: cluster.job({job.name!r}).wait()")
        else:
            count = f", {job.num_slices}" if job.num_slices > 1 else ""
            lines.append(f'  Attach to it: cluster.slice("{job.shape}"{count}, name={job.name!r})')
        lines.append(f"  End it: cluster.job({job.name!r}).cancel()")
    return SliceBusy("\n".join([*lines, *others]))


def held_by(free: SliceInfo, job: JobInfo | None) -> SliceInfo:
    return dataclasses.replace(free, job=job.name, owner=job.owner, since=job.created) if job else free


def name_taken(job: JobInfo) -> TpuError:
    return TpuError(
        f"Job {job.name!r} of {job.owner} is still {job.status}. Choose another name, or end it first: "
        f"cluster.job({job.name!r}).cancel()"
    )
