"""`here`, with the notebook on a machine whose sysfs shows chips."""

import shutil
import subprocess
import textwrap

import pytest

import tpu_nb
from tests.places import ROOT, eventually, read_until, write_wheel
from tpu_nb.errors import SliceUnavailable

# As users' dumps of Colab's show them. The bounds claim four chips where there is one.
COLAB = "TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5e-1 TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 TPU_WORKER_HOSTNAMES=localhost"
KAGGLE = "TPU_SKIP_MDS_QUERY=1 ISTPUVM=1 TPU_PROCESS_ADDRESSES=local"


@pytest.fixture
def notebook(ssh, yard):
    shutil.copytree(ROOT / "tpu_nb", yard.shared / "tpu_nb")

    def start(chips, variables, code):
        yard.machines[0].give_chips("v5e", chips)
        (yard.shared / "notebook.py").write_text(
            "import os, tpu_nb\nCPU = {'JAX_PLATFORMS': 'cpu'}\n" + textwrap.dedent(code)
        )
        command = f"echo; {variables} python3 -u {yard.shared}/notebook.py 2>&1"
        return yard.machines[0].login(command, stdout=subprocess.PIPE, stdin=subprocess.PIPE)

    return start


def test_with_no_chips_it_points_to_local():
    with pytest.raises(SliceUnavailable, match=r'no TPU chips.*connect\("local"\)'):
        tpu_nb.connect(" Here ")


@pytest.mark.parametrize(
    ("chips", "variables"),
    [pytest.param(1, COLAB, marks=pytest.mark.core_on_machines), (8, KAGGLE)],
    ids=["Colab", "Kaggle"],
)
def test_its_own_chips_with_its_own_jax(notebook, yard, chips, variables):
    kernel = notebook(chips, variables, f"""
        import jax
        tpu = tpu_nb.connect("here").slice("v5e-{chips}", workdir=None, env=CPU)
        tpu.run("import jax, os; key = jax.random.key(0)")
        tpu.run("found = jax.device_count(), jax.__file__, os.environ['TPU_SKIP_MDS_QUERY']")
        assert tpu.pull("found") == ({chips}, jax.__file__, "1") and not list(tpu.job.logs(grep="install"))
        print(tpu, tpu.pull("key").device, jax.config.jax_platforms, "done")
        input()
        os.kill(os.getpid(), 9)
    """)  # fmt: skip
    output = read_until(kernel, "done")
    assert (
        f"<Slice v5e-{chips} on here>" in output and "cpu done" in output and "this kernel now runs on CPUs" in output
    )
    listening = yard.machines[0].as_root("ss", "-Hltn").splitlines()
    assert len(listening) > 3 and all("127.0.0.1" in line or ":22 " in line for line in listening)
    kernel.communicate("\n")
    eventually(lambda: not yard.leftovers())  # or the restarted kernel would find its chips held
    assert not yard.machines[0].metadata.asked


def test_a_kernel_that_has_opened_the_chips_is_told_to_restart(notebook):
    code = "chip = open('/dev/vfio/0'); tpu_nb.connect('here').slice(workdir=None).run('pass')"
    assert "SliceBusy: This kernel has opened the chips itself" in notebook(1, COLAB, code).communicate()[0]


def test_pip_cannot_bring_another_jax(notebook, yard):
    write_wheel(yard.shared, "old", needs="jax<0.5")
    code = """
        env = {**CPU, "PIP_FIND_LINKS": os.path.dirname(__file__)}
        tpu_nb.connect("here").slice(workdir=None, pip=["old"], env=env).run("pass")
    """
    assert "(constraint) jax==" in notebook(1, COLAB, code).communicate()[0]
