"""`tpu-nb`, as a shell runs it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.places import eventually

PROGRAM = str(Path(sys.executable).with_name("tpu-nb"))


@pytest.fixture
def sh(local, tmp_path):
    def run(line):
        variables = os.environ | {"PATH": f"{Path(PROGRAM).parent}:{os.environ['PATH']}", "TPU_NB_CLUSTER": "local"}
        command = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


def test_submit_logs_usage_and_listings(sh, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\nprint(sys.argv[1:], rate)\nfor n in range(50_000): print(n)\n1 / rate"
    )
    assert sh("tpu-nb submit --shape v5e-4 --name 'a b' --input rate=2 --wait train.py -- --name x")[:2] == (0, "a b\n")
    assert sh("tpu-nb logs 'A B' | head -1") == (0, "[host 0] ['--name', 'x'] 2\n", "")
    status, printed, said = sh("tpu-nb submit train.py --shape v5e-4 --input rate=0 --wait --json")
    name = json.loads(printed)["name"]
    assert status == 1 and "ZeroDivisionError" in said.splitlines()[-1] and said.endswith(f"tpu-nb logs {name}\n")
    jobs = json.loads(sh("tpu-nb jobs --json --cluster local")[1])
    assert [(it["name"], it["status"], it["shape"]) for it in jobs] == [
        ("a b", "succeeded", "v5e-4"),
        (name, "failed", "v5e-4"),
    ]
    [used] = json.loads(sh("tpu-nb usage 'a b' --json --price 3")[1])
    assert used["cost"] == 3 * used["chip_hours"] > 0
    assert "1 succeeded, 1 failed" in sh("python -m tpu_nb jobs")[1] and "2 jobs: 0.0" in sh("tpu-nb usage")[1]
    assert all(it["ok"] for it in json.loads(sh("tpu-nb check --json")[1]))


@pytest.mark.slow
def test_ctrl_c_leaves_the_job_and_cancel_ends_only_mine(sh, local, tmp_path, monkeypatch):
    command = [PROGRAM, "submit", "--shape", "v5e-4", "--name", "a", "--wait", "--", "sleep", "600"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **pipes) as waiting:
        assert waiting.stdout.readline() == "a\n"
        eventually(lambda: local.cluster.job("a").status == "running")
        waiting.send_signal(signal.SIGINT)
        said = waiting.communicate()[1]
    assert waiting.returncode == 130 and said.endswith("The job goes on. To end it: tpu-nb cancel a\n")
    assert [it["job"] for it in json.loads(sh("tpu-nb slices --json")[1])] == ["a"] and "held by a" in sh(
        "tpu-nb slices"
    )[1]
    tpu = local.slice("v5e-4", init_jax=False)
    sweep = tpu.sweep("print(n)", {"n": [1, 2]}, name="b")
    monkeypatch.setattr("tpu_nb._backends.folders.current_user", lambda: "another")
    others = tpu.submit("import time; time.sleep(600)")
    assert sh("tpu-nb cancel --all") == (0, "Cancelled b.\nCancelled a.\n", "")
    assert {job.status for job in sweep.jobs} == {"cancelled"} and others.status != "cancelled"
    assert sh(f"tpu-nb cancel a {others.name}")[1] == f"a had already ended.\nCancelled {others.name}.\n"


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("tpu-nb logs nothing", 1, "There is no job named 'nothing'"),
        ("TPU_NB_CLUSTER=nonsense tpu-nb jobs", 1, "is not a cluster"),
        ("tpu-nb submit --shape v9 a.py", 1, "v9"),
        ("tpu-nb submit --shape v5e-4 a.py", 1, "There is no script"),
        ("tpu-nb submit a.py", 1, "shape"),
        ("tpu-nb submit --shape v5e-4 a.py --rate 1", 2, "after --"),
        ("tpu-nb cancel", 2, "--all"),
    ],
)
def test_an_error_is_one_line(sh, line, status, words):
    found, printed, said = sh(line)
    assert (found, printed, said.count("\n")) == (status, "", 1) and words in said


def test_help_loads_nothing_heavy(sh):
    status, printed, imports = sh("python -X importtime -m tpu_nb --help")
    assert status == 0 and "usage" in printed and "argparse" in imports
    assert not any(f" {name}\n" in imports for name in ("jax", "kubernetes", "numpy", "IPython"))
