"""Slice: the hosts that a notebook works on."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import posixpath
import types
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from tpu_nb._api import post_mortem
from tpu_nb._api.detached import Code, SubmitOptions, Word, checked_inputs, checked_retries, program_of, resume_advice
from tpu_nb._api.grid import Grid, check_use, plan_trials, points_of
from tpu_nb._api.job import Job
from tpu_nb._api.options import (
    Options,
    check_keywords,
    check_timeout,
    in_current_folder,
    patterns,
    spec_fields,
    working_folder,
)
from tpu_nb._api.pyproject import read_packages
from tpu_nb._api.rounds import start_round
from tpu_nb._api.sweep import Sweep
from tpu_nb._api.traces import show_profile
from tpu_nb._backends.base import Backend, exporting, find_again, provisioning
from tpu_nb._hardware import Shape, slices_label
from tpu_nb._manifests.secret import TaskTooLarge
from tpu_nb._model.records import JobInfo
from tpu_nb._model.snapshots import HealthSnapshot
from tpu_nb._model.spec import JobSpec, Manifest, PoolRequest
from tpu_nb._monitor.watch import Source, Watch
from tpu_nb._protocol import facts, wire, workloads
from tpu_nb._protocol.contract import TRACE_NAME
from tpu_nb._protocol.names import clean_name, fresh_name
from tpu_nb._protocol.wording import a_or_an
from tpu_nb._session.background import Cell
from tpu_nb._session.call import Call, notice, with_progress
from tpu_nb._session.cells import Result
from tpu_nb._session.hints import hints_for
from tpu_nb._session.inputs import digest
from tpu_nb._session.landing import path_text
from tpu_nb._session.selection import largest_parts
from tpu_nb._session.session import Session
from tpu_nb._session.step import Step, check_hosts, check_names, check_path, make_step
from tpu_nb._session.task import Program, Task, is_notebook, make_task
from tpu_nb._session.workdir import Workdir
from tpu_nb._views.files import Files
from tpu_nb._views.ipython import current_shell
from tpu_nb.errors import RemoteError, TpuError

if TYPE_CHECKING:
    from tpu_nb._views.live.views import HealthView, TopologyView

_ENDED_UNSEEN = "Its variables are gone. The next cell raises HostLost to say so, and the one after starts a new job."


class Slice:
    """One or more identical TPU slices, used together. `cluster.slice` makes one.

    Leaving a `with` block stops its live job.

    Example:
        >>> with tpu_nb.connect().slice("v5e-16") as tpu:
        ...     tpu.run("print('hello')")
        [hosts 0-3] hello
    """

    def __init__(self, backend: Backend, request: PoolRequest, name: str | None, options: Options) -> None:
        self._request = request
        self._shape = request.shape
        self._num_slices = request.num_slices
        self._name = name
        with in_current_folder():
            self._fields = fields = spec_fields(options, name is not None)
            packages, root = read_packages(options.get("pip")), working_folder(options)
        self._workdir = Workdir(
            root, fields["storage"], fields["mounts"], patterns("include", options.get("include")), packages.projects
        )
        fields.update(capacity=request.capacity, zone=request.zone, network=request.network, dynamic=request.dynamic)
        fields.update(move_back=request.move_back, boot_disk=request.boot_disk)
        fields.update(pip=tuple(packages.requirements), constraints=tuple(packages.constraints))
        fields["folder"] = self._workdir.start_folder
        if "PYTHONPATH" in fields["env"]:
            fields["env"]["PYTHONPATH"] = self._workdir.as_on_hosts(fields["env"]["PYTHONPATH"])
        self._session = Session(backend, self._live_spec, self._workdir, fields["stall_after"])
        self._cells = itertools.count(1)
        self._advised_of: str | None = None  # the live job whose stored files the user has been told of

    @property
    def shape(self) -> Shape:
        """The shape of each slice."""
        return self._shape

    @property
    def num_slices(self) -> int:
        """More than one makes a Multislice."""
        return self._num_slices

    @property
    def job(self) -> Job | None:
        """The live job, or None while there is none."""
        info = self._session.job
        return Job(self._backend, info) if info else None

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        setup: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        profile: bool = False,
        hosts: Iterable[int] | None = None,
    ) -> Result:
        """Run source text on every host, and show its output as it is printed. Variables stay for the next cell.

        Args:
            code: Python, with IPython's magics and `!` commands.
            timeout: Seconds for the whole call, with any wait for the job to start. Then the cell is interrupted.
            setup: Records the cell under this name if it succeeds. Setup cells replay after a restart, and before
                detached code.
            inputs: Variables to set first, as `push` does. A setup cell is recorded with them.
            outputs: Variables to `pull` afterwards. They are in the result's `outputs`.
            profile: Saves a trace from every host in `tpu_profiles/`, and shows a summary.
            hosts: Runs it only on these, so it can have no collective. The `outputs` come from the first of them.

        Raises:
            RemoteError: The code raised on some host, or hosts are stuck in an earlier cell.
            HostLost: A host died, and the variables are gone.
            WaitTimeout: `timeout` ran out.

        Example:
            >>> tpu.run("import jax; print(jax.device_count())").stdout[0]
            [hosts 0-3] 16
            '16\\n'
        """
        self._session.background.raise_news()
        outputs, step = check_names(outputs), self._step(code, inputs, setup, profile, hosts)
        with Call(check_timeout(timeout)) as call:
            return self._run(step, outputs, call)

    def start(
        self,
        code: str,
        *,
        timeout: float | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        hosts: Iterable[int] | None = None,
    ) -> Cell:
        """As `run`, but it returns at once. The output goes on under the notebook cell that made this call.

        Meanwhile `pull`, `download` and the views work, and other cells wait. If it fails and nobody waits for it,
        the next call raises its error.

        Example:
            >>> training = tpu.start("for step in range(1000): state = train(state)")
            >>> params = tpu.pull("state.params")
            >>> training.wait()
        """
        self._session.background.raise_news()
        step = self._step(code, inputs, None, False, hosts).snapshot()
        work = functools.partial(self._run, step, check_names(outputs))
        return self._session.background.start(step.work["label"], work, check_timeout(timeout))

    def debug(self, host: int | None = None) -> None:
        """Open IPython's debugger in the frame where the last cell failed. `%debug` does the same.

        Args:
            host: By default, the first that raised. At the prompt, `host 2` switches to another.
        """
        self._session.background.tell_news(ending=False)
        self._session.debug(None if host is None else check_hosts([host], self._hosts)[0])

    def push(self, /, **values: Any) -> None:
        """Set variables on every host.

        Example:
            >>> tpu.push(batch=np.ones((16, 128)), rate=0.1)
        """
        self._session.background.raise_news()
        with Call() as call:
            self._session.run(make_step("push", values), call)

    def pull(self, name: str, *, each: bool = False) -> Any:
        """Fetch a variable. It works while hosts are stuck, and while a cell runs: a loop is paused between two steps.

        JAX arrays come back whole, as NumPy, wherever they are in the value. So do PyTorch's DTensors, as tensors if
        the notebook has torch. Anything else comes from JAX process 0, or rank 0.

        Args:
            name: The variable, or a part of it: `"state.params"`, `"layers[0].w"`.
            each: Return a list with every host's value or, with `framework="torch"`, every rank's.

        Example:
            >>> params = tpu.pull("params")
        """
        self._session.background.raise_news()
        name = check_path(name)
        values = [values[name] for values in self._session.pull([name], each)]
        return values if each else values[0]

    def upload(self, local: str | os.PathLike[str], remote: str | os.PathLike[str] | None = None) -> None:
        """Copy a file or a folder, of any size, to every host of the live job.

        Args:
            local: Its path here.
            remote: Its path there, from the working folder. By default, its own name.

        Example:
            >>> tpu.upload("~/data/tokens.bin", "data/")
        """
        self._session.background.raise_news()
        source = Path(path_text("local", local)).expanduser()
        name = os.path.basename(os.path.abspath(source))
        target = name if remote is None else path_text("remote", remote)
        if source.is_file() and (target.endswith("/") or posixpath.basename(target) in (".", "..")):
            target = posixpath.join(target, name)
        if target.startswith(("/", "~/")) or Path(posixpath.normpath(target)).parts.count("..") > self._workdir.height:
            raise TpuError(
                f"{target!r} lies outside the hosts' working folder. Give a path inside it, such as {name!r}."
            )
        self._session.upload(source, target)

    def download(
        self, remote: str | os.PathLike[str], local: str | os.PathLike[str] | None = None, *, host: int = 0
    ) -> Path:
        """Copy a file or a folder from one host of the live job, and return where it is now.

        Args:
            remote: Its path there, from the working folder.
            local: Its path here. By default, its own name in the current folder.
            host: The one to take it from.

        Example:
            >>> tpu.download("plots/loss.png")
            PosixPath('loss.png')
        """
        self._session.background.raise_news()
        return self._session.download(check_hosts([host], self._hosts)[0], path_text("remote", remote), local)

    def files(self) -> Files:
        """What the hosts get of the working folder, and what is left out and why. Nothing is started or sent.

        Example:
            >>> tpu.files().left_out
            {'data/': 'is listed in .gitignore'}
        """
        sent, left_out = self._workdir.sent_and_left_out()
        return Files(sent, {name: reason.value for name, reason in left_out.items()})

    def interrupt(self) -> None:
        """Stop the running cell, and keep the variables. Hosts that cannot stop are named."""
        self._session.background.tell_news(ending=True)
        self._session.background.cancel_all()
        self._session.interrupt()

    def restart(self, keep: Iterable[str] = ()) -> None:
        """Start a fresh Python on the same hosts, and replay the setup cells.

        Args:
            keep: Variables to carry over, with their sharding. If one cannot be kept, nothing is restarted.

        Example:
            >>> tpu.restart(keep=["params"])
        """
        self._session.background.tell_news(ending=True)
        self._session.restart(check_names(keep))

    def stop(self) -> None:
        """End the live job and free its slice. Its log and curves stay, and a later cell starts a new live job."""
        self._session.background.tell_news(ending=True)
        self._session.background.cancel_all()
        self._session.stop()

    def deprovision(self) -> None:
        """Stop the live job, and remove what `provision` made for this shape and capacity. Nothing else is removed.

        Raises:
            SliceBusy: Another job runs there or waits for it. Nothing was stopped or removed.
        """
        provisioner = provisioning(self._backend)
        with_progress(lambda progress: provisioner.deprovision(self._request, self._session.job, self.stop, progress))

    def submit(
        self,
        code: Code,
        *,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        retries: int = 0,
        files: Sequence[str] = (),
        args: Sequence[Word] = (),
    ) -> Job:
        """Start a detached job, which runs to its end with no notebook.

        Args:
            code: Source text, which runs after the setup cells; the `Path` of a script or a notebook; or a command
                such as `["python", "-m", "train"]`, which must call `jax.distributed.initialize()` itself.
            name: For `cluster.job(name)`.
            inputs: Variables to set first.
            outputs: The variables that `job.result()` returns.
            retries: How often to start again when the code fails. Losing a host to the cluster does not count.
            files: Patterns of files that host 0 leaves in the working folder, to keep for `job.download`.
            args: What a script finds in `sys.argv[1:]`. Numbers and paths become text.

        Example:
            >>> job = tpu.submit("y = x + 1", inputs={"x": 1}, outputs=["y"])
            >>> job.result()
            {'y': 2}
        """
        self._session.background.raise_news()
        program = program_of(code, outputs, {"inputs": inputs, "files": files, "args": args})
        spec, task = self._detached_spec(program, name, retries, workloads.DETACHED)
        self._warn_of_names(program, task)
        job = self._start(spec)._launched()
        live = self._session.connector.latest
        is_news = (live and live.uid) != self._advised_of or any("storage" in source for source in task.sources)
        if is_news and (advice := resume_advice(self._backend, live, job._info, task.sources)):
            self._advised_of = live.uid if live else None
            notice(advice)
        return job

    def sweep(
        self,
        code: Code,
        grid: Grid,
        *,
        name: str | None = None,
        outputs: Iterable[str] = (),
        parallel: int = 1,
        **submit_options: Unpack[SubmitOptions],
    ) -> Sweep:
        """Run the code once for each point of a grid, as detached jobs. The cluster queues them, with no notebook.

        Each trial gets a fresh Python, with its point's values as variables. One that fails does not stop the others.

        Args:
            code: As for `submit`. In a command, and in a script's `args`, `"{rate}"` stands for a trial's `rate`.
            grid: A dict of lists, for all their combinations, or a list of dicts. It can have 1,000 points.
            name: For `cluster.sweep(name)`. Run again under its name, a sweep does only what has not succeeded.
            outputs: The variables of each trial that `results()` gives.
            parallel: How many trials may run at once, each on a slice of its own.
            **submit_options: `inputs`, which all trials share, and `retries`, `files` and `args`, as for `submit`.

        Example:
            >>> sweep = tpu.sweep("loss = train(rate)", {"rate": [0.1, 0.01]}, name="rates", outputs=["loss"])
            >>> pandas.DataFrame(sweep.results())
        """
        self._session.background.raise_news()
        check_keywords(submit_options, SubmitOptions)
        if isinstance(parallel, bool) or not isinstance(parallel, int) or parallel < 1:
            raise TpuError(f"parallel must be how many trials may run at once, from 1 up, not {parallel!r}.")
        points, program = points_of(grid), program_of(code, outputs, submit_options)
        name = fresh_name("sweep") if name is None else clean_name(name)
        spec, task = self._detached_spec(program, name, submit_options.get("retries", 0), workloads.DETACHED, True)
        varied = dict.fromkeys(name for point in points for name in point)
        placeholders = check_use(varied, program, task, has_our_python=spec.image is None)
        ingredients = [task.digest, str(self._shape), self._num_slices, spec.image, spec.pip]
        plan = plan_trials(name, points, placeholders, digest(ingredients)[:16])
        self._warn_of_names(program, task, varied)
        hints = functools.partial(hints_for, workdir=self._workdir)
        return start_round(self._backend, spec, plan, parallel, self._start, hints)

    def submit_ray(
        self,
        code: Code,
        *,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        retries: int = 0,
    ) -> Job:
        """As `submit`, but the code runs once, as a Ray driver with the slice's hosts as its nodes.

        On Kubernetes it needs KubeRay. The driver runs on host 0, and leaves the chips to Ray's workers.

        Example:
            >>> job = tpu.submit_ray("import ray; ray.init(); chips = ray.cluster_resources()['TPU']", outputs="chips")
            >>> job.result()
            {'chips': 16.0}
        """
        program = program_of(code, outputs, {"inputs": inputs})
        spec, task = self._detached_spec(program, name, retries, workloads.RAY)
        self._warn_of_names(program, task)
        return self._start(spec)

    def serve(
        self,
        what: str | os.PathLike[str] | Job | Sequence[Word],
        *,
        name: str | None = None,
        args: Sequence[Word] = (),
        port: int | None = None,
        replicas: int | tuple[int, int] = 1,
        fallback: str | None = None,
        ray: bool = False,
        dry_run: bool = False,
    ) -> Any:
        """Serve a model with vLLM, or run another server. Each replica takes one slice of this shape.

        It returns a `Service` at once. That outlives the notebook, and pauses after this slice's `idle_timeout` with
        no request. Serving a name again updates it.

        Args:
            what: A model's name on Hugging Face; its `gs://` or `pvc://` folder; or a job, whose storage holds it. Or
                a command as a list, which starts in the working folder.
            name: For `cluster.service(name)`. By default, it is made from `what`.
            args: Further flags, for vLLM or for the command.
            port: On which the command listens.
            replicas: A number, or `(least, most)` to scale with the requests that wait.
            fallback: The GPUs to serve from while no TPUs can be had, such as `"nvidia-l4"` or `"nvidia-l4:2"`.
            ray: `what` is the import path of a Ray Serve application.
            dry_run: Make nothing, and return the Kubernetes objects, with their secrets redacted.

        Example:
            >>> service = tpu.serve("Qwen/Qwen3-4B", args=["--max-model-len=4096"])
            >>> service.wait()
        """
        from tpu_nb._api import serve

        options = {"name": name, "args": args, "port": port, "replicas": replicas, "fallback": fallback, "ray": ray}
        spec = serve.service_spec(self._spec, self._workdir, what, **options)
        return serve.dry_run(self._backend, spec) if dry_run else serve.start(self._backend, spec)

    def manifest(
        self,
        code: Code | None = None,
        *,
        name: str | None = None,
        inputs: Mapping[str, Any] | None = None,
        outputs: Iterable[str] = (),
        retries: int = 0,
        ray: bool = False,
    ) -> Manifest:
        """The Kubernetes objects of the live job or, given `code`, of `submit`; with `ray`, of `submit_ray`.

        Secrets are redacted. It creates nothing, and works for every shape, on Kubernetes and the local cluster.

        Example:
            >>> print(yaml.safe_dump_all(tpu.manifest(Path("train.py"))))
        """
        if code is not None:
            workload = workloads.RAY if ray else workloads.DETACHED
            spec, _ = self._detached_spec(program_of(code, outputs, {"inputs": inputs}), name, retries, workload)
            return exporting(self._backend).manifest(spec)
        if name or inputs or outputs or retries or ray:
            raise TpuError("name, inputs, outputs, retries and ray belong to a detached job. Give its code too.")
        return exporting(self._backend).manifest(self._live_spec())

    def health(self) -> HealthView:
        """A view of the live job's hosts: their nodes and pods, what each is doing and on which line, and its use."""
        from tpu_nb._views.live.views import HealthView

        watch = Watch(self._backend, self._job_now)

        def read() -> HealthSnapshot:
            health = watch.health()
            return dataclasses.replace(health, note=_ENDED_UNSEEN) if health.job and health.job.ended else health

        return HealthView(Source(read, watch.close))

    def topology(self, of: str | None = None, *, color: str = "host") -> TopologyView:
        """A view of the chips, hosts and links.

        Args:
            of: The name of an array or a mesh on the hosts, to show which chip holds which part. Dots and
                brackets reach into objects, dicts and lists: `"params.layers[0].w"`.
            color: `"host"`, `"health"`, `"hbm"` or `"duty"`.

        Example:
            >>> tpu.topology(of="weights")
        """
        from tpu_nb._views.live.views import TopologyView
        from tpu_nb._views.topology import COLORS, TopologySnapshot

        if (color := str(color).strip().lower()) not in COLORS:
            raise TpuError(f"color must be one of {', '.join(map(repr, COLORS))}, not {color!r}.")
        if of is not None and not isinstance(of, str):
            given = a_or_an(type(of).__name__)
            raise TpuError(f'of= takes the name of a variable on the hosts, such as "params", not {given}.')
        watch = Watch(self._backend, self._job_now)

        def read() -> TopologySnapshot:
            layout, caption = None, ""
            try:
                layout = watch.layout(of.strip()) if of else None
            except TpuError as error:  # it goes with a host that dies, which is just when the colours matter
                caption = str(error)
            health = watch.health()
            return TopologySnapshot(self._shape, self._num_slices, health.simulated, caption, health.hosts, layout)

        if of:
            with contextlib.closing(watch):
                watch.layout(of.strip())  # so that a wrong name raises here
        return TopologyView(Source(read, watch.close), color)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        what = slices_label(self._shape, self._num_slices)
        return f"<Slice {what} on {self._backend.target}{', simulated' if self._backend.simulated else ''}>"

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        from tpu_nb._views.dated import dated
        from tpu_nb._views.topology import TopologySnapshot, topology_bundle

        job = self._session.job
        caption = f"live job {job.name}" if job else ""
        return dated(topology_bundle(TopologySnapshot(self._shape, self._num_slices, self._backend.simulated, caption)))

    @property
    def _backend(self) -> Backend:
        return self._session.connector.backend

    @property
    def _hosts(self) -> int:
        return self._shape.hosts * self._num_slices

    def _step(
        self, code: str, inputs: Mapping[str, Any] | None, setup: str | None, profile: bool, hosts: Iterable[int] | None
    ) -> Step:
        work = facts.Work(code=code)
        if setup is not None:
            if not isinstance(setup, str) or not setup.strip():
                raise TpuError(f'setup must be a name for the cell, such as "model", not {setup!r}.')
            if profile:
                raise TpuError("profile traces one run, so it cannot go with setup. Leave one out.")
            work["setup"] = setup.strip().casefold()
        if hosts is not None and len(chosen := check_hosts(hosts, self._hosts)) < self._hosts:
            if profile:
                raise TpuError("profile compares all hosts, so it cannot go with hosts. Leave one out.")
            work["hosts"] = wire.to_ranges(chosen)
        if profile:
            work["profile"] = True
        return make_step(self._cell_label(), checked_inputs(inputs), **work)

    def _run(self, step: Step, outputs: list[str], call: Call) -> Result:
        try:
            result = self._session.run(step, call, outputs)
        except RemoteError as error:
            post_mortem.offer(error, self.debug)
            raise
        call.status.close()
        if "profile" in step.work:
            traces = [it[TRACE_NAME] for it in self._session.pull([TRACE_NAME], each=True)]
            show_profile(traces, self._hosts, self._backend.simulated)
        leader = step.work["hosts"][0][0] if "hosts" in step.work else None
        return dataclasses.replace(result, outputs=self._session.pull(outputs, False, leader)[0]) if outputs else result

    def _start(self, spec: JobSpec) -> Job:
        try:
            info = self._backend.start(spec)
        except TaskTooLarge as error:
            found = self._workdir.listing.found
            raise TpuError(f"{error}\n{largest_parts(found)}" if found else str(error)) from None
        return Job(self._backend, info, functools.partial(hints_for, workdir=self._workdir))

    def _job_now(self) -> JobInfo | None:
        return find_again(self._backend, job) if (job := self._session.last_job) else None

    def _take_place_of(self, new: Slice) -> bool:
        """Does so, if that was asked for in the same words and its cluster has our live job."""
        job = self._session.job
        if not job or not self._is_like(new):
            return False
        if not (now := find_again(new._backend, job)) or now.ended:
            return False
        self._session.connector.switch_backend(new._backend)
        notice(
            f"This cell has run before, so it gets its live job {job.name!r} back. For a new one, call stop() first."
        )
        return True

    def _is_like(self, other: Slice) -> bool:
        with contextlib.suppress(ValueError):  # a patch may hold an array
            return self._as_asked() == other._as_asked()
        return False

    def _as_asked(self) -> object:
        patch = self._fields["patch"]
        if isinstance(patch, types.FunctionType):  # which a cell defines anew each time
            patch = patch.__code__, patch.__defaults__, patch.__closure__
        files = self._workdir.find(), self._workdir.include
        return self._request, self._name, self._fields | {"patch": patch}, files

    def _cell_label(self) -> str:
        """In a notebook, the number beside the cell."""
        shell = current_shell()
        if shell is None:
            return f"Cell {next(self._cells)}"
        # execution_count moves on before the cell in some IPython versions, and after it in others.
        return f"Cell {len(shell.history_manager.input_hist_raw) - 1 or next(self._cells)}"

    def _live_spec(self) -> JobSpec:
        return self._spec(self._name or fresh_name("live"), self._name is not None)

    def _spec(self, name: str, named: bool, **detached: Any) -> JobSpec:
        owner = self._backend.user()
        return JobSpec(name, named, self._shape, self._num_slices, owner=owner, **self._fields, **detached)

    def _detached_spec(
        self, program: Program, name: str | None, retries: int, workload: workloads.Workload, for_trials: bool = False
    ) -> tuple[JobSpec, Task]:
        retries = checked_retries(retries)
        task = make_task(
            program,
            label=self._cell_label(),
            setups=self._session.setups.steps(),
            workdir=self._workdir,
            init_jax=self._fields["init_jax"],
            hosts=self._hosts,
            framework=self._fields["framework"],
            ray_on=self._shape if workload is workloads.RAY else None,
            for_trials=for_trials,
        )
        spec = self._spec(
            fresh_name("job") if name is None else clean_name(name),
            name is not None,
            workload=workload,
            task=task.stored,
            retries=retries,
            has_outputs=bool(program.outputs),
            preloads=is_notebook(program.code) or not isinstance(program.code, os.PathLike),  # a script imports it
        )
        return spec, task

    def _warn_of_names(self, program: Program, task: Task, varied: Iterable[str] = ()) -> None:
        shell = current_shell()
        own = {name: it for name, it in shell.user_ns.items() if name[:1] != "_"} if shell else {}
        given, in_setups = [*program.inputs, *varied], self._session.setups.inputs()
        for text in self._session.past_cells.warnings(task.sources, given, own, in_setups):
            notice(text)
