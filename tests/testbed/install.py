"""Install and build what the cluster needs, once per machine, outside the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from os import environ
from pathlib import Path

from .util import digest, locked, run

HERE = Path(__file__).parent
CACHE = Path.home() / ".cache" / "tpu_nb-tests"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))

# Each package with a program of its own, so that a containerd from another source is left in place.
DEBIAN_PACKAGES = {
    "containerd": "containerd",
    "runc": "runc",
    "containernetworking-plugins": "/usr/lib/cni/bridge",
    "iproute2": "ip",
    "busybox-static": "busybox",
    "openssl": "openssl",
}
CONDA_PACKAGES = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd=3.4.16",
    "coredns=1.8.4",
]
GO_MOD = (HERE / "go.mod").read_text()
KUBERNETES = CACHE / f"kubernetes-{digest(*CONDA_PACKAGES)}"
JOBSET = CACHE / f"jobset-{digest(GO_MOD)}"
ADD_ONS = CACHE / f"add-ons-{digest(GO_MOD)}"
LWS = CACHE / f"lws-{digest(GO_MOD)}"
_IMPORTED_BY_PODS = ("jax.experimental.multihost_utils", "IPython", "optax", "flax.nnx", "orbax.checkpoint")
_KUBERAY = "github.com/ray-project/kuberay/ray-operator"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def prepare():
    with locked(CACHE / "install.lock"):
        install_debian_packages(DEBIAN_PACKAGES)
        with ThreadPoolExecutor() as pool:
            steps = [
                pool.submit(_once, KUBERNETES, "installing Kubernetes", _install_kubernetes),
                pool.submit(_once, JOBSET, "building the JobSet controller, which takes minutes", _build_jobset),
                pool.submit(_compile_packages, *_IMPORTED_BY_PODS),
            ]
        for step in steps:
            step.result()


def prepare_add_on(name):
    with locked(CACHE / "add-ons.lock"):
        if name == "lws":
            return _once(LWS, "building the LeaderWorkerSet controller", _build_lws)
        _once(ADD_ONS, "building Kueue and KubeRay, which takes minutes", _build_add_ons)
        _compile_packages("ray.train.v2.jax", "ray.dashboard.dashboard", "ray.dashboard.agent", "ray.scripts.scripts")


def program(name):
    return KUBERNETES / "bin" / name


def jobset_manifest():
    """What kustomize makes of the sources that the controller was built from."""

    def render(folder):
        module = Path(_go("list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/jobset").strip())
        (folder / "all.yaml").write_text(run(program("kubectl"), "kustomize", module / "config/default"))

    folder = CACHE / f"jobset-manifest-{digest(GO_MOD)}"
    with locked(CACHE / "install.lock"):
        _once(folder, "rendering JobSet's manifest", render)
    return folder / "all.yaml"


def download_wheels(requirements):
    """A folder with wheels of these requirements and of all that they depend on."""

    def download(folder):
        run(sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", folder, *requirements)

    folder = CACHE / f"wheels-{digest(sys.version, *sorted(requirements))}"
    with locked(CACHE / "wheels.lock"):
        _once(folder, f"downloading {' '.join(requirements)}", download)
    return folder


def _once(folder, doing, fill):
    """Fill a folder unless that was done to the end before."""
    if (folder / "complete").exists():
        return
    _say(doing)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    fill(folder)
    (folder / "complete").touch()


def _say(doing):
    sys.stderr.write(f"test cluster: {doing}\n")


def install_debian_packages(programs):
    missing = {package for package, name in programs.items() if not shutil.which(name)}
    # The pause image holds no libraries, and ldd succeeds only on a program that needs some.
    if "busybox-static" in programs.keys() - missing and not subprocess.call(
        ["ldd", shutil.which("busybox")], **_QUIET
    ):
        missing.add("busybox-static")
    if missing:
        _say(f"installing {', '.join(sorted(missing))}")
        apt = ["apt-get", "--yes", "--option", "DPkg::Lock::Timeout=300"]
        run(*apt, "update")
        run(*apt, "install", "--no-install-recommends", *missing, env=environ | {"DEBIAN_FRONTEND": "noninteractive"})


def _install_kubernetes(folder):
    _install_from_conda_forge(folder, CONDA_PACKAGES)


def _install_from_conda_forge(folder, packages):
    # In a process of its own, because rattler's threads should not live on in the tests.
    run(sys.executable, HERE / "conda_forge.py", folder, CACHE / "conda", *packages)


def _build_jobset(folder):
    _build(folder, "sigs.k8s.io/jobset", older_runtime=True)
    _copy_crds(folder / "jobset-crds", "sigs.k8s.io/jobset", "config/components/crd/bases")


def _build_add_ons(folder):
    _build(folder, "sigs.k8s.io/kueue/cmd/kueue", older_runtime=False)
    _copy_crds(folder / "kueue-crds", "sigs.k8s.io/kueue", "config/components/crd/bases")
    _build(folder, _KUBERAY, older_runtime=True)
    _copy_crds(folder / "kuberay-crds", _KUBERAY, "config/crd/bases")


def _build_lws(folder):
    _build(folder, "sigs.k8s.io/lws/cmd", older_runtime=True)
    _copy_crds(folder / "lws-crds", "sigs.k8s.io/lws", "config/crd/bases")


def _build(folder, package, older_runtime):
    """From one go.mod, so that Kubernetes' libraries compile once, and without optimising, which is quicker."""
    flags = ["-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w", "-o", folder]
    if older_runtime:  # JobSet and KubeRay do not compile with the controller-runtime that Kueue needs
        runtime = "sigs.k8s.io/controller-runtime"
        (folder / "older.mod").write_text(f"{GO_MOD}\nreplace {runtime} => {runtime} v0.22.5\n")
        shutil.copyfile(HERE / "go.sum", folder / "older.sum")
        flags.append(f"-modfile={folder / 'older.mod'}")
    _go("build", *flags, package)


def _copy_crds(folder, module, path):
    folder.mkdir()
    for file in (Path(_go("list", "-m", "-f", "{{.Dir}}", module).strip()) / path).glob("*.yaml"):
        shutil.copyfile(file, folder / file.name)


def _go(*arguments):
    return run(_find_go(), *arguments, cwd=HERE, env=environ | {"CGO_ENABLED": "0", "GOWORK": "off"})


def _find_go():
    minor = int(re.search(r"^go 1\.(\d+)", GO_MOD, re.MULTILINE)[1])
    if (go := shutil.which("go")) and int(re.search(r"go1\.(\d+)", run(go, "version", cwd="/"))[1]) >= minor:
        return go
    folder = CACHE / f"go-1.{minor}"
    _once(folder, "installing Go", lambda folder: _install_from_conda_forge(folder, [f"go-nocgo=1.{minor}"]))
    return folder / "bin" / "go"


def _compile_packages(*names):
    """Pods see the packages read-only, so without bytecode every one of them would compile JAX anew."""
    code = f"import sys; sys.dont_write_bytecode = False; import {', '.join(names)}"
    run(sys.executable, "-c", code, env=environ | {"JAX_PLATFORMS": "cpu"})
