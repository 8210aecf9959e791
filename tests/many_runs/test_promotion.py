"""From a live cell to a detached job, and from a script to its arguments."""

from pathlib import Path

import pytest

from tests.places import CPU, ipython
from tpu_nb._session.unbound import PastCells
from tpu_nb.errors import RemoteError, TpuError

RESUME = """%%tpu --detach job --name "Night run" --retries 1 -o step
from tpu_nb import host
step = int((host.storage_of("Explore it") / "ckpt").read_text())
if not (host.storage / "tried").exists():
    (host.storage / "tried").touch()
    raise OSError
"""


def test_a_promoted_cell_is_named_retried_and_resumes(local, tmp_path, capsys):
    with ipython() as shell:

        def run(cell):
            shell.run_cell(cell, store_history=True).raise_error()
            return capsys.readouterr()

        shell.user_ns.update(cluster=local.cluster, options={"env": CPU, "storage": tmp_path, "workdir": None})
        run('tpu = cluster.slice("v5e-4", name="Explore it", init_jax=False, **options)')
        run("%%tpu\nfrom tpu_nb import host\nwidth = 3")
        assert "storage_of" not in run("%%tpu --detach early\npass").err
        run('%%tpu\n(host.storage / "ckpt").write_text("40");')
        for cell in ("pass", "tpu.stop()"):
            run(cell)
            said = run("%%tpu --detach job\nprint(width, 'storage')")
            job = shell.user_ns["job"]
            assert job.name in said.out and job.storage in said.out
            assert "written ckpt to" in said.err and "host.storage_of('Explore it')" in said.err
            assert "`width` from Cell 2, which is not a setup cell" in said.err
        said = run(RESUME)
        assert not said.err and shell.user_ns["job"].result() == {"step": 40} and "'Night run'" in said.out
        with pytest.raises(RemoteError, match="No job named 'typo' has a folder"):
            shell.user_ns["tpu"].submit("from tpu_nb import host; host.storage_of('typo')").wait()


@pytest.mark.parametrize(
    ("setups", "code", "names"),
    [
        ([], "print(data)", ["data"]),
        ([], "params = step(params)", ["step", "params"]),
        ([], "def f(): return jnp.ones(1)\nf()", ["jnp"]),
        ([], "%%time\nxs = [data for _ in range(2)]", ["data"]),
        ([], "class A:\n    size = data", ["data"]),
        ([], "await step(batch)", ["step", "batch"]),
        (["def loss(): return data"], "loss()", ["data"]),
        (["def loss(): return data"], "print(1)", []),
        (["data = 1"], "print(data, given)", []),
        (["model = sent()"], "print(model, sent)", []),
        ([], "data = 2\nprint(data)", []),
        ([], "def f(data): return data.params", []),
        ([], "def f():\n    global data\n    data = 1\n    return data", []),
        ([], "for i in range(2):\n    if i: print(last)\n    last = i", []),
        ([], "print(only_here, never_defined)", ["only_here"]),
        ([], "print(data", []),
    ],
)
def test_names_that_detached_code_will_lack(setups, code, names):
    past = PastCells()
    cells = ["import jax.numpy as jnp\n!ls\ndata = 1", "params = given = 0", "def step(x): return x", code]
    for number, cell in enumerate(cells[:-1] if "data = 2" in code else cells):
        past.add({"label": f"Cell {number}", "code": cell})
    for setup in setups:
        past.add({"label": "Cell 9", "code": setup, "setup": "model"})
    past.add({"label": "push", "values": {"names": ["batch"]}})
    said = "\n".join(past.warnings([*setups, code], ["given"], {"only_here": 1, "sent": 1}, {"sent"}))
    origins = {"data": "from Cell 0", "jnp": "from Cell 0", "params": "from Cell 1", "step": "from Cell 2"}
    assert said.count("The code uses") == len(names)
    assert all(f"`{name}` {origins[name]}" in said if name in origins else f"`{name}`" in said for name in names)


def test_a_script_gets_its_arguments_with_jax_joined(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import sys, jax\nprint(sys.argv, jax.process_count())")
    tpu = local.slice("v5e-8", workdir=".")
    for job in (
        tpu.submit(Path("train.py"), args=["--lr", 3, Path("a b/c"), 1e-4]),
        tpu.submit([tmp_path / "train.py", "--lr", "3", Path("a b/c")], args=[1e-4]),
    ):
        job.wait()
        assert [line.text for line in job.logs()] == ["['train.py', '--lr', '3', 'a b/c', '0.0001'] 2"] * 2
    Path("strict.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    with pytest.raises(RemoteError, match="unrecognized arguments: --rat3"):
        local.slice("v5e-4", workdir=".", init_jax=False).submit(Path("strict.py"), args=["--rat3"]).wait()
    for code, args, words in [
        ("print(1)", ["a"], "args are for a script"),
        (Path("train.py"), "--lr 3", r"\['--lr', '3'\]"),
        (Path("train.py"), [None], "strings, numbers and paths"),
    ]:
        with pytest.raises(TpuError, match=words):
            tpu.submit(code, args=args)


@pytest.mark.parametrize(
    ("shape", "program", "is_told"),
    [
        ("v5e-8", "print(1)", True),
        ("v5e-8", "import jax; jax.distributed.initialize()", False),
        ("v5e-4", "print(1)", False),
    ],
)
@pytest.mark.slow
def test_a_command_that_never_joined_is_told(local, capsys, shape, program, is_told):
    local.slice(shape).submit(["python", "-c", program]).wait()
    assert ("2 separate copies of it ran" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("cell", "code", "words"),
    [
        ("steps = 1000", "print(steps)", "`steps` as last set in Cell 2"),
        ("cfg['decay'] = 0.1", "def f(): return cfg", "`cfg` as last set in Cell 2"),
        ("def max(*a): return 0", "max(1, 2)", "`max` as last set in Cell 2"),
        ("from math import *", "sqrt(4)", "`sqrt` from Cell 2"),
        ("import os", "os.getcwd()", ""),
        ("steps += 1", "steps += 1", ""),
        ("data = 1", "try: data\nexcept NameError: data = 2", ""),
        ("def f(): cfg['a'] = 1", "print(cfg)", ""),
    ],
)
def test_a_change_that_a_setup_cell_lacks(cell, code, words):
    past, setup = PastCells(), "import os\nsteps, cfg = 10, {}"
    past.add({"label": "Cell 1", "code": setup, "setup": "config"})
    past.add({"label": "Cell 2", "code": cell})
    said = "".join(past.warnings([setup, code], [], {}, set()))
    assert words in said and bool(said) == bool(words)
