"""Real faults on one live job, whose JAX process indices differ from its host numbers and change at each restart."""

import re
import signal

import numpy as np
import pytest

from tests.places import HOST, SHARDED, eventually, in_background, read_until, write_wheel
from tpu_nb.errors import HostLost, RemoteError, SliceUnavailable, TpuError, WaitTimeout

TRAINING = """
train = jax.jit(lambda w: w + jnp.sum(w) * 0 + 1, donate_argnums=0)
w, steps = x * 0, 0
while True:
    w = train(w)
    steps += 1
    time.sleep(0.002 * host)
    if steps == 5: print("training")
"""


@pytest.fixture(scope="module")
def tpu(shared_place, workdir):
    tpu = shared_place.slice(workdir=workdir, stall_after=2, env={**shared_place.like_libtpu(), "PIP_NO_INDEX": "1"})
    tpu.run(HOST + SHARDED, setup="basics")
    return tpu


def plain(error):
    """The message without its process indices."""
    return re.sub(r" \(process[^)]*\)", "", str(error))


@pytest.mark.slow
def test_process_indices_are_shown_and_pull_follows_them(tpu, capsys):
    tpu.run("index = jax.process_index()\nif host == 0: print('here')")
    indices = tpu.pull("index", each=True)
    assert sorted(indices) == [0, 1, 2, 3] != indices
    assert f"[host 0 (process {indices[0]})] here" in capsys.readouterr().out
    assert tpu.pull("host") == indices.index(0)
    assert tpu.pull("x").tolist() == list(range(32))


def test_one_host_raises_the_others_wait_and_the_model_is_rescued(tpu, workdir):
    (workdir / "model.py").write_text(
        "def train_step(host, total, x):\n    if host == 2:\n        raise ValueError('bad shard')\n"
        "    return float(total(x))\n"
    )
    tpu.run("""
        params = {"w": x.astype(jnp.bfloat16), "b": total(x), "key": jax.random.key(3), "note": [host]}
        donated = x + 1
        jax.jit(lambda a: a + 1, donate_argnums=0)(donated);
    """)
    with pytest.raises(RemoteError) as caught:
        tpu.run("import model\nif host != 2: pending = total(x)\nmodel.train_step(host, total, x)")
    assert (caught.value.hosts, caught.value.waiting) == ([2], [0, 1, 3])
    lines = plain(caught.value).splitlines()
    assert lines[0] == "host 2 raised ValueError: bad shard"
    assert re.fullmatch(r"  model.py, line 3, in train_step +raise ValueError\('bad shard'\)", lines[2])
    assert lines[3] == "Hosts 0, 1 and 3 are waiting for it in a collective at model.py, line 4."
    assert re.fullmatch(r'Run tpu.restart\(keep=\[.*"params".*\]\) to free them.', lines[-1])

    with pytest.raises(RemoteError, match="Nothing was run") as caught:
        tpu.run("print(total(x))")
    assert (caught.value.hosts, caught.value.waiting) == ([], [0, 1, 3])
    assert tpu.pull("params")["w"].tolist() == list(range(32))
    for name, words in [("pending", "is pending"), ("donated", "was donated"), ("nothing", "not defined")]:
        with pytest.raises(TpuError, match=f"Nothing was restarted.*`{name}`.*{words}"):
            tpu.restart(keep=["params", name])

    tpu.restart(keep=["params"])
    check = "print(params['w'].dtype, params['w'].sharding.spec == rows.spec, params['b'], 'donated' in globals())"
    assert tpu.run(check).stdout == ["bfloat16 True 496.0 False\n"] * 4
    assert tpu.run("print(float(jnp.abs(params['w'] - x).sum()), params['note'])").stdout[3] == "0.0 [3]\n"
    assert tpu.run("print(bool(params['key'] == jax.random.key(3)))").stdout[0] == "True\n"


@pytest.mark.no_part_for_kubernetes
@pytest.mark.slow
def test_skipped_collective_is_reported_as_a_stall_and_cannot_spoil_a_later_cell(tpu, capsys):
    with pytest.raises(WaitTimeout) as caught:
        tpu.run("if host != 1: total(x * 2);", timeout=5)
    stall = plain(capsys.readouterr().err)
    assert "The cell goes on" in stall and "Hosts 0, 2 and 3 are waiting" in stall
    assert "Host 1 already finished" in stall
    assert "Hosts 0, 2 and 3 are waiting" in plain(caught.value)
    with pytest.raises(RemoteError, match="Nothing was run"):
        tpu.run("print(total(x))")
    tpu.restart()
    assert tpu.run("print(total(x))").stdout == ["496.0\n"] * 4


@pytest.mark.no_part_for_kubernetes
def test_stall_groups_hosts_by_line_and_leaves_the_cell_running(tpu, capsys):
    result = tpu.run("if host == 3:\n    time.sleep(6)\nprint(float(total(x)))")
    stall = plain(capsys.readouterr().err)
    assert re.search(r"Hosts 0-2 are waiting for a collective .* line 3", stall)
    assert re.search(r"Host 3 is still running at Cell \d+, line 2.\n    time.sleep", stall)
    assert result.stdout == ["496.0\n"] * 4


