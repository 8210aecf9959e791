"""What the views and `job.metrics()` learn from a real job."""

import re

import pytest

from tests.places import eventually, in_background
from tpu_nb.errors import RemoteError, TpuError


def shown(view, kind="text/plain"):
    return view._repr_mimebundle_()[kind]


def showing(make_view, *patterns):
    """On a busy machine, a host can miss one look."""
    return eventually(lambda: (text := shown(make_view())) and all(re.search(it, text) for it in patterns) and text)


def test_health_of_idle_hosts(tpu, shared_place):
    text = showing(tpu.health, "All 4 hosts are healthy.")
    assert re.findall(r"^(\d) +✓ idle +(\d)", text, re.MULTILINE) == [(str(n), str(n)) for n in range(4)]
    assert len(re.findall(r"MiB / [\d.]+ GiB$", text, re.MULTILINE)) == 4  # CPUs have no HBM or duty cycle
    assert ("Simulated" in text) == (not shared_place.testbed) != ("Running" in text)


def test_health_marks_the_straggler_and_its_line(tpu):
    running = in_background(tpu.run, "if host == 1:\n    time.sleep(600)")
    try:
        text = showing(tpu.job.health, "waiting for host 1.", "line 2: time.sleep")
    finally:
        tpu.interrupt()
        running.exception()
    assert re.match(r"1 +▲ busy, straggler", text.splitlines()[2])
    assert re.fullmatch(r" +Cell \d+, line 2: time.sleep\(600\)", text.splitlines()[3])


def test_live_reports_become_metrics_and_curves(tpu):
    tpu.run("from tpu_nb.host import report\nfor step in range(3): report(step=step, loss=total(x) / 2**step)")
    metrics = tpu.job.metrics()
    assert [(it.name, it.step, it.value) for it in metrics] == [("loss", 0, 496), ("loss", 1, 248), ("loss", 2, 124)]
    assert "loss: 124 at step 2" in shown(tpu.job)
    assert [phase.name for phase in tpu.job.history()] == ["pending", "starting", "running"]
    with pytest.raises(RemoteError, match="takes single numbers"):
        tpu.run("report(loss='low')")


def test_topology_of_an_array_and_of_a_mesh(tpu):
    tpu.run("""
        grid = jax.sharding.Mesh(np.array(jax.devices()).reshape(4, 4), ("data", "model"))
        params = {"w": jax.device_put(np.ones((8, 6), "float32"), jax.NamedSharding(grid, jax.P("data")))}
    """)
    array = tpu.topology(of="params.w")
    assert "float32[8, 6]" in shown(array) and "4 shards on 16 devices" in shown(array)
    assert array._feed.latest.layout.shards == {
        (host, device): ((2 * host, 2 * host + 2), (0, 6)) for host in range(4) for device in range(4)
    }
    tpu.run("wrapped = jax.tree_util.Partial(print, params['w'])")
    assert "4 shards on 16 devices" in shown(tpu.topology(of="wrapped"))
    mesh = tpu.topology(of="grid")
    assert "data 4 × model 4" in shown(mesh, "text/html")
    assert mesh._feed.latest.layout.positions[2, 3] == (2, 3)
    for name, words in [("nothing", "have no `nothing`"), ("params", "is a dict.*`params.w`")]:
        with pytest.raises(TpuError, match=words):
            tpu.topology(of=name)


def test_displayed_log_folds_and_does_not_wait_for_the_end(tpu):
    tpu.run("print('viewer <b>')")
    showing(lambda: tpu.job.logs(follow=True, grep="^viewer"), r"\[hosts 0-3\] viewer <b>")
    assert "viewer &lt;b&gt;" in shown(tpu.job.logs(host=1), "text/html")


def test_health_says_where_hosts_are_stuck(tpu):
    with pytest.raises(RemoteError):
        tpu.run("if host == 2: raise ValueError\nfloat(total(x))")
    text = showing(tpu.health, "Hosts 0, 1 and 3 are stuck", "Host 2 raised ValueError", r"(?s)(line 2: float.*){3}")
    assert re.findall(r"^(\d) +\S (\w+)", text, re.MULTILINE) == [("2", "raised")] + [(n, "stuck") for n in "013"]
    assert len(re.findall(r"Cell \d+, line 2: float\(total\(x\)\)", text)) == 3


def test_detached_reports_and_history_outlast_the_job(tpu, shared_place):
    tpu.stop()  # it holds the slice, so this test comes last
    code = "from tpu_nb import host\nfor step in range(3): host.report(step=step, loss=step / 2)"
    job = shared_place.slice(init_jax=False).submit(code)
    job.wait()
    found = shared_place.cluster.job(job.name)
    assert [(it.step, it.value) for it in found.metrics()] == [(0, 0), (1, 0.5), (2, 1)]
    assert [phase.name for phase in found.history()] == ["pending", "starting", "running", "succeeded"]
    assert "The job has succeeded." in shown(found.health())
