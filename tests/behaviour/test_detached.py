from datetime import UTC, datetime
from urllib.parse import unquote

import pytest

from tests.places import HOST, SHARDED, eventually
from tpu_nb.errors import HostLost, RemoteError, TpuError, WaitTimeout


@pytest.mark.core_on_kubernetes
def test_job_runs_with_setup_files_and_inputs_and_is_found_from_another_kernel(place, tmp_path):
    (tmp_path / "helper.py").write_text("FACTOR = 2")
    with place.slice(workdir=tmp_path) as tpu:
        tpu.run(HOST + SHARDED + "from helper import FACTOR", setup="basics")
    code = "y = x * FACTOR + offset\nprint('sum', int(total(y)))\nprint('host', host, file=sys.stderr)"
    job = tpu.submit(code, name="My run #1", inputs={"offset": 1}, outputs=["y"])
    lines = list(job.logs(follow=True))
    assert sorted((line.host, line.stream, line.text) for line in lines) == [
        line for host in range(4) for line in ((host, "stderr", f"host {host}"), (host, "stdout", "sum 1024"))
    ]
    assert job.result()["y"].tolist() == list(range(1, 65, 2))
    assert [line.text for line in job.logs(host=2, grep="^h", since=600)] == ["host 2"]
    assert list(job.logs(since=datetime.now(UTC))) == []
    if not place.yard:
        assert "-slice-0-1-" in job.log_filter(host=1) and "-slice-0-1-" in unquote(job.logs_url(host=1))
    other = place.kernel("job = cluster.job(' my RUN #1'); print(job.name, job.status, job.result()['y'].sum())")
    assert other.stdout.read() == "My run #1 succeeded 1024.0\n"


def test_failure_raises_the_first_cause_after_its_retries(place, timeouts):
    timeouts(error=1)
    code = HOST + "print('trying')\nif host == 1: raise ValueError('bad shard')\ntime.sleep(600)"
    job = place.slice(init_jax=False).submit(code, retries=1)
    with pytest.raises(RemoteError, match=r"host 1 raised ValueError: bad shard\n.*line 4") as caught:
        job.result()
    assert (caught.value.hosts, caught.value.waiting, job.status) == ([1], [0, 2, 3], "failed")
    assert job._info.restarts == 1
    assert "ValueError: bad shard" in [line.text for line in job.logs(host=1)]


@pytest.mark.no_part_for_kubernetes
def test_crash_and_missing_output_fail_the_job(place):
    tpu = place.slice(init_jax=False)
    with pytest.raises(HostLost, match="host 3 exited with code 9"):
        tpu.submit(HOST + "if host == 3: os._exit(9)").wait()
    with pytest.raises(TpuError, match="`loss` is not defined"):
        tpu.submit("pass", outputs=["loss"]).wait()


@pytest.mark.slow
def test_jobs_queue_and_can_be_cancelled(place):
    tpu = place.slice(init_jax=False)
    first = tpu.submit("import time; print('up'); time.sleep(600)", name="first")
    assert next(iter(first.logs(follow=True))).text == "up"
    eventually(lambda: first.status == "running")
    with pytest.raises(TpuError, match="first"):
        tpu.submit("pass", name="first")
    second = tpu.submit("answer = 42", outputs="answer")
    with pytest.raises(WaitTimeout, match="'first'"):
        second.wait(timeout=2)
    assert second.status == "queued"
    tpu.stop()
    assert first.status == "running"
    first.cancel()
    assert second.result() == {"answer": 42}
    assert place.cluster.job("first").status == "cancelled"
    with pytest.raises(TpuError, match="cancelled"):
        first.wait()
    assert tpu.submit("pass", name="first").result() == {}
    assert first.status == "cancelled"


@pytest.mark.no_part_for_kubernetes
def test_run_that_was_deleted_unseen_says_so_when_awaited(place):
    tpu = place.slice(init_jax=False)
    unwatched = tpu.submit("pass", name="nightly")
    place.cluster.job("nightly").wait()
    unwatched._backend.delete(unwatched._info)
    tpu.submit("pass", name="nightly").wait()
    with pytest.raises(TpuError, match="it was deleted, or it has expired"):
        unwatched.wait()


@pytest.mark.slow
def test_script_and_command(place, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, jax\njax.distributed.initialize()\nif __name__ == '__main__':\n"
        "    count = jax.device_count()\n    print(count, sys.argv[1:])\n"
    )
    tpu = place.slice(workdir=tmp_path)
    assert tpu.submit(script, outputs=["count"]).result() == {"count": 16}
    job = tpu.submit(["python", "-m", "train", "a b; $(HOME)"])
    job.wait()
    assert [line.text for line in job.logs(host=3)] == ["16 ['a b; $(HOME)']"]
