"""`storage` and `mounts` on machines: a folder that they share, or a bucket through their gcsfuse."""

from __future__ import annotations

import dataclasses
import posixpath
from collections.abc import Sequence

from tpu_nb._backends.machines.machine import Machine, on_all
from tpu_nb._keeper import agent
from tpu_nb._keeper.survey import Facts
from tpu_nb._model.spec import JobSpec
from tpu_nb._model.volumes import Volume
from tpu_nb._worker.units import listed
from tpu_nb.errors import SliceUnavailable, TpuError


def as_on_machines(spec: JobSpec, home: str) -> JobSpec:
    """A folder's path is read there, and not here. One that is not absolute starts in the user's home."""

    def there(volume: Volume) -> Volume:
        path = posixpath.normpath(posixpath.join(home, "." if volume.typed == "~" else volume.typed.removeprefix("~/")))
        return dataclasses.replace(volume, path=path) if volume.kind == "folder" else volume

    mounts = {place: there(volume) for place, volume in spec.mounts.items()}
    return dataclasses.replace(spec, storage=spec.storage and there(spec.storage), mounts=mounts)


def check(spec: JobSpec, machines: Sequence[Machine], facts: Sequence[Facts]) -> None:
    lacking = [machine.name for machine, it in zip(machines, facts, strict=True) if not it["has_gcsfuse"]]
    if spec.buckets and lacking:
        raise SliceUnavailable(
            f"{spec.buckets[0]} needs gcsfuse, which is missing on {listed(lacking)}. Install Cloud Storage FUSE "
            "there, or give a folder that all the machines share."
        )
    for place, volume in spec.mounts.items():
        if volume.kind == "folder" and (blind := _blind(machines, volume.path)):
            raise SliceUnavailable(
                f"mounts[{place!r}]: there is no {volume.path} on {listed(blind)}. Name one that is there."
            )
    if spec.storage and spec.storage.kind == "folder":
        _check_shared(spec.storage.path, machines)


def plain(volume: Volume) -> agent.Volume:
    return volume.root, volume.path


def _check_shared(folder: str, machines: Sequence[Machine]) -> None:
    first, *others = machines
    cure = 'Mount one file system, such as NFS or Filestore, at that path on all of them, or use "gs://BUCKET/PATH".'
    try:
        mark = first.agent.leave_mark(folder)
    except (OSError, TpuError) as error:
        if not (words := getattr(error, "strerror", None)):
            raise
        raise SliceUnavailable(
            f"storage: {first.name} cannot write to {folder} ({words}). Name another folder."
        ) from None
    try:
        if blind := _blind(others, mark):
            raise SliceUnavailable(
                f"storage: the machines do not share {folder}. What {first.name} writes there does not show on "
                f"{listed(blind)}. {cure}"
            )
    finally:
        first.agent.remove_mark(mark)


def _blind(machines: Sequence[Machine], path: str) -> list[str]:
    seen = on_all(machines, lambda it: it.agent.sees(path))
    return [machine.name for machine, sees in zip(machines, seen, strict=True) if not sees]
