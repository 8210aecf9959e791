"""What is listed here must keep working in every later release. Add to it sparingly, and remove nothing."""

import dataclasses
import inspect
import pydoc

import pytest
from IPython.core.error import UsageError

import tpu_nb
from tpu_nb import errors, host
from tpu_nb._api.estimate import Estimate
from tpu_nb._api.logs import Logs
from tpu_nb._api.magic import TpuMagics
from tpu_nb._api.offers import Offer
from tpu_nb._api.options import Options, ProvisionOptions
from tpu_nb._model.records import Check, JobStatus, LogLine, Metric, Phase, SliceInfo, Usage
from tpu_nb._plans import Plan
from tpu_nb._views.files import Files
from tpu_nb._views.live.views import ComparisonView, HealthView, TopologyView

SUBMIT = "name=None, inputs=None, outputs=(), retries=0"
PROVISION = "(shape, num_slices=1, *, zone=None, name=None, **options)"
SURFACE = {
    tpu_nb: """Cell; Cluster; Job; Result; Service; Shape; Slice; Sweep; errors
        connect(target=None, *, namespace=None, kubeconfig=None, credentials=None)
        create_cluster(target, *, autopilot=False, bucket=None, dry_run=False); offers(shape, *, project=None)
        estimate(shape, num_slices=1, *, params, batch_tokens)""",
    host: """count; index; mesh(ici=None, dcn=None); report(**numbers); should_stop(step); storage
        storage_of(name)""",
    errors: "HostLost; RemoteError; ShapeError; SliceBusy; SliceUnavailable; TpuError; WaitTimeout",
    tpu_nb.Cluster: f"""slice(shape=None, num_slices=1, *, name=None, **options)
        provision{PROVISION}; plan{PROVISION}
        check(); slices(); jobs(); job(name); sweep(name); compare(*jobs_or_names); install(*controllers); delete()
        services(); service(name)""",
    tpu_nb.Slice: f"""shape; num_slices; job
        run(code, *, timeout=None, setup=None, inputs=None, outputs=(), profile=False, hosts=None)
        start(code, *, timeout=None, inputs=None, outputs=(), hosts=None); debug(host=None)
        upload(local, remote=None); download(remote, local=None, *, host=0)
        push(**values); pull(name, *, each=False); interrupt(); restart(keep=()); stop(); deprovision()
        submit(code, *, {SUBMIT}, files=(), args=()); submit_ray(code, *, {SUBMIT})
        sweep(code, grid, *, name=None, outputs=(), parallel=1, **submit_options)
        serve(what, *, name=None, args=(), port=None, replicas=1, fallback=None, ray=False, dry_run=False)
        manifest(code=None, *, {SUBMIT}, ray=False)
        files(); health(); topology(of=None, *, color='host')""",
    tpu_nb.Job: """name; status; wait(timeout=None); result(); history(); metrics(); health(); cancel(); forward(port)
        storage; download(remote, local=None); notebook(path); usage(price=None)
        logs(*, follow=False, host=None, slice=None, grep=None, since=None)
        log_filter(host=None, slice=None); logs_url(host=None, slice=None)""",
    tpu_nb.Shape: """parse(text, *, chips_per_host=None)
        generation; topology; chips; hosts; chips_per_host; devices; machine_type; accelerator; wraps""",
    tpu_nb.Sweep: "name; jobs; wait(timeout=None); cancel(); results()",
    tpu_nb.Service: "name; status; url; wait(timeout=None); logs(); scale(n); delete()",
    Usage: "chip_hours; cost; goodput; seconds; note",
    ComparisonView: "refresh(); close()",
    tpu_nb.Cell: "done; wait(timeout=None); interrupt()",
    tpu_nb.Result: "stdout; stderr; outputs",
    Estimate: "hbm_per_chip; fits; intensity; min_batch_tokens; hides_dcn; mesh",
    Plan: "gcloud; terraform; manifests",
    Offer: "zone; capacity; price; quota",
    Check: "name; ok; detail; cure; needed_for",
    SliceInfo: "name; shape; ready; job; owner; since; capacity; nodes; chip_hours; state",
    Phase: "time; name; attempt; cause",
    Metric: "time; name; value; source; unit; host; step; run",
    LogLine: "time; host; stream; text; error; trial; rank",
    Logs: "",
    HealthView: "refresh(); close()",
    TopologyView: "refresh(); close()",
}


def described(owner, name):
    member = vars(owner).get(name) if owner is host else getattr(owner, name, None)  # reading host.storage raises
    if not inspect.isroutine(member):
        return name
    parameters = inspect.signature(member).parameters.values()
    bare = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


@pytest.mark.parametrize("owner", SURFACE, ids=lambda owner: owner.__name__)
def test_names_and_signatures(owner):
    names = list(getattr(owner, "__all__", dir(owner)))
    if dataclasses.is_dataclass(owner):
        names += [field.name for field in dataclasses.fields(owner)]
    found = {described(owner, name) for name in names if not name.startswith("_")}
    assert found == {entry.strip() for line in SURFACE[owner].splitlines() for entry in line.split(";")}


def test_options():
    assert " ".join(Options.__annotations__) == (
        "capacity image pip env workdir include storage mounts service_account queue priority network dynamic_slicing "
        "idle_timeout orphan_timeout stall_after time_limit end_hangs price init_jax framework patch"
    )
    assert ProvisionOptions.__annotations__.keys() - Options.__annotations__.keys() == {
        "scale_to_zero",
        "move_back",
        "boot_disk",
    }


def test_files():
    assert vars(Files({}, {})).keys() == {"sent", "left_out"}


def test_statuses():
    assert list(JobStatus) == ["queued", "pending", "running", "succeeded", "failed", "cancelled"]


def test_errors():
    assert all(issubclass(getattr(errors, name), errors.TpuError) for name in errors.__all__)
    assert issubclass(errors.ShapeError, ValueError) and issubclass(errors.WaitTimeout, TimeoutError)
    assert vars(errors.RemoteError("", [1], [0])) == {"hosts": [1], "waiting": [0]}
    assert vars(errors.HostLost("", [1])) == {"hosts": [1]}


def test_flags_of_the_magic():
    flags = [flag for action in TpuMagics.tpu.parser._actions for flag in action.option_strings]
    assert flags == [
        "--on",
        "-i",
        "-o",
        "--setup",
        "--timeout",
        "--profile",
        "--detach",
        "--name",
        "--retries",
        "--background",
        "--hosts",
    ]


def test_a_flag_cannot_be_shortened():
    magics = TpuMagics.__new__(TpuMagics)
    assert vars(magics._parse("--timeout=5 -ia")).items() >= {"timeout": 5, "inputs": ["a"]}.items()
    with pytest.raises(UsageError, match="Did you mean --timeout"):
        magics._parse("--time 5")


def test_host_offers_none_of_its_imports_and_has_help_in_a_notebook():
    assert dir(host) == ["mesh", "report", "should_stop", "storage_of"]
    assert "should_stop(step" in pydoc.plain(pydoc.render_doc(host))
