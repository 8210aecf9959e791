"""`connect`, and the Cluster that it returns."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Unpack, cast

from tpu_nb._api import made
from tpu_nb._api.attach import attach
from tpu_nb._api.compare import Compared
from tpu_nb._api.job import Job
from tpu_nb._api.only import only_slice
from tpu_nb._api.options import Options, ProvisionOptions, check_keywords, pool_request
from tpu_nb._api.rounds import find_sweep, trials_in
from tpu_nb._api.service import Service, Services
from tpu_nb._api.slice import Slice
from tpu_nb._api.sweep import Sweep
from tpu_nb._backends.base import Backend, Deleting, Fixed, Installing, Serving, Slicing, provisioning, serving
from tpu_nb._hardware import Shape, check_multislice
from tpu_nb._model.records import Check, SliceInfo
from tpu_nb._monitor.lanes import lanes_of
from tpu_nb._monitor.spending import spending_on
from tpu_nb._plans import Plan
from tpu_nb._protocol.names import clean_name
from tpu_nb._session.call import with_progress
from tpu_nb._views.checks import Checks
from tpu_nb._views.cluster import Slices, cluster_bundle
from tpu_nb._views.table import Marked, Table
from tpu_nb._worker.units import listed
from tpu_nb.errors import TpuError

if TYPE_CHECKING:
    from tpu_nb._views.live.views import ComparisonView


def connect(
    target: str | None = None,
    *,
    namespace: str | None = None,
    kubeconfig: str | os.PathLike[str] | None = None,
    credentials: object = None,
) -> Cluster:
    """Choose where jobs run. Nothing is started.

    Args:
        target: `"local"` for processes on this machine's CPUs, `"here"` for its own TPU chips,
            `"ssh://[USER@]HOST[:PORT],..."` for machines that exist, `"tpu://PROJECT/ZONE"` for Cloud TPU VMs,
            `"gke://PROJECT/LOCATION/CLUSTER"`, or `"kube://CONTEXT"` for a context of your kubeconfig. `"kube://"` is
            the current context, or the cluster that the notebook runs in. By default it is `$TPU_NB_CLUSTER`, or else
            `"local"`.
        namespace: Where jobs are made in Kubernetes. By default, the context's, or `"default"`.
        kubeconfig: A file to use in place of `$KUBECONFIG` or `~/.kube/config`.
        credentials: google-auth credentials for `gke://` and `tpu://`, in place of the default ones.

    Example:
        >>> cluster = tpu_nb.connect("gke://my-project/us-west4/research")
    """
    if target is None:
        target = os.environ.get("TPU_NB_CLUSTER", "").strip() or "local"
    scheme, separator, rest = str(target).strip().partition("://")
    match scheme.lower(), separator:
        case "local", "":
            from tpu_nb._backends.local import LocalBackend

            return Cluster(LocalBackend(namespace))
        case "kube", "://":
            from tpu_nb._backends.kubernetes import from_kubeconfig

            return Cluster(from_kubeconfig(rest.strip() or None, namespace, kubeconfig))
        case "gke", "://":
            from tpu_nb._backends.gke import connect_to_gke

            return Cluster(connect_to_gke(rest, namespace, credentials))
        case ("here", "") | ("ssh" | "tpu", "://"):
            from tpu_nb._backends import machines

            machines.refuse_options(str(target).strip(), {"namespace": namespace, "kubeconfig": kubeconfig})
            if scheme.lower() == "tpu":
                from tpu_nb._backends.tpu_vms import TpuVmBackend

                return Cluster(TpuVmBackend(rest, credentials))
            return Cluster(machines.over_ssh(rest) if separator else machines.here())
    raise TpuError(
        f'{target!r} is not a cluster. Use "local", "here", "ssh://HOST,HOST", "tpu://PROJECT/ZONE", '
        '"gke://PROJECT/LOCATION/CLUSTER" or "kube://CONTEXT".'
    )


class Cluster:
    """Holds slices, and remembers the jobs on them. `tpu_nb.connect` makes one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __repr__(self) -> str:
        return f"<Cluster {self._backend.target}{', simulated on CPUs' if self._backend.simulated else ''}>"

    def __str__(self) -> str:
        return self._repr_mimebundle_()["text/plain"]

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        backend = self._backend
        try:
            cubes = backend.cubes() if isinstance(backend, Slicing) else []
            slices, jobs = backend.slices(), backend.jobs()
            now, spending = datetime.now(UTC), spending_on(backend, slices, jobs)
            bundle = cluster_bundle(backend.target, backend.simulated, slices, jobs, cubes, now, spending)
            with contextlib.suppress(TpuError):  # an account need not have the rights to serve
                if services := cast(Services, self.services()):
                    bundle["text/plain"] += f"\n\n{services!r}"
                    bundle["text/html"] += services._repr_html_()
            return bundle
        except TpuError as error:
            table = Table(Marked("bad", backend.target), (), (), str(error).split("\n"))
            return {"text/plain": table.text(), "text/html": table.html()}

    def slice(
        self,
        shape: str | Shape | None = None,
        num_slices: int = 1,
        *,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> Slice:
        """A slice of what the cluster already offers. Nothing starts until the first cell.

        With the `name` of a live job, it gets that job back with its variables. It shows the output that was missed,
        follows a cell that still runs, and raises that cell's error. `tpu = cluster.slice(...)` sets `tpu` even then.
        A notebook cell that runs again, and makes the same call, also gets its live job back.

        Args:
            shape: Such as `"v5e-16"` or `"v5p-4x4x8"`. By default, the only one that the cluster has.
            num_slices: More than one makes a Multislice.
            name: Lets a later kernel find the live job, which then outlives this one.

        Keyword Args:
            pip: Packages to install on the hosts: a list of requirements, or the path of a requirements file. The path
                of a `pyproject.toml` installs that project's dependencies, sends its folder and imports from there.
            env: A dict of environment variables for the hosts. They travel in a Secret, so tokens are safe here.
            workdir: The folder whose files are sent to the hosts before each cell. By default the current one;
                `None` sends nothing.
            include: Paths or patterns to send though they are ignored, hidden, linked or above the working folder:
                `["data/*.npy", "../configs"]`. A credential goes only by its exact name.
            storage: Where the hosts can write, as `host.storage`: `"gs://BUCKET/PATH"`, `"pvc://CLAIM/PATH"` or,
                off Kubernetes, a folder that all hosts share.
            mounts: Data sets to read, by the name that they get in the working folder: `{"data": "gs://bucket/set"}`.
            image: The container image. It needs `python3`, 3.11 or later. By default, `python:` at the notebook's
                version.
            framework: What is joined before the first cell: `"jax"`, which is the default; `"torch"`, with a Python
                for each device; or `"torch_xla"`.
            init_jax: False joins no framework.
            idle_timeout: Seconds with no cell running, after which the live job ends itself. By default, 30 minutes.
            orphan_timeout: Seconds with no notebook connected, after which it ends even in the middle of a cell. By
                default 2 hours, or 24 with a `name`.
            stall_after: Seconds without output, after which a job says where each host is. By default, 120.
            end_hangs: Whether a detached job fails once its hosts have waited for `stall_after` in a collective with
                a host that has ended. By default, True.
            time_limit: Seconds of running, over all its attempts, after which a job ends itself and reads `failed`.
            price: The US dollars that a chip-hour costs you, for `job.usage()` and the views. By default, Google's list
                price, of which Spot has none.
            capacity: How the chips are paid for: `"on-demand"`, `"spot"`, `"flex-start"`, `"reservation:NAME"`, or a
                list in order of preference. By default, whatever the cluster has.
            queue: The Kueue queue to wait in, on a cluster that is shared.
            priority: The Kueue priority class, which orders the jobs in that queue.
            service_account: The pods' Kubernetes service account, which decides which buckets they may use.
            network: How slices reach each other: `"pod"`, `"host"`, `"netdevice"` or `"dranet"`. By default, a
                Multislice on a Standard cluster gets `"host"`.
            dynamic_slicing: Whether to form a tpu7x slice from cubes. By default, as the cluster is set up.
            patch: A function that changes the job's list of Kubernetes objects, for whatever has no option.

        Example:
            >>> tpu = cluster.slice("v5e-16", pip=["optax"])
        """
        check_keywords(options)
        if shape is None:
            shape, num_slices = only_slice(self._backend, num_slices)
        tpu = self._slice(shape, num_slices, None, name, options)
        if isinstance(self._backend, Fixed):
            self._backend.check_fit(tpu._request)
        return attach(made.register(tpu), sys._getframe(1))

    def provision(
        self,
        shape: str | Shape,
        num_slices: int = 1,
        *,
        zone: str | None = None,
        name: str | None = None,
        **options: Unpack[ProvisionOptions],
    ) -> Slice:
        """Create the missing node pools or TPU VMs, and then do as `slice`. It is safe to interrupt and to run again.

        Args:
            shape: Such as `"v5e-16"` or `"v5p-4x4x8"`.
            num_slices: More than one makes a Multislice.
            zone: By default, that of the reservation or of the pools that exist, or one that has the machine type.
            name: The live job's.
            **options: Those of `slice`, and three more. `scale_to_zero=False` keeps idle machines.
                `move_back=True` lets GKE restart a job to move it up a list of capacities. `boot_disk` names a disk
                image on which the container image is preloaded.

        Raises:
            SliceUnavailable: A pool could not be created. The message says why, and what is left.

        Example:
            >>> tpu = cluster.provision("v5e-16", 2, capacity="spot")
        """
        check_keywords(options, ProvisionOptions)
        tpu = self._slice(shape, num_slices, zone, name, options)  # a bad option is refused before anything is made
        with_progress(lambda progress: provisioning(self._backend).provision(tpu._request, progress))
        return attach(made.register(tpu), sys._getframe(1))

    def plan(
        self,
        shape: str | Shape,
        num_slices: int = 1,
        *,
        zone: str | None = None,
        name: str | None = None,
        **options: Unpack[ProvisionOptions],
    ) -> Plan:
        """Show what `provision` would create. The plan's `gcloud` and `terraform` give the same for an admin.

        Example:
            >>> print(cluster.plan("v5e-16", 2, capacity="spot").terraform)
        """
        check_keywords(options, ProvisionOptions)
        return provisioning(self._backend).plan(self._slice(shape, num_slices, zone, name, options)._request)

    def install(self, *controllers: str | os.PathLike[str]) -> None:
        """Install what jobs need, and wait until it answers. That takes the rights of the cluster's admin.

        One that is newer, or was installed by other means, is left alone.

        Args:
            *controllers: `"jobset"`, which is the default, `"kueue"`, `"ray"` or `"lws"`. Or the path or URL of the
                manifest of one of them.

        Example:
            >>> cluster.install("jobset", "kueue")
        """
        if not isinstance(backend := self._backend, Installing):
            print(f"{backend.target} needs no controllers.")
        elif not all(isinstance(it, str | os.PathLike) and os.fspath(it).strip() for it in controllers):
            raise TpuError('Give each controller by its name, file or URL: cluster.install("jobset", "kueue")')
        else:
            with_progress(functools.partial(backend.install, [os.fspath(it) for it in controllers] or ["jobset"]))

    def delete(self) -> None:
        """Delete a cluster that `create_cluster` made, with its node pools and job records. Buckets stay.

        It is safe to interrupt and to run again.

        Raises:
            SliceBusy: A namespace still holds a job, a service, another workload or a volume claim.
        """
        if not isinstance(self._backend, Deleting):
            raise TpuError(
                f'Only a cluster that create_cluster made can be deleted, through "gke://...", and this is '
                f"{self._backend.target}. To end its jobs: [job.cancel() for job in cluster.jobs()]"
            )
        with_progress(self._backend.delete_cluster)

    def check(self) -> list[Check]:
        """What this cluster or account lacks. Each entry has a `name`, `ok`, `detail`, `cure` and `needed_for`.

        Example:
            >>> [check.cure for check in cluster.check() if check.ok is False]
        """
        return Checks(self._backend.check())

    def slices(self) -> list[SliceInfo]:
        """The slices that exist, and who holds each. On the local cluster a slice exists while a job runs on it.

        Each has a `name`, `shape`, `ready`, `job`, `owner`, `since`, `capacity`, `nodes`, `chip_hours` and `state`.
        """
        return Slices(self._backend.slices(), self._backend.target, self._backend.simulated)

    def jobs(self) -> list[Job]:
        """The live and detached jobs in this namespace, oldest first, with those that have ended lately.

        A name that has been used again is there once for each run. Each trial of a sweep is a job.

        Example:
            >>> [job.name for job in cluster.jobs() if job.status == "running"]
        """
        runs = [*self._backend.earlier_runs(), *self._backend.jobs()]
        jobs = [Job(self._backend, info) for info in runs if not info.sweep]
        trials = trials_in(self._backend, [info for info in runs if info.sweep])
        return sorted(jobs + trials, key=lambda job: job._info.created)

    def job(self, name: str) -> Job:
        """The latest job of this name, whichever kernel started it.

        Example:
            >>> cluster.job("overnight").result()
        """
        if info := self._backend.find(clean_name(name)):
            return Job(self._backend, info)
        jobs = self._backend.jobs()
        sweep, _, key = clean_name(name).rpartition("-")
        for trial in reversed(trials_in(self._backend, lanes_of(sweep, jobs)) if sweep.strip() else []):
            if trial._info.trial == key.lower():
                return trial
        close = difflib.get_close_matches(name, [job.name for job in jobs if not job.sweep], 1)
        advice = f"Did you mean {close[0]!r}?" if close else "cluster.jobs() lists those that there are."
        if lanes_of(name, jobs):
            advice = f"That is a sweep, and each of its trials is a job: cluster.sweep({name!r}).jobs"
        with contextlib.suppress(TpuError):  # no services here, or no right to see them
            if serving(self._backend).find(clean_name(name)):
                advice = f"That is a service: cluster.service({name!r}) has its logs(), and delete()."
        raise TpuError(f"There is no job named {name!r} in {self._backend.target}. {advice}")

    def sweep(self, name: str) -> Sweep:
        """The sweep of this name, whichever kernel started it.

        Example:
            >>> cluster.sweep("rates").results()
        """
        jobs = self._backend.jobs()
        if sweep := find_sweep(self._backend, clean_name(name), jobs):
            return sweep
        names = {job.sweep for job in jobs if job.sweep}
        advice = f"It has {listed(map(repr, names))}." if names else "tpu.sweep starts one."
        raise TpuError(f"There is no sweep named {name!r} in {self._backend.target}. {advice}")

    def services(self) -> list[Service]:
        """The services in this namespace, paused ones too.

        Example:
            >>> for service in cluster.services():
            ...     service.delete()
        """
        return Services(self._backend, self._backend.services.all() if isinstance(self._backend, Serving) else [])

    def service(self, name: str) -> Service:
        """The service of this name, whichever kernel made it."""
        if info := serving(self._backend).find(clean_name(name)):
            return Service(self._backend, info)
        names = [it.name for it in self.services()]
        advice = f"It has {listed(map(repr, names))}." if names else "tpu.serve makes one."
        raise TpuError(f"There is no service named {name!r} in {self._backend.target}. {advice}")

    def compare(self, *jobs_or_names: Job | Sweep | str | Iterable[Job | Sweep | str]) -> ComparisonView:
        """A view of several runs: their curves overlaid, the inputs that differ, and their values, time and cost.

        Args:
            *jobs_or_names: Jobs or sweeps, or their names, or lists of those.

        Example:
            >>> cluster.compare("baseline", "wider")
        """
        from tpu_nb._views.live.views import ComparisonView

        given = [it for some in jobs_or_names for it in (some if isinstance(some, list | tuple) else [some])]
        if not given or not all(isinstance(it, Job | Sweep | str) for it in given):
            raise TpuError('compare takes jobs or sweeps, or their names: cluster.compare("baseline", "wider")')
        found = [self._named(it) if isinstance(it, str) else it for it in given]
        if len(found) == 1 and isinstance(found[0], Sweep):
            return found[0]._view()
        jobs = [job for it in found for job in (it.jobs if isinstance(it, Sweep) else [cast(Job, it)])]
        return ComparisonView(Compared(list(dict.fromkeys(jobs))))

    def _named(self, name: str) -> Job | Sweep:
        is_a_job = self._backend.find(clean_name(name))
        return (None if is_a_job else find_sweep(self._backend, name, self._backend.jobs())) or self.job(name)

    def _slice(
        self, shape: str | Shape, num_slices: int, zone: str | None, name: str | None, options: Options
    ) -> Slice:
        parsed = Shape.parse(shape)
        if isinstance(self._backend, Fixed):
            self._backend.check_options(options)
        if isinstance(shape, str) and num_slices == 1 and isinstance(self._backend, Slicing):
            parsed = self._backend.fit(parsed)
        check_multislice(parsed, num_slices)
        request = pool_request(parsed, num_slices, zone, options, not isinstance(self._backend, Fixed))
        return Slice(self._backend, request, None if name is None else clean_name(name), options)
