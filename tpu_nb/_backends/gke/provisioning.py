"""Carrying out a plan, and removing what one made."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping

from tpu_nb._backends.base import Progress
from tpu_nb._backends.busy import slice_busy
from tpu_nb._backends.gke.fleet import GkeFleet, Pool
from tpu_nb._backends.gke.operations import Operations, has_failed
from tpu_nb._backends.gke.survey import matches
from tpu_nb._backends.google import Google
from tpu_nb._backends.kubernetes.api import Api
from tpu_nb._backends.kubernetes.cubes import partitions_of, taken_nodes
from tpu_nb._backends.kubernetes.dynamic import belongs_to
from tpu_nb._backends.kubernetes.failures import Conflict, Forbidden, NotFound
from tpu_nb._backends.kubernetes.fleet import CLASSES, Fleet, strangers
from tpu_nb._backends.kubernetes.pods import label
from tpu_nb._backends.kubernetes.slicer import Slicer
from tpu_nb._hardware import Shape
from tpu_nb._manifests import keys, pools
from tpu_nb._model.records import JobInfo, JobStatus
from tpu_nb._model.spec import PoolRequest
from tpu_nb._plans import CLASS, POLICY, POOL, ClusterName, Plan, Resource
from tpu_nb._plans.gcloud import delete_pool_command
from tpu_nb.errors import SliceUnavailable, TpuError

LONGEST_PAUSE = 3.0


class Provisioner:
    def __init__(self, google: Google, where: ClusterName, fleet: GkeFleet, api: Api) -> None:
        self._google = google
        self._where = where
        self._fleet = fleet
        self._api = api
        self._operations = Operations(google, where)

    def apply(self, plan: Plan, request: PoolRequest, progress: Progress) -> str:
        for resource in plan._missing():
            if resource.kind == POLICY:
                run(self._operations.change_compute("POST", self._fleet.policy_path(), POLICY, resource.body), progress)
            elif resource.kind == CLASS:
                self._apply_class(resource)
        changes = {it.name: self._make_pool(it) for it in plan._resources if it.kind == POOL}
        if failures := _run_together(changes, progress):
            first = next(iter(failures.values()))
            kind = SliceUnavailable if isinstance(first, SliceUnavailable) else TpuError
            raise kind(f"{first}\n{self._what_is_left(request)}")
        made = [f"{it.kind} {it.name}" for it in plan._missing()]
        return " ".join(([f"Created {', '.join(made)}."] if made else []) + list(plan._notes))

    def check_removal(self, request: PoolRequest, jobs: list[JobInfo], own: JobInfo | None) -> None:
        ours, classes = self._ours(request)
        if not ours and not classes:
            return
        names = {pool.name for pool in ours}
        try:
            sites = Fleet.sites(self._fleet, request.shape)  # the nodes themselves, with no guess at those unseen
            holders = self._fleet.holders(sites, jobs, certain=True)
        except Forbidden:
            commands = "".join(f"\n  {delete_pool_command(self._where, name)}" for name in sorted(names))
            raise TpuError(
                "Nothing was removed, because this account cannot see whether other namespaces have jobs there. "
                f"cluster.check() gives the right that it lacks. If you are sure that none has:{commands}"
            ) from None
        doomed = [site for site in sites if site.pool in names or site.offer.compute_class in classes]
        there = [holders.get(site.name) for site in doomed]
        kinds = {None, *(str(pool.offer.capacity) for pool in ours)}
        coming = [job for job in jobs if job.status in (JobStatus.QUEUED, JobStatus.PENDING) and job.capacity in kinds]
        in_the_way = [
            job
            for job in jobs
            if job.shape == request.shape and (job in there or job in coming) and not (own and job.uid == own.uid)
        ]
        if in_the_way or strangers(doomed, holders):
            raise slice_busy("Nothing was removed, because it is in use.", in_the_way, strangers(doomed, holders))

    def check_cubes(self, request: PoolRequest, slicer: Slicer, own: JobInfo | None) -> None:
        names = {pool.name for pool in self._ours(request)[0]}
        nodes = [node for node in slicer.nodes() if label(node, keys.NODE_POOL) in names] if names else []
        partitions, others = partitions_of(nodes), []
        for item in slicer.reclaim() if partitions else ():
            if taken_nodes(partitions, [item]) and not (own and belongs_to(item, own, self._api.namespace)):
                others.append(
                    f"Slice {item['metadata']['name']} is formed there. Displaying the cluster shows whose it is."
                )
        if others:
            raise slice_busy("Nothing was removed, because it is in use.", (), others)

    def remove(self, request: PoolRequest, progress: Progress) -> str:
        ours, classes = self._ours(request)
        for name in classes:
            with contextlib.suppress(NotFound):
                self._api.call("DELETE", f"{CLASSES}/{name}")
        if failures := _run_together({pool.name: self._operations.delete_pool(pool.name) for pool in ours}, progress):
            raise TpuError(f"{next(iter(failures.values()))}\nStill there: {', '.join(failures)}.")
        removed = [*(f"{CLASS} {name}" for name in classes), *(f"{POOL} {pool.name}" for pool in ours)]
        removed += self._remove_policy(request, progress)
        words = [f"Removed {', '.join(removed)}." if removed else "tpu_nb has made nothing for this slice."]
        if classes:
            words.append("GKE removes the nodes that it added once they are empty.")
        elif others := [pool.name for pool in self._fleet.pools() if matches(pool, request)]:
            words.append(f"Left alone, since tpu_nb did not make them: {', '.join(others)}.")
        return " ".join(words)

    def _ours(self, request: PoolRequest) -> tuple[list[Pool], list[str]]:
        classes: list[str] = []
        if len(request.capacity) > 1:
            classes = self._fleet.classes(request)
        elif not request.capacity:
            with contextlib.suppress(Forbidden):
                classes = self._fleet.classes(request)
        return self._our_pools(request), classes

    def _our_pools(self, request: PoolRequest) -> list[Pool]:
        return [pool for pool in self._fleet.pools() if pool.ours and matches(pool, request)]

    def _make_pool(self, resource: Resource) -> Iterator[str]:
        if resource.action == "replace":
            yield from self._operations.delete_pool(resource.name)
        if resource.action == "keep":  # an interrupted run may have left it half made
            yield from self._operations.await_pool(resource.name)
        else:
            yield from self._operations.create_pool(resource.body)

    def _apply_class(self, resource: Resource) -> None:
        try:
            self._api.call("POST", CLASSES, resource.body, fieldValidation="Strict")
        except Conflict:
            self._api.call("PATCH", f"{CLASSES}/{resource.name}", resource.body, fieldValidation="Strict")
        except (Forbidden, NotFound) as error:
            cause = "this account may not create one" if isinstance(error, Forbidden) else "this GKE is too old for one"
            raise TpuError(
                f"A list of capacities needs a ComputeClass, and {cause}. Give one capacity, or show the cluster's "
                "admin cluster.plan(...) and cluster.check()."
            ) from None

    def _remove_policy(self, request: PoolRequest, progress: Progress) -> list[str]:
        if not pools.needs_policy(request.shape):
            return []
        name = pools.policy_name(request.shape, request.dynamic)
        path = self._fleet.policy_path(name)
        needed = any(pool.offer.policy == name for pool in self._fleet.pools())
        with contextlib.suppress(TpuError):
            needed = needed or bool(self._fleet.classes(PoolRequest(request.shape)))
        if needed or (self._google.find("compute", path) or {}).get("description") != pools.OUR_DESCRIPTION:
            return []
        run(self._operations.change_compute("DELETE", path, POLICY), progress)
        return [] if self._google.find("compute", path) else [f"{POLICY} {name}"]

    def _what_is_left(self, request: PoolRequest) -> str:
        try:
            left = self._our_pools(request)
        except TpuError:
            return "Run provision again: it creates only what is missing."
        if not left:
            return "No node pool was left behind."
        states = ", ".join(f"{pool.name} ({'failed' if has_failed(pool.record) else 'made'})" for pool in left)
        options = f", capacity={str(request.capacity[0])!r}" if request.capacity else ""
        if request.zone:
            options += f", zone={request.zone!r}"
        if request.dynamic:  # or it would mean the ordinary pools of a cube's shape, where there are any
            options += ", dynamic_slicing=True"
        shape = repr(str(request.shape))
        if request.shape != Shape.parse(str(request.shape)):
            shape = f"tpu_nb.Shape.parse({shape}, chips_per_host={request.shape.chips_per_host})"
        return (
            f"What is left: {states}. Run provision again for the rest, or remove them: "
            f"cluster.slice({shape}{options}).deprovision()"
        )


def pause() -> None:
    time.sleep(LONGEST_PAUSE)


def run(change: Iterator[str], progress: Progress) -> None:
    for error in _run_together({"": change}, progress).values():
        raise error


def _run_together(changes: Mapping[str, Iterator[str]], progress: Progress) -> dict[str, TpuError]:
    """Lets each change run to its end, so that what is left is known. Returns the failures."""
    running, failures, seconds = dict(changes), {}, 0.05
    while running:
        waits = []
        for name, change in list(running.items()):
            try:
                waits.append(next(change))
            except StopIteration:
                del running[name]
            except TpuError as error:
                failures[name] = error
                del running[name]
        if waits:
            done = len(changes) - len(running) - len(failures)
            failed = f", {len(failures)} failed" if failures else ""
            count = f"{done} of {len(changes)} done{failed}. " if len(changes) > 1 else ""
            progress(count + max(waits, key=lambda wait: wait.startswith("Out of stock")))
            time.sleep(seconds := min(2 * seconds, LONGEST_PAUSE))
    return failures