@pytest.mark.parametrize("how", ["interrupt", "timeout"])
@pytest.mark.no_part_for_kubernetes
def test_training_loop_stops_in_step_with_its_variables(tpu, how, capsys):
    running = in_background(tpu.run, TRAINING, timeout=4 if how == "timeout" else None)
    if how == "interrupt":
        eventually(lambda: "training" in capsys.readouterr().out)
        tpu.interrupt()
    assert isinstance(running.exception(), WaitTimeout if how == "timeout" else RemoteError)
    # On a busy machine, hosts can still be catching up with each other when the prompt comes back.
    assert re.search("All hosts have stopped|They stop by themselves", str(running.exception()))
    eventually(lambda: not in_background(tpu.run, "pass").exception())
    assert tpu.run("print(total(x))").stdout == ["496.0\n"] * 4
    assert np.ptp(tpu.pull("w")) == 0


@pytest.mark.no_part_for_kubernetes
@pytest.mark.slow
def test_host_that_cannot_stop_is_named_and_never_shown_as_idle(tpu, monkeypatch):
    deaf = "import ctypes, signal\nif host == 1:\n    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
    with pytest.raises(WaitTimeout) as caught:
        tpu.run(deaf + "    ctypes.PyDLL(None).sleep(600)\ntime.sleep(600)", timeout=1)
    assert "Host 1 is too busy to say where" in plain(caught.value)
    with pytest.raises(RemoteError, match="Nothing was run") as caught:
        tpu.run("pass")
    assert 1 in caught.value.waiting

    monkeypatch.setattr("tpu_nb._session.requests._KEEP_CHECK", 2)
    with pytest.raises(TpuError, match=r"Nothing was restarted, because host 1 .* no answer within 2 s"):
        tpu.restart(keep=["x"])
    tpu.restart()


@pytest.mark.parametrize(
    ("host", "death", "words"),
    [(0, "import ctypes; ctypes.string_at(0)", "was killed by SIGSEGV"), (3, "os._exit(7)", "exited with code 7")],
)
def test_executor_dies(tpu, shared_place, host, death, words):
    tpu.run("""
        import subprocess
        lost, old = 1, subprocess.Popen(["sleep", "600"], start_new_session=True).pid
        if "KUBERNETES_SERVICE_HOST" in os.environ: open("/tmp/libtpu_lockfile", "w").close()
    """)
    old = tpu.pull("old", each=True)
    with pytest.raises(HostLost) as caught:
        tpu.run(f"if host == {host}:\n    print('last words')\n    {death}\nfloat(total(x))")
    message = plain(caught.value)
    assert caught.value.hosts == [host] and message.startswith(f"Python on host {host} {words}")
    assert "last words" in message and "variables on all hosts are gone" in message
    alive = f"os.path.exists(f'/proc/{{{old}[host]}}/cwd')"
    assert tpu.run(f"print('lost' in globals(), {alive}, total(x))").stdout == ["False False 496.0\n"] * 4
    assert tpu.job._refresh().restarts == 0


def test_connection_cut_in_the_middle_of_a_cell(tpu, shared_place, capsys):
    code = "runs = globals().get('runs', 0) + 1\nfor n in range(400): print(n); time.sleep(0.015)"
    running = in_background(tpu.run, code)
    link = tpu._session.connector.job.link
    first, seen = link.epoch, []
    for cut in range(3):
        eventually(lambda: seen.append(capsys.readouterr().out) or seen[-1])
        if shared_place.testbed:
            shared_place.testbed.cut_connections()
        elif shared_place.yard:
            shared_place.yard.machines[0].cut_ssh()
        else:
            link.cut()
        eventually(lambda: link.epoch > first + cut)  # noqa: B023
    assert running.result().stdout == ["".join(f"{n}\n" for n in range(400))] * 4
    assert tpu.pull("runs", each=True) == [1] * 4


@pytest.mark.no_part_for_kubernetes
@pytest.mark.slow
def test_pip_install_reaches_every_host_and_replays(tpu, workdir):
    write_wheel(workdir, "tiny")
    tpu.run("%pip install -q tiny-1.0-py3-none-any.whl")
    assert tpu.run("import tiny; print(tiny.ANSWER)").stdout == ["42\n"] * 4
    with pytest.raises(RemoteError, match="No matching distribution found for no-such-package"):
        tpu.run("%pip install no-such-package")
    assert [name for name in tpu._session.setups.names() if "pip" in name] == [
        "!pip install -q tiny-1.0-py3-none-any.whl"
    ]


def test_function_from_another_python_version_is_refused(tpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tpu_nb._worker.values.sys", type("OldPython", (), {"version_info": (3, 9)}))
        with pytest.raises(RemoteError, match=r"`f` holds a function or class compiled for Python 3\.9"):
            tpu.push(f=lambda: 1)
        tpu.push(plain_data=[1])
    assert tpu.pull("plain_data") == [1]


@pytest.mark.no_part_for_kubernetes
@pytest.mark.slow
def test_ctrl_c_and_a_failed_install_at_the_start(tpu, shared_place):
    tpu.stop()
    kernel = shared_place.kernel("""
        tpu = attach(init_jax=False)
        try:
            tpu.run("import time; kept = 1; print('started'); time.sleep(600)")
        except KeyboardInterrupt as error:
            print(error, tpu.pull("kept"))
    """)
    read_until(kernel, "started")
    kernel.send_signal(signal.SIGINT)
    assert kernel.communicate()[0] == "All hosts have stopped, and variables are kept. 1\n"
    with pytest.raises(SliceUnavailable, match="No matching distribution found for no-such-package"):
        shared_place.slice(pip=["no-such-package"], env={"PIP_NO_INDEX": "1"}).run("pass")
    assert {job.status for job in shared_place.cluster.jobs()} == {"cancelled"}
