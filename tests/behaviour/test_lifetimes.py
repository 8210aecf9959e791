import pytest

from tests.places import HOST, eventually, read_until
from tpu_nb.errors import HostLost, RemoteError, TpuError


def test_stop_leaves_nothing_running_and_the_next_cell_says_so(place, capsys):
    tpu = place.slice(init_jax=False)
    assert tpu.job is None and not place.running()
    with tpu:
        tpu.run("import subprocess; daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)")
        job = tpu.job
        assert place.running()
    assert tpu.job is None and job.status == "cancelled"
    eventually(lambda: not place.running())
    with pytest.raises(TpuError, match="variables are gone"):
        tpu.pull("daemon")
    assert tpu.run("print('daemon' in globals())").stdout[0] == "False\n"
    assert "variables are gone" in capsys.readouterr().err


def test_unnamed_job_ends_when_its_kernel_exits(place):
    assert place.kernel("attach(init_jax=False).run('print(1)')").communicate()[0] == "[hosts 0-3] 1\n"
    eventually(lambda: not place.running())


@pytest.mark.core_on_kubernetes
def test_new_kernel_gets_back_the_variables_the_missed_output_and_the_error(place, capsys):
    kernel = place.kernel(f"""
        tpu = attach(name="Night run", init_jax=False)
        tpu.run({HOST!r}, setup="basics")
        tpu.run("count = 41; print('seen')")
        tpu.run("print('started'); time.sleep(2); print('missed'); count += 1; time.sleep(5); raise OSError('at last')")
    """)
    read_until(kernel, "started")
    kernel.kill()
    [job] = place.cluster.jobs()
    eventually(lambda: list(job.logs(grep="missed")))
    with pytest.raises(RemoteError, match="hosts 0-3 raised OSError: at last"):
        place.slice(name=job.name)
    output = capsys.readouterr().out
    assert output.count("[hosts 0-3] missed\n") == 1 and "seen" not in output

    for options in ({"shape": "v5e-8"}, {"image": "another:1"}):
        with pytest.raises(
            TpuError,
            match="already running|Only Kubernetes has image|v5e-8 has 2 hosts" if place.yard else "already running",
        ):
            place.slice(name="night run", **options)
    tpu = place.slice(name="night run")
    assert tpu.pull("count") == 42
    tpu.restart()
    assert tpu.pull("host", each=True) == [0, 1, 2, 3]


@pytest.mark.no_part_for_kubernetes
def test_fresh_notebook_deletes_nothing_on_the_hosts(place, tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "second").mkdir()
    (tmp_path / "first/data.txt").write_text("still here")
    first = place.slice(name="shared", workdir=tmp_path / "first", init_jax=False)
    first.run("a = 1")
    assert place.slice(name="shared", workdir=tmp_path / "second").run("!cat data.txt").stdout[0] == "still here"
    assert first.pull("a") == 1


@pytest.mark.slow
def test_idle_job_ends_itself_and_the_next_call_explains(place):
    tpu = place.slice(init_jax=False, idle_timeout=3)
    tpu.run("import time", setup="imports")
    tpu.run("time.sleep(5); a = 1")
    job = tpu.job
    eventually(lambda: job.status == "succeeded")
    assert all(it.job is None for it in place.cluster.slices())
    with pytest.raises(HostLost, match="after 3 s with no cell running"):
        tpu.run("a")
    assert tpu.run("print(time.__name__)").stdout[0] == "time\n"


@pytest.mark.no_part_for_kubernetes
def test_stuck_hosts_count_as_idle(place, timeouts):
    timeouts(error=0.1)
    tpu = place.slice(init_jax=False, idle_timeout=2)
    with pytest.raises(RemoteError):
        tpu.run(HOST + "assert host\ntime.sleep(600)")
    job = tpu.job
    eventually(lambda: job.status == "succeeded")


def test_orphaned_job_ends_in_the_middle_of_a_cell(place, capsys):
    kernel = place.kernel("""
        attach(name="orphan", init_jax=False, orphan_timeout=2).run("import time; print('started'); time.sleep(600)")
    """)
    read_until(kernel, "started")
    kernel.kill()
    eventually(lambda: place.cluster.job("orphan").status == "failed")
    with pytest.raises(TpuError, match="after 2 s with no notebook"):
        place.slice(name="orphan").pull("time")
