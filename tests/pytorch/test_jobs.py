"""Detached jobs, and what a host needs."""

import sys

import nbformat
import pytest

from tests.notebooks import NOTEBOOKS, execute, text_of
from tests.places import CPU, eventually, in_background
from tests.pytorch import software
from tests.pytorch.conftest import BASICS, torch_slice
from tpu_nb.errors import RemoteError, TpuError

pytestmark = pytest.mark.slow

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
dist.all_reduce(total := torch.tensor(int(os.environ["RANK"])))
print("total", int(total))
dist.destroy_process_group()
"""


@pytest.mark.timeout(900)
def test_the_tutorial_on_kubernetes_with_a_real_eviction(kube, tmp_path, monkeypatch):
    kube.testbed.bucket("torch-runs")
    kube.testbed.regroup({"pool": "2x4"})
    notebook = nbformat.read(NOTEBOOKS / "10-pytorch.ipynb", 4)
    last = notebook.cells[-2]
    signalled = 'os.kill(int(os.environ["TPU_NB_SUPERVISOR"]), signal.SIGTERM)'
    assert signalled in last.source
    wait = "print('evict me')\n        while not sys.modules['tpu_nb._worker.frameworks.torch.joining'].told_to_stop:"
    last.source = "import sys\n" + last.source.replace(signalled, f"{wait} time.sleep(0.1)")
    last.source = last.source.replace("TRAINING,", "TRAINING, name='evicted',")
    nbformat.write(notebook, tmp_path / "evicted.ipynb")
    for name, value in (software.variables() | kube.variables).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "run").mkdir()
    options = {"cluster": kube.target, "env": CPU | software.variables(kube), "storage": "gs://torch-runs"}
    run = in_background(execute, tmp_path / "evicted.ipynb", tmp_path / "run", **options)

    def has_asked():
        jobs = [job for job in kube.cluster.jobs() if job.name == "evicted" and job.status == "running"]
        return run.done() or (jobs and list(jobs[0].logs(grep="evict me")))

    eventually(has_asked, 400)
    if not run.done():
        kube.testbed.evict(kube.namespace, kube.pod(kube.cluster.job("evicted"), 1)["metadata"]["name"])
    text = text_of(run.result())
    assert "Resumed at step 6. The same loss as one process: True" in text and "False" not in text


def test_a_torchrun_script_runs_unchanged(place, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    tpu = torch_slice(place, "v5e-16" if place.testbed else "v5e-8", workdir=tmp_path)
    ranks = 4 * tpu.shape.hosts
    for code in (tmp_path / "train.py", ["python", "train.py"])[: 1 if place.testbed else 2]:
        job = tpu.submit(code)
        job.wait()
        lines = sorted((line.rank, line.host, line.text) for line in job.logs(grep="total"))
        assert lines == [(rank, rank // 4, f"total {sum(range(ranks))}") for rank in range(ranks)]


def test_a_detached_job_gives_dtensors_whole_and_names_the_rank_that_failed(local):
    tpu = torch_slice(local)
    assert tpu.submit(BASICS, outputs=["x"]).result()["x"].ravel().tolist() == list(range(32))
    with pytest.raises(RemoteError, match=r"rank 3 on host 0 raised ZeroDivisionError"):
        tpu.submit(f"{BASICS}1 / (rank - 3); total()").wait()


def test_a_notebook_with_torch_pushes_and_pulls_tensors(local):
    code = f"""
        import torch
        tpu = cluster.slice("v5e-4", framework="torch", env={software.variables()!r}, workdir=None)
        half, model = (torch.arange(6) / 7).bfloat16(), torch.nn.Linear(2, 3).requires_grad_(False)
        tpu.push(half=half, model=model)
        tpu.run("half = half * 2")
        back = tpu.pull("model")
        print(torch.equal(tpu.pull("half"), half * 2), torch.equal(back.bias, model.bias), back.bias.requires_grad)
    """
    assert local.kernel(code, **software.variables()).communicate()[0].endswith("True True False\n")


def test_what_is_missing_is_refused_with_the_cure(local):
    with pytest.raises(TpuError, match=r"torch_xla', not 'tensorflow'"):
        local.slice(framework="tensorflow")
    with pytest.raises(TpuError, match=r'no torch.*pip=\["torch"\]'):
        local.slice("v5e-4", framework="torch").run("pass")
    with pytest.raises(TpuError, match=r'has torch 2\.13.*needs one of its own minor.*"torch==2\.9\.0"'):
        local.slice("v5e-4", framework="torch_xla", env=software.variables()).run("pass")
    with pytest.raises(TpuError, match="cannot join several hosts"):
        local.slice("v5e-8", framework="torch_xla", env=software.variables()).run("pass")


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="torch_xla has no build for this Python")
def test_torch_xla_on_one_host(local):
    tpu = local.slice("v5e-4", framework="torch_xla", env=software.variables(version=software.TORCH_XLA))
    tpu.run("""
        import sys, torch, torch_xla, torch_xla.runtime as xr, torch_xla.distributed.spmd as xs
        from tpu_nb import host
        x = torch.arange(35.0).reshape(5, 7).to("xla")
        xs.mark_sharding(x, host.mesh(ici={"a": 2, "b": 2}), ("a", "b"))
        state = {"twice": x * 2, "half": x.bfloat16(), "sum": x.sum()}
        is_lazy = lambda: torch_xla._XLAC._check_tensor_need_materialization([state["twice"]])
        before = is_lazy()
    """)
    seen = tpu.run("print(before, is_lazy(), xr.is_spmd(), xr.global_runtime_device_count())")
    assert seen.stdout == ["[True] [False] True 4\n"]
    state = tpu.pull("state")
    assert state["twice"].ravel().tolist() == list(range(0, 70, 2)) and state["sum"] == 595
    assert str(state["half"].dtype) == "bfloat16" and state["half"].ravel().tolist() == list(range(35))
    # mark_sharding itself imports JAX.
    assert tpu.run("print(sys.modules['jax._src.xla_bridge'].backends_are_initialized())").stdout == ["False\n"]
